"""States a second from a head on the encoder, through `/v1/batch`, beside the encoder alone in a plain loop.

python -m benchmarks.encoder_rate TASK TRACE.npz [--dtype int8]

The trace is of the first rows of the task's test file. It stands in for the model, which such a head never reads.
"""

import time
from pathlib import Path

import numpy as np

from anyjev_core.fit.from_file import calibrate
from anyjev_core.fit.goals import FitGoals
from anyjev_core.stages.head import HEAD, Recipe
from benchmarks.heads import ENCODER, load
from benchmarks.support.command_line import parser_of, report
from benchmarks.support.serving import BATCH_STATES, local_cluster
from benchmarks.support.tasks import question_of, states_of, task_folder

_REPLAY = "anyjev_deployments.engines.replay:ReplayEngine"
_ROUNDS = 3


def main() -> None:
    from sentence_transformers import SentenceTransformer

    parser = parser_of(__doc__)
    parser.add_argument("task", type=task_folder)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--states", type=int, default=1024)
    parser.add_argument("--dtype", choices=["auto", "int8"], default="auto", help="of the cluster's encoder")
    args = parser.parse_args()
    trace = load(args.task, args.trace, ENCODER, args.dtype).rows(np.arange(300))
    profile = calibrate(trace, FitGoals(heads=True), recipe=Recipe(True, 0)).profile
    states, questions = states_of(args.task, "train", args.states), {"q": question_of(args.task)}
    encoder = SentenceTransformer(ENCODER, device="cpu")
    model = {"model": "replayed", "engine": _REPLAY, "engine_args": {"trace": str(args.trace.resolve())}, "gpus": 0}
    rates: dict[str, list[float]] = {"plain loop": [], "cluster": []}
    with local_cluster() as cluster, cluster.application(model, encoder={"model": ENCODER, "dtype": args.dtype}):
        (path := cluster.folder / "profile.json").write_text(profile.model_dump_json())
        cluster.command("profiles", "import", path)
        for _ in range(_ROUNDS):
            started = time.monotonic()
            for start in range(0, len(states), BATCH_STATES):
                encoder.encode(states[start : start + BATCH_STATES])
            rates["plain loop"].append(len(states) / (time.monotonic() - started))
            started = time.monotonic()
            responses, _ = cluster.ask_in_batches(states, questions)
            rates["cluster"].append(len(states) / (time.monotonic() - started))
            if {response.answers["q"].x_anyjev.stage for response in responses} != {HEAD}:
                raise SystemExit("not every answer came from the head")
    report("states a second, the median round", {name: np.median(found) for name, found in rates.items()})


if __name__ == "__main__":
    main()
