"""The Ray cluster under the application: one of our own, or one that we join."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import psutil
import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from anyjev_cluster.launch.ports import free_port
from anyjev_core.api.errors import SetupError

_RAY_CLIENT_PORT = 10001
_OBJECT_STORE_BYTES = 256 << 20  # Only shards pass through it.
_QUIET: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
# Ray's housekeeping runs ten times a second, and each time it stalls every thread of a model on the same cores.
_SELDOM = {
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.4",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "1000",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_task_events_report_interval_ms": "0",  # They are for the dashboard, which is off.
}


@contextmanager
def local_ray(runtime_env: dict[str, Any], metrics_port: int | None = None) -> Iterator[str]:
    """Start Ray and yield its Ray Client URL. Afterwards, none of its processes is left."""
    os.environ.update(_SELDOM | os.environ)
    me = psutil.Process()
    not_ours = set(me.children(recursive=True))
    try:
        try:
            ray.init(
                address="local",
                include_dashboard=False,
                object_store_memory=_OBJECT_STORE_BYTES,
                runtime_env=runtime_env,
                _metrics_export_port=metrics_port,
                **_QUIET,
            )
        except Exception as error:  # That is the very class of its time-out on a busy machine.
            raise SetupError(f"Ray did not start: {' '.join(str(error).split())[:400]}") from None
        port = free_port([_RAY_CLIENT_PORT])
        # `ray.init` has no option for this, and `ray start` would outlive us.
        node: Any = ray._private.worker._global_node
        node._ray_params.ray_client_server_port = port
        node.start_ray_client_server()
        yield f"ray://127.0.0.1:{port}"
    finally:
        ours = list(set(me.children(recursive=True)) - not_ours)
        try:
            ray.shutdown()
        finally:
            for process in ours:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            psutil.wait_procs(ours, timeout=5)


@contextmanager
def joined_ray(address: str, runtime_env: dict[str, Any]) -> Iterator[None]:
    try:
        ray.init(address=address, runtime_env=runtime_env, **_QUIET)
    except (ConnectionError, RuntimeError, ValueError, RayError) as error:
        raise SetupError(f"cannot join Ray at {address}: {' '.join(str(error).split())[:400]}") from None
    try:
        _check_versions()
        yield
    finally:
        ray.shutdown()


def _check_versions() -> None:
    """Ray compares its own version and Python's. Ours must match too: routers and replicas exchange pickles."""

    def installed() -> str:  # Nested, so that it is sent whole and a node needs nothing to run it.
        try:
            return version("anyjev-cluster")
        except PackageNotFoundError:
            return "none"

    probe = ray.remote(num_cpus=0)(installed)
    for node in ray.nodes():
        if node["Alive"]:
            there = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
            if (found := ray.get(probe.options(scheduling_strategy=there).remote())) != installed():
                raise SetupError(
                    f"the node {node['NodeManagerAddress']} has anyjev-cluster {found} and this is {installed()}; "
                    "install the same version on every node, or name a wheel in the config's runtime_env"
                )
