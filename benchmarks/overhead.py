"""Certified decisions on an engine that costs nothing: single calls and batches, in several environments at once.

    python -m benchmarks.overhead TRACE.npz ["PYTHONPATH=DIR:DIR/deployments:DIR/cluster" "" "NAME=1 OTHER=0" ...]

Each gets an `anyjev-cluster serve` of its own. They take the load in short turns, so that a machine whose speed
drifts treats them alike. A ratio is to the first row.
"""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from anyjev_cluster.launch.ports import free_port
from anyjev_core.reading.trace import Trace
from benchmarks.support.command_line import parser_of, report
from benchmarks.support.load import drive
from benchmarks.support.serving import BATCH_CALLS, BATCH_STATES, REPLAY, wait_for, without_labels

_TURN_S = 4
_SHOWN = ("a second", "p50 s", "p99 s", "rotations", "proxy CPU ms", "router CPU ms", "replicas CPU ms")


@contextmanager
def served(trace: Path, variables: str) -> Iterator[tuple[str, int]]:
    """The URL and the process of a cluster that has the trace's question certified."""
    environment = os.environ | dict(word.split("=", 1) for word in shlex.split(variables))
    model = {"model": Trace.load(trace).identity.model, "engine": REPLAY, "engine_args": {"trace": str(trace)}}
    port, command = free_port(), [sys.executable, "-m", "anyjev_cluster"]
    with tempfile.TemporaryDirectory() as folder:
        args = {"models": [model], "learning": {"audit_rate": 0}}
        (config := Path(folder) / "serve.yaml").write_text(json.dumps({"applications": [{"args": args}]}))
        words = [*command, "serve", "--config", str(config), "--port", str(port), "--data-dir", folder]
        # Not in this checkout, whose packages would come before those on PYTHONPATH.
        with subprocess.Popen(words, env=environment, cwd=folder, stdout=sys.stderr) as server:
            try:
                wait_for(server, (url := f"http://127.0.0.1:{port}") + "/readyz")
                words = [*command, "calibrate", "--trace", str(without_labels(trace, Path(folder))), "--url", url]
                subprocess.run(words, env=environment, cwd=folder, stdout=sys.stderr, check=True)
                yield url, server.pid
            finally:
                server.terminate()


def main() -> None:
    parser = parser_of(__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("environments", nargs="*", default=[""])
    parser.add_argument("--turns", type=int, default=5, help=f"of {_TURN_S} s each, after one that warms up")
    args = parser.parse_args()
    question, loads = Trace.load(args.trace).question.model_dump(), {}
    with ExitStack() as stack:
        for number, variables in enumerate(args.environments, 1):
            url, root = stack.enter_context(served(args.trace.absolute(), variables))
            load = partial(drive, url, question, _TURN_S, root=root, warming_s=0.5)
            loads[f"environment {number}, single calls"] = partial(load, callers=64)
            loads[f"environment {number}, batches"] = partial(load, callers=BATCH_CALLS, batch=BATCH_STATES)
        _, *turns = ([load() for load in loads.values()] for _ in range(1 + args.turns))
    for row, name in enumerate(loads):
        # Means, since batches end together and so fall unevenly into turns.
        figures = {figure: np.mean([turn[row][figure] for turn in turns]) for figure in _SHOWN}
        rates = [round(turn[row]["a second"]) for turn in turns]
        ratio = figures["a second"] / np.mean([turn[0]["a second"] for turn in turns])
        statuses = {status for turn in turns for status in turn[row]["statuses"]}
        report(name, {"ratio": ratio, **figures, "by turn": rates, "statuses": statuses})


if __name__ == "__main__":
    main()
