"""Our cluster over HTTP beside anyjev 0.3.0 in this process, on the same model, dtype, states and ε.

    make bench ARGS="TASK_FOLDER"

The folder holds `questions.json`, with one choice, `train.jsonl` to calibrate on and `test.jsonl` to time.
Each of our rows starts a new application, and each of the peer's a new decider, so no cache carries over.
"""

import argparse
import asyncio
import json
import tempfile
import time
from pathlib import Path

import numpy as np

from anyjev_cluster import AsyncClient
from anyjev_cluster.cli import main as command_line
from anyjev_cluster.clients.ordered import in_order
from anyjev_cluster.launch.checks import bindable_port
from anyjev_cluster.launch.config import ServeConfig
from anyjev_cluster.launch.isolation import keep_local

PEER_BATCH = 8  # states in a call, and our callers at once
PEER_SETTINGS = {
    "default": {},
    "shared prefix": {"shared_prefix": True, "canonical_order": True, "adaptive_wave": 1},
}


class Table:
    def __init__(self):
        self.full_reads = {}

    def add(self, side, name, seconds, latencies, rotations, tokens, choices):
        """A side's first row is the full read that its others are compared with."""
        agreement = np.mean(np.array(choices) == self.full_reads.setdefault(side, np.array(choices)))
        p50, p99 = np.quantile(latencies, [0.5, 0.99])
        print(
            f"{side + ', ' + name:42} {len(choices) / seconds:7.3f}/s  p50 {p50:6.2f} s  p99 {p99:6.2f} s  "
            f"rotations {np.mean(rotations):5.2f}  tokens {tokens / len(choices):6.0f}  agreement {agreement:.3f}",
            flush=True,
        )


def ours(args, question, states, table, folder):
    from anyjev_cluster.launch.deploy import deployed
    from anyjev_cluster.launch.ray_cluster import local_ray

    model = {"model": args.model, "engine": args.engine, "dtype": args.dtype}
    settings = {"models": [model], "store": {"data_dir": folder}, "learning": {"enabled": False}}
    config = ServeConfig(http_options={"port": bindable_port("127.0.0.1", 0)}, applications=[{"args": settings}])

    async def row(url, name):
        async with AsyncClient(url) as client:

            async def timed(state):
                started = time.monotonic()
                return await client.decide(state, {"q": question}), time.monotonic() - started

            await timed("Warm up.")
            started = time.monotonic()
            responses, latencies = zip(*[result async for result in in_order(timed, states, PEER_BATCH)], strict=True)
        seconds, answers = time.monotonic() - started, [response.choices["q"] for response in responses]
        rotations = [answer.x_anyjev.rotations_read for answer in answers]
        tokens = sum(response.x_anyjev.computed_tokens for response in responses)
        table.add("ours", name, seconds, latencies, rotations, tokens, [answer.choice for answer in answers])

    with local_ray({}):
        with deployed(config, own_ray=True, allow_no_key=False) as url:
            asyncio.run(row(url, "full read"))
            if not args.calibration_states:
                return
            rows = [
                json.dumps({"state": state})
                for state in read_states(args.task / "train.jsonl", args.calibration_states)
            ]
            (folder / "train.jsonl").write_text("\n".join(rows))
            files = ["--questions", str(args.task / "questions.json"), str(folder / "train.jsonl")]
            command_line(["calibrate", *files, "--epsilon", str(args.epsilon), "--url", url])
        with deployed(config, own_ray=True, allow_no_key=False) as url:
            asyncio.run(row(url, "certified"))


def peer(args, question, states, table):
    import torch
    from anyjev import Decider, Question
    from anyjev.backends.hf import HFBackend

    from anyjev_deployments.engines.checkpoint import fetch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    backend = HFBackend(str(fetch(args.model).folder), device=device, dtype=args.dtype)
    asked, computed = Question.choice(question["instructions"], list(question["criteria"])), []
    backend.model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: computed.append(ids[0].numel()))

    def row(name, decider):
        decider.decide_batch(["Warm up."], asked)
        computed.clear()
        decisions, latencies, started = [], [], time.monotonic()
        for start in range(0, len(states), PEER_BATCH):
            asked_at, batch = time.monotonic(), states[start : start + PEER_BATCH]
            decisions += decider.decide_batch(batch, asked)
            latencies += [time.monotonic() - asked_at] * len(batch)
        rotations = [decision.diagnostics["permutations"] for decision in decisions]
        choices = [decision.argmax for decision in decisions]
        table.add(*name, time.monotonic() - started, latencies, rotations, sum(computed), choices)

    for name, settings in PEER_SETTINGS.items():
        row((f"peer ({name})", "full read"), Decider(backend, **settings))
        if args.calibration_states:
            decider = Decider(backend, adaptive_shifts=True, **settings)
            calibration = read_states(args.task / "train.jsonl", args.calibration_states)
            decider.calibrate_adaptive(asked, calibration, target=args.epsilon)
            row((f"peer ({name})", "certified"), decider)


def read_states(path, count):
    return [json.loads(line)["state"] for line in path.read_text().splitlines()[:count]]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("task", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--engine", default="auto")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--states", type=int, default=32)
    parser.add_argument("--calibration-states", type=int, default=600, help="0 times the full reads alone")
    parser.add_argument("--epsilon", type=float, default=0.01)
    args = parser.parse_args()
    (question,) = json.loads((args.task / "questions.json").read_text()).values()
    states, table = read_states(args.task / "test.jsonl", args.states), Table()
    with tempfile.TemporaryDirectory() as folder:
        keep_local(Path(folder))
        ours(args, question, states, table, Path(folder))
        peer(args, question, states, table)


if __name__ == "__main__":
    main()
