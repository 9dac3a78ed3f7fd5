"""Certified single calls on an engine that costs nothing, in several environments at once.

    python -m benchmarks.single_calls TRACE.npz "PYTHONPATH=OLD:OLD/deployments:OLD/cluster" "" "NAME=1 OTHER=0"

Each gets an `anyjev-cluster serve` of its own. They take the load in short turns, so that a machine whose speed
drifts treats them alike. The ratio is to the first.
"""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from anyjev_cluster.launch.checks import bindable_port
from anyjev_core.trace import Trace
from benchmarks.common import parser_of, report
from benchmarks.load import drive
from benchmarks.routing import REPLAY
from benchmarks.serving import wait_for

_SHOWN = ("a second", "p50 s", "p99 s", "rotations", "proxy CPU ms", "router CPU ms", "replicas CPU ms")


@contextmanager
def served(trace: Path, variables: str) -> Iterator[tuple[str, int]]:
    """The URL and the process of a cluster that has the trace's question certified."""
    environment = os.environ | dict(word.split("=", 1) for word in shlex.split(variables))
    model = {"model": Trace.load(trace).identity.model, "engine": REPLAY, "engine_args": {"trace": str(trace)}}
    port, command = bindable_port("127.0.0.1", 0), [sys.executable, "-m", "anyjev_cluster"]
    with tempfile.TemporaryDirectory() as folder:
        args = {"models": [model], "learning": {"audit_rate": 0}}
        (config := Path(folder) / "serve.yaml").write_text(json.dumps({"applications": [{"args": args}]}))
        words = [*command, "serve", "--config", str(config), "--port", str(port), "--data-dir", folder]
        # Not in this checkout, whose packages would come before those on PYTHONPATH.
        with subprocess.Popen(words, env=environment, cwd=folder, stdout=sys.stderr) as server:
            try:
                wait_for(server, (url := f"http://127.0.0.1:{port}") + "/readyz")
                words = [*command, "calibrate", "--trace", str(trace), "--url", url]
                subprocess.run(words, env=environment, cwd=folder, stdout=sys.stderr, check=True)
                yield url, server.pid
            finally:
                server.terminate()


def main() -> None:
    parser = parser_of(__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("environments", nargs="+")
    parser.add_argument("--turns", type=int, default=6, help="of 2.5 s each")
    parser.add_argument("--callers", type=int, default=64)
    args = parser.parse_args()
    question = Trace.load(args.trace).question.model_dump()
    with ExitStack() as stack:
        clusters = [stack.enter_context(served(args.trace.absolute(), variables)) for variables in args.environments]
        _, *turns = (
            [drive(url, question, 2, args.callers, root=root, warming_s=0.5) for url, root in clusters]
            for _ in range(1 + args.turns)
        )
    for number, variables in enumerate(args.environments):
        figures = {name: np.median([turn[number][name] for turn in turns]) for name in _SHOWN}
        ratio = np.median([turn[number]["a second"] / turn[0]["a second"] for turn in turns])
        statuses = {status for turn in turns for status in turn[number]["statuses"]}
        report(variables[:42] or "as it is", {"ratio": ratio, **figures, "statuses": statuses})


if __name__ == "__main__":
    main()
