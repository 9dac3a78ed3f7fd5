"""A real cluster on loopback for a benchmark, and callers for it."""

import asyncio
import json
import sys
import tempfile
import time
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

from anyjev_cluster import AsyncClient
from anyjev_cluster.cli import main as command_line
from anyjev_cluster.launch.checks import bindable_port
from anyjev_cluster.launch.config import ServeConfig
from anyjev_cluster.launch.isolation import keep_local

_NEVER_FULL = {"queued_steps": 100_000}  # A benchmark's callers wait, and are not refused.


class Cluster:
    """Its applications come one after another. They share a store, and no cache."""

    def __init__(self, folder):
        self.folder = folder
        self.port = bindable_port("127.0.0.1", 0)
        self.url = f"http://127.0.0.1:{self.port}"

    @contextmanager
    def application(self, model, **settings):
        from anyjev_cluster.launch.deploy import deployed

        args = {"models": [model], "store": {"data_dir": self.folder}, "limits": _NEVER_FULL} | settings
        self._config = ServeConfig(http_options={"port": self.port}, applications=[{"args": args}])
        with deployed(self._config, own_ray=True, allow_no_key=False):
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


@contextmanager
def local_cluster():
    with tempfile.TemporaryDirectory() as folder:
        keep_local(Path(folder))
        from anyjev_cluster.launch.ray_cluster import local_ray

        with local_ray({}):
            yield Cluster(Path(folder))
