"""The cluster's own cost and behaviour, on real Ray Serve over loopback. The engine is simulated.

python -m benchmarks.routing TRACE.npz [overhead] [scaling] [overload]
"""

import argparse
import asyncio
import io
import itertools
import json
import tempfile
import time
from collections import Counter
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

import aiohttp
import numpy as np
import psutil

from anyjev_cluster.cli import main as command_line
from anyjev_cluster.launch.checks import bindable_port
from anyjev_cluster.launch.config import ServeConfig
from anyjev_cluster.launch.isolation import keep_local
from anyjev_core.trace import Trace

REPLAY = "anyjev_deployments.engines.replay:ReplayEngine"
QUIET = {"enable_access_log": False}


class Bench:
    def __init__(self, trace_path, folder, seconds):
        self.path, self.folder, self.seconds = trace_path.absolute(), folder, seconds
        self.trace = Trace.load(trace_path)
        self.port = bindable_port("127.0.0.1", 0)
        self.url = f"http://127.0.0.1:{self.port}"
        self.rows = itertools.count()

    @contextmanager
    def application(self, replicas=1, limits=None, **timing):
        """Ours, with the trace's question certified."""
        from anyjev_cluster.launch.deploy import deployed

        model = {"model": self.trace.identity.model, "engine": REPLAY, "replicas": replicas}
        args = {
            "models": [model | {"engine_args": {"trace": str(self.path), **timing}}],
            "store": {"data_dir": self.folder},
            "learning": {"audit_rate": 0},
            "limits": limits or {},
        }
        config = ServeConfig(http_options={"port": self.port}, applications=[{"args": args}])
        with deployed(config, own_ray=True, allow_no_key=False):
            with redirect_stdout(io.StringIO()):
                command_line(["calibrate", "--trace", str(self.path), "--url", self.url])
            yield

    def body(self, rotations):
        questions = {"q": self.trace.question.model_dump()}
        request = {"model": "jev-latest", "state": str(next(self.rows)), "questions": questions}
        return json.dumps(request | {"x_anyjev": {"rotations": rotations}})

    def drive(self, callers=None, rate=None, rotations="auto", seconds=None):
        """A closed loop of `callers`, or `rate` requests a second however slow the answers are."""
        results = []

        async def ask(session):
            started = time.monotonic()
            async with session.post(f"{self.url}/v1/systemone", data=self.body(rotations)) as response:
                reply = await response.json()
            read = reply["answers"]["q"]["x_anyjev"]["rotations_read"] if "answers" in reply else 0
            results.append((response.status, time.monotonic() - started, read, time.monotonic()))

        async def caller(session, until):
            while time.monotonic() < until:
                await ask(session)

        async def run(until):
            async with (
                aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session,
                asyncio.TaskGroup() as tasks,
            ):
                for _ in range(callers or 0):
                    tasks.create_task(caller(session, until))
                due = time.monotonic()
                while rate and due < until:
                    tasks.create_task(ask(session))
                    due += 1 / rate
                    await asyncio.sleep(due - time.monotonic())

        warm_at = time.monotonic() + 2
        asyncio.run(run(end := warm_at + (seconds or self.seconds)))
        status, latency, read, finished = np.array(results).T
        timed = (finished > warm_at) & (finished <= end)
        answered, refused = timed & (status == 200), timed & (status == 529)
        return {
            "a second": round(answered.sum() / (end - warm_at), 1),
            "p50 ms": round(1000 * np.median(latency[answered])),
            "p99 ms": round(1000 * np.quantile(latency[answered], 0.99)),
            "rotations": int(read.sum()),
            "statuses": dict(Counter(status.astype(int).tolist())),
            **({"529 p99 ms": round(1000 * np.quantile(latency[refused], 0.99))} if refused.any() else {}),
        }

    def shards_computed(self):
        from ray import serve

        from anyjev_deployments.builder import replica_deployment_name
        from anyjev_deployments.settings import ModelSettings

        name = replica_deployment_name(ModelSettings(model=self.trace.identity.model))
        replicas = serve.get_deployment_handle(name, "anyjev")
        return sum(totals.get("shards", 0) for totals in replicas.broadcast("totals").results())


def report(name, figures):
    print(f"{name:38}", *(f"{key} {value}" for key, value in figures.items()), sep="  ", flush=True)


def overhead(bench):
    """An engine that costs nothing, and 64 callers."""
    from ray import serve

    with bench.application():
        report("certified", bench.drive(64))
        report("full read", bench.drive(64, rotations="all"))

    options = {"max_ongoing_requests": 10_000, "logging_config": QUIET, "ray_actor_options": {"num_cpus": 0}}

    @serve.deployment(**options)
    async def nothing(request):
        return {}

    @serve.deployment(**options)
    class OneCallAShard:
        def __init__(self, replica, shards):
            self.replica, self.shards = replica, shards

        async def __call__(self, request):
            await asyncio.gather(*(self.replica.remote(rotation) for rotation in range(self.shards)))
            return {}

    baselines = {
        "empty Serve endpoint": nothing.bind(),
        "one call a shard": OneCallAShard.bind(nothing.bind(), len(bench.trace.rotations)),
    }
    serve.start(http_options={"host": "127.0.0.1", "port": bench.port}, logging_config=QUIET)
    for name, application in baselines.items():
        serve.run(application, name="baseline")
        report(name, bench.drive(64))
        serve.delete("baseline")
    serve.shutdown()


def scaling(bench):
    """An engine slow enough that the two cores under the simulation are not the limit."""
    for replicas in (1, 4):
        with bench.application(replicas, step_s=0.005, shard_s=0.025, batch_tokens=1024):
            report(f"{replicas} replicas, idle, full read", bench.drive(1, rotations="all", seconds=4))
            before = bench.shards_computed()
            figures = bench.drive(16 * replicas)
            unused = 1 - figures["rotations"] / (bench.shards_computed() - before)
            report(f"{replicas} replicas, saturated, certified", figures | {"unused": f"{unused:.1%}"})


def overload(bench):
    """Five times the load that the engine can take, twice, to show that memory stays flat. All requests cost alike."""
    with bench.application(step_s=0.005, shard_s=0.025, batch_tokens=256):
        (router,) = [p for p in psutil.Process().children(recursive=True) if ":anyjev:router" in " ".join(p.cmdline())]
        report("peak", peak := bench.drive(4, rotations=4))
        for _ in range(2):
            report(
                "5 times the peak",
                bench.drive(rate=5 * peak["a second"], rotations=4) | {"router MB": router.memory_info().rss >> 20},
            )


def main():
    scenarios = {scenario.__name__: scenario for scenario in (overhead, scaling, overload)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("trace", type=Path)
    parser.add_argument("scenarios", nargs="*", default=list(scenarios))
    parser.add_argument("--seconds", type=float, default=15, help="for each row, after 2 of warming up")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        keep_local(Path(folder))
        from anyjev_cluster.launch.ray_cluster import local_ray

        with local_ray({}):
            bench = Bench(args.trace, folder, args.seconds)
            for name in args.scenarios:
                scenarios[name](bench)


if __name__ == "__main__":
    main()
