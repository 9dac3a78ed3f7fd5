"""A real cluster on loopback for a benchmark, and callers for it."""

import asyncio
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import Any
from urllib.request import urlopen

import numpy as np

from anyjev_cluster import AsyncClient
from anyjev_cluster.cli import main as command_line
from anyjev_cluster.launch.config import ServeConfig
from anyjev_cluster.launch.isolation import keep_local
from anyjev_cluster.launch.ports import free_port
from anyjev_core import DecideResponse
from anyjev_core.reading.trace import UNLABELLED

REPLAY = "anyjev_deployments.engines.replay:ReplayEngine"
BATCH_STATES, BATCH_CALLS = 64, 4
_NEVER_FULL = {"queued_steps": 100_000}  # A benchmark's callers wait, and are not refused.


class Cluster:
    """Its applications come one after another. They share a store, and no cache."""

    def __init__(self, folder):
        self.folder = folder
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"

    @contextmanager
    def application(self, model, **settings):
        from anyjev_cluster.launch.deploy import deployed

        args = {"models": [model], "store": {"data_dir": self.folder}, "limits": _NEVER_FULL} | settings
        self._config = ServeConfig(http_options={"port": self.port}, applications=[{"args": args}])
        with deployed(self._config, own_ray=True):
            yield

    def command(self, *words):
        with redirect_stdout(sys.stderr):
            if status := command_line([*map(str, words), "--url", self.url]):
                sys.exit(status)

    def states_file(self, states):
        path = self.folder / "states.jsonl"
        path.write_text("".join(json.dumps({"state": state}) + "\n" for state in states))
        return path

    def total(self, name):
        """One of the replicas' `totals`, summed."""
        from ray import serve

        from anyjev_deployments.serve.builder import replica_deployment_name

        replicas = serve.get_deployment_handle(replica_deployment_name(self._config.app.args.models[0]), "anyjev")
        return sum(totals.get(name, 0) for totals in replicas.broadcast("totals").results())

    def ask_all(self, requests, callers, **overrides):
        """Each caller takes the next (state, questions) as soon as it has an answer.

        Gives the seconds in all, and the responses and their latencies in the order of `requests`.
        """
        waiting, results = enumerate(requests), {}

        async def caller(client):
            for number, (state, questions) in waiting:
                asked = time.monotonic()
                results[number] = await client.decide(state, questions, **overrides), time.monotonic() - asked

        async def run():
            async with AsyncClient(self.url, retries=0) as client:
                started = time.monotonic()
                await asyncio.gather(*(caller(client) for _ in range(callers)))
                return time.monotonic() - started

        return asyncio.run(run()), *zip(*(results[number] for number in sorted(results)), strict=True)

    def ask_in_batches(
        self, states: Sequence[str], questions: dict[str, Any], **overrides: Any
    ) -> tuple[list[DecideResponse], list[float]]:
        """A few calls of `BATCH_STATES` at a time. Gives each state's response, and the latency of its call."""

        def call(start: int) -> list[tuple[DecideResponse, float]]:
            body = {"model": "jev-latest", "states": states[start : start + BATCH_STATES], "questions": questions}
            asked = time.monotonic()
            with urlopen(f"{self.url}/v1/batch", json.dumps(body | {"x_anyjev": overrides}).encode()) as reply:
                results, seconds = json.load(reply)["results"], time.monotonic() - asked
            return [(DecideResponse.model_validate(result), seconds) for result in results]

        with ThreadPoolExecutor(BATCH_CALLS) as callers:
            pairs = [pair for pairs in callers.map(call, range(0, len(states), BATCH_STATES)) for pair in pairs]
        return [response for response, _ in pairs], [seconds for _, seconds in pairs]


@contextmanager
def local_cluster():
    with tempfile.TemporaryDirectory() as folder:
        keep_local(Path(folder))
        from anyjev_cluster.launch.ray_cluster import local_ray

        with local_ray({}):
            yield Cluster(Path(folder))


def without_labels(trace: Path, folder: Path) -> Path:
    """A copy that `calibrate` certifies. From labels it would fit a head, which reads a single rotation."""
    with np.load(trace) as arrays:
        np.savez(copy := folder / "unlabelled.npz", **{**arrays, "labels": np.full_like(arrays["labels"], UNLABELLED)})
    return copy


def wait_for(server: subprocess.Popen[bytes], url: str) -> None:
    while server.poll() is None:
        with suppress(OSError), urlopen(url):
            return
        time.sleep(0.5)
    sys.exit(f"the server behind {url} ended as it started")
