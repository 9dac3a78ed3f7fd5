"""Running the application on Serve."""

import asyncio
import logging
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.api import RunTarget
from ray.serve.context import _get_global_client
from ray.serve.exceptions import RayServeException
from ray.serve.schema import ApplicationStatus

from anyjev_cluster.launch.config import ServeConfig
from anyjev_cluster.launch.ports import check_port
from anyjev_cluster.launch.transport import serve_variables
from anyjev_cluster.terminal import say
from anyjev_core.api.errors import SetupError
from anyjev_deployments.engines.base import NotYetError
from anyjev_deployments.http.hosts import check_exposure
from anyjev_deployments.http.keys import Keys
from anyjev_deployments.serve.builder import application, check_gpus, gpus_of
from anyjev_deployments.serve.credentials import Credentials

_REPORT_EVERY_S = 15
_AUDITS_S = 60
_LAST_BYTES_S = 1.0  # for the last answers to pass the proxy
_LAST_ERROR = re.compile(r"^(?:\w+\.)*(\w*(?:Error|Exception))(?:\(\w+\))?: (.+)$", re.MULTILINE)


@contextmanager
def deployed(config: ServeConfig, own_ray: bool) -> Iterator[str]:
    """Yield the application's URL once it is running. Afterwards it drains, and other applications go on."""
    logging.getLogger("ray.serve").disabled = True
    app, http = config.app, config.http_options
    if own_ray:
        check_gpus(app.args, ray.cluster_resources().get("GPU", 0))

    if running := _get_global_client(raise_if_no_controller_running=False):
        host, port = running.http_config.host, running.http_config.port
        check_exposure(host, Keys.from_environment(), app.args.allow_no_key)
        _check_free(config, running.get_serve_details()["applications"])
    else:
        host, port = http.host, http.port
        if not own_ray and not ray.util.client.ray.is_connected():  # Ray Client's are another machine's ports.
            check_port(host, port)
        _start_serve(config, own_ray)
    patient = True
    try:
        run_application(config)
        shown = {"0.0.0.0": "127.0.0.1", "::": "[::1]"}.get(host) or (f"[{host}]" if ":" in host else host)
        try:
            yield f"http://{shown}:{port}{app.route_prefix.rstrip('/')}"
        finally:
            patient = False  # if another signal ends the wait
            _drain(config)
            patient = True
    finally:
        if own_ray:
            ray._private.worker._worker_logs_enabled = False  # or Ray reports Serve's own exit as a failure
            if patient:
                serve.shutdown()
        else:
            with suppress(TimeoutError):  # Serve goes on deleting it.
                serve.delete(app.name, _blocking=patient)
            is_deployed(app.name)  # Once Serve answers this, it has heard the other.


def run_application(config: ServeConfig, credentials: Credentials | None = None, mended: str = "") -> None:
    """Serve's status goes on showing an error that this deployment has `mended`, for a moment."""
    target = RunTarget(application(config.app.args, credentials), config.app.name, config.app.route_prefix)
    serve.run_many([target], wait_for_ingress_deployment_creation=False, wait_for_applications_running=False)
    _wait_until_running(config, mended)


def _start_serve(config: ServeConfig, own_ray: bool) -> None:
    http = config.http_options
    try:
        serve.start(
            config.proxy_location,
            http.model_dump(),
            logging_config={"enable_access_log": False},
            controller_options={"runtime_env": {"env_vars": serve_variables()}} if own_ray else None,
        )
    except (RayError, RayServeException, TimeoutError) as error:
        ray._private.worker._worker_logs_enabled = False
        cause = ": ".join(filter(None, _last_error(str(error))))
        raise SetupError(f"Serve's HTTP proxy did not start on {http.host}:{http.port}: {cause}") from None


def _last_error(messages: str) -> tuple[str, str]:
    """The kind, if it has one, and the text of the error that Ray's tracebacks end in."""
    kind, text = (_LAST_ERROR.findall(messages) or [("", " ".join(messages.split()))])[-1]
    return kind, text


def _drain(config: ServeConfig) -> None:
    say("Stopping once the requests in flight are answered. Another signal stops at once ...")
    with suppress(RayError, RayServeException, TimeoutError):  # It is gone already, or stuck.
        routers, drained = serve.get_app_handle(config.app.name), 0
        seconds = config.app.args.limits.deadline_s + _AUDITS_S

        async def answering() -> int:
            # Not `results`: it waits in threads that a signal does not end, and Python would wait for them at its exit.
            async with asyncio.timeout(seconds):  # Serve's own time-out logs a traceback if it is interrupted.
                return len(await routers.broadcast("drain").results_async(return_exceptions=True))

        # Until the same number answer twice, since one may have started meanwhile.
        while drained < (drained := asyncio.run(answering())):
            time.sleep(_LAST_BYTES_S)


def is_deployed(name: str) -> bool:
    return name in serve.status().applications


def _check_free(config: ServeConfig, others: dict[str, dict[str, str]]) -> None:
    for name, other in others.items():
        if name == config.app.name or other["route_prefix"] == config.app.route_prefix:
            raise SetupError(
                f"this Ray cluster already runs the application {name!r} at {other['route_prefix']}; give ours "
                "another `name` and `route_prefix` in the config, or change that one with --update"
            )


def _wait_until_running(config: ServeConfig, mended: str) -> None:
    names = ", ".join(model.model for model in config.app.args.models)
    say(f"Loading {names} ...")
    started = reported = time.monotonic()
    told = ""
    while (status := serve.status().applications[config.app.name]).status != ApplicationStatus.RUNNING:
        messages = "\n".join([status.message, *(part.message for part in status.deployments.values())])
        kind, text = _last_error(messages)
        if kind in (SetupError.__name__, NotYetError.__name__) and text != mended:  # Serve would try again, in vain.
            raise SetupError(text)
        if status.status == ApplicationStatus.DEPLOY_FAILED:
            cause = f"{kind}: {text}" if kind else text
            raise SetupError(f"the application did not start: {cause} (Ray's logs have the rest)")
        if kind and text not in (told, mended):
            say(f"A start failed, and is tried again: {kind}: {(told := text)}")
        if time.monotonic() - reported > _REPORT_EVERY_S:
            reported = time.monotonic()
            say(f"Still loading after {reported - started:.0f} s{_waiting_for(config, messages)} ...")
        time.sleep(0.3)


def _waiting_for(config: ServeConfig, messages: str) -> str:
    """Serve says the same of a replica whose process is merely slow to start."""
    if "to be scheduled" not in messages:
        return ""
    settings, free = config.app.args, ray.available_resources()
    needs = [settings.router_resources, *({"GPU": gpus_of(model), **model.resources} for model in settings.models)]
    if settings.encoder:
        needs.append({"GPU": settings.encoder.gpus, **settings.encoder.resources})
    lacking = {name for need in needs for name, amount in need.items() if amount > free.get(name, 0)}
    return f" (waiting for a free {' and '.join(sorted(lacking))})" if lacking else ""
