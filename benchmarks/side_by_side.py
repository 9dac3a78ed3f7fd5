"""Our cluster over HTTP beside anyjev 0.3.0, on the same model, dtype, states and ε.

    make bench ARGS="TASK"

Both sides calibrate on the first training rows and are timed on the first test rows. Every row starts with
empty caches. With vLLM, the peer gets a `vllm serve` of its own, with the same `--engine-args`.
"""

import hashlib
import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import AutoConfig

from anyjev_cluster.launch.isolation import keep_local
from anyjev_deployments.engines.checkpoint import fetch
from anyjev_deployments.prompts.wording import Wording
from benchmarks import peer
from benchmarks.arithmetic import flops_a_token, matrix_flops
from benchmarks.common import add_task_and_model, model_settings, parser_of, percentiles, question_of, report, states_of
from benchmarks.serving import local_cluster


def our_rows(args, model, question, states, calibration, kept):
    """The same as `peer.rows`."""
    with local_cluster() as cluster:
        if calibration:
            with cluster.application(model):
                if not kept.exists():
                    questions = args.task / "questions.json"
                    cluster.command("record", "--questions", questions, cluster.states_file(calibration), "-o", kept)
                cluster.command("calibrate", "--trace", kept, "--epsilon", args.epsilon)
        for name, rotations in {"full read": "all", **({"certified": "auto"} if calibration else {})}.items():
            with cluster.application(model):
                cluster.ask_all([("Warm up.", {"q": question})], 1)
                before, requests = cluster.total("tokens"), [(state, {"q": question}) for state in states]
                seconds, responses, latencies = cluster.ask_all(requests, args.callers, rotations=rotations)
                tokens = cluster.total("tokens") - before
            answers = [response.choices["q"] for response in responses]
            if rotations == "auto" and answers[0].x_anyjev.disagreement_bound is None:
                name = "no certificate was earned"
            results = [(t, a.x_anyjev.rotations_read, a.choice) for t, a in zip(latencies, answers, strict=True)]
            yield name, seconds, tokens, results


def show(side, rows, peak_tokens_a_second):
    """A side's first row is the full read that its others are compared with."""
    full_read = None
    for name, seconds, tokens, results in rows:
        latencies, rotations, choices = zip(*results, strict=True)
        full_read = full_read or choices
        figures = {
            "decisions/s": len(results) / seconds,
            **percentiles(latencies),
            "rotations": np.mean(rotations),
            "tokens": tokens / len(results),
            "agreement": np.mean(np.array(choices) == np.array(full_read)),
            "of matrix throughput": f"{tokens / seconds / peak_tokens_a_second:.0%}",
        }
        report(f"{side}: {name}", figures)


def main():
    parser = parser_of(__doc__)
    add_task_and_model(parser)
    parser.add_argument("--callers", type=int, help="and states in a call of the peer's; 64 on a GPU, otherwise 8")
    parser.add_argument("--states", type=int, help="to time; 1000 on a GPU, otherwise 48")
    parser.add_argument("--calibration-states", type=int, default=600, help="0 times the full reads alone")
    parser.add_argument("--epsilon", type=float, default=0.01)
    parser.add_argument("--keep", type=Path, help="a folder for the calibration's readings, which later runs reuse")
    parser.add_argument("--sides", nargs="+", choices=["ours", "peer"], default=["ours", "peer"])
    args = parser.parse_args()
    model, on_gpu = model_settings(args), torch.cuda.is_available()
    args.callers = args.callers or (64 if on_gpu else 8)
    question, states = question_of(args.task), states_of(args.task, "test", args.states or (1000 if on_gpu else 48))
    calibration = states_of(args.task, "train", args.calibration_states)

    checkpoint = fetch(args.model)
    config, peak = AutoConfig.from_pretrained(checkpoint.folder), matrix_flops(getattr(torch, args.dtype))
    torch.cuda.empty_cache()
    report(f"{args.model}, {args.engine}, {args.dtype}", {"matrix GFLOP/s": peak / 1e9})
    with tempfile.TemporaryDirectory() as scratch:
        (keep := args.keep or Path(scratch)).mkdir(parents=True, exist_ok=True)
        keep_local(Path(scratch))

        def kept(side, *depends_on):
            digest = hashlib.sha256(repr((model, checkpoint.revision, *depends_on)).encode()).hexdigest()
            return keep / f"{side}-{digest[:16]}.npz"

        if "ours" in args.sides:
            rows = our_rows(args, model, question, states, calibration, kept("ours", question, calibration, Wording()))
            show("ours", rows, peak / flops_a_token(config, trims_last_layer=args.engine == "torch"))
        if "peer" in args.sides:
            with peer.engine(checkpoint.folder, args) as engine:
                rows = peer.rows(engine, args, question, states, calibration, kept("peer"))
                show("peer", rows, peak / flops_a_token(config, trims_last_layer=False))


if __name__ == "__main__":
    main()
