"""A cluster for the length of a `with` block."""

import os
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from anyjev_cluster.launch.checks import await_a_server, check_store, fetch_encoder, fetch_model, listens
from anyjev_cluster.launch.config import ServeConfig
from anyjev_cluster.launch.isolation import keep_local, keep_quiet
from anyjev_cluster.launch.ports import check_port, free_port
from anyjev_cluster.terminal import say
from anyjev_core.api.errors import SetupError
from anyjev_deployments.http.hosts import check_exposure
from anyjev_deployments.http.keys import Keys
from anyjev_deployments.settings import Settings

_METRICS_OFFSET = 1000  # from the HTTP port, so that two clusters which start together never choose the same
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@dataclass(frozen=True, slots=True)
class Addresses:
    http: str
    ray_client: str | None
    metrics: str | None


@contextmanager
def running(
    config: ServeConfig, ray_address: str | None = None, metrics_port: int | None = None
) -> Iterator[Addresses]:
    """Ctrl-C, SIGTERM and SIGHUP all raise `KeyboardInterrupt` in the block."""
    settings, http, env = config.app.args, config.http_options, config.app.runtime_env
    _interrupt_on_signals()
    check_exposure(http.host, _keys(), settings.allow_no_key)
    if ray_address is None:
        check_port(http.host, http.port)
        if metrics_port:
            check_port("127.0.0.1", metrics_port, "--metrics-port")
    _prepare(settings, ray_address is None)

    # Ray reads the environment as it is imported.
    import ray

    from anyjev_cluster.launch.deploy import deployed
    from anyjev_cluster.launch.ray_cluster import joined_ray, local_ray
    from anyjev_deployments.ingress import READY_FILE

    say(f"Joining Ray at {ray_address} ..." if ray_address else "Starting Ray ...")
    if ray_address:
        with joined_ray(ray_address, env):
            _interrupt_on_signals()  # Ray has put in a handler of its own.
            with deployed(config, own_ray=False) as url:
                yield Addresses(url, None, None)
        return
    (ready := _address_file(config)).unlink(missing_ok=True)
    os.environ[READY_FILE] = str(ready)
    metrics_port = metrics_port or free_port([http.port + _METRICS_OFFSET])
    with local_ray(env, metrics_port) as ray_client, ExitStack() as stack:
        _interrupt_on_signals()
        stack.callback(ready.unlink, missing_ok=True)
        url = stack.enter_context(deployed(config, own_ray=True))
        ready.write_text(ray.get_runtime_context().gcs_address)
        yield Addresses(url, ray_client, f"http://127.0.0.1:{metrics_port}/metrics")


def update(config: ServeConfig, ray_address: str | None = None) -> list[str]:
    """Apply `config` to what `running` started, and give the names of the settings that changed."""
    ready, http = _address_file(config), config.http_options
    if not (ray_address or (ready.exists() and listens(f"//{ready.read_text()}"))):
        raise SetupError(
            f"no cluster is ready on port {http.port} with its data in {config.app.args.store.data_dir}; give the "
            "--port and --data-dir that it was started with, or --ray-address"
        )
    _keys()
    _prepare(config.app.args, ray_address is None)

    from anyjev_cluster.launch.ray_cluster import joined_ray
    from anyjev_cluster.launch.update import apply

    with joined_ray(ray_address or ready.read_text(), config.app.runtime_env):
        return apply(config, ray_address is None)


def _keys() -> Keys:
    (keys := Keys.from_environment()).load()
    if keys.path:  # Ray's workers have another home.
        os.environ["ANYJEV_KEYS_FILE"] = str(keys.path)
    return keys


def _prepare(settings: Settings, own_ray: bool) -> None:
    keep_quiet()
    check_store(settings.store)
    if own_ray:
        for model in settings.models:
            fetch_model(model)
            await_a_server(model.engine_url)
        if settings.encoder:
            fetch_encoder(settings.encoder)
        keep_local(settings.store.data_dir / "ray-home")


def _address_file(config: ServeConfig) -> Path:
    """While our own Ray runs the application, this holds its address."""
    return config.app.args.store.data_dir / "ray-home" / f"serving-{config.http_options.port}"


def _interrupt_on_signals() -> None:
    for number in _STOP_SIGNALS:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, signal.default_int_handler)
