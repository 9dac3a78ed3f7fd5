"""What can be found wrong before anything is started."""

import asyncio
import ipaddress
import socket

from anyjev_cluster.terminal import say
from anyjev_core.errors import SetupError
from anyjev_deployments.engines.base import installed_engine
from anyjev_deployments.http.keys import Keys
from anyjev_deployments.settings import BUILT_IN_ENGINES, ModelSettings, StoreSettings
from anyjev_deployments.store import open_store


def check_exposure(host: str, allow_no_key: bool) -> None:
    try:
        local = ipaddress.ip_address(host).is_loopback
    except ValueError:
        local = host == "localhost"
    if not (local or allow_no_key or Keys.from_environment()):
        raise SetupError(
            f"anyone who can reach {host} could use the cluster and change its profiles; set ANYJEV_API_KEYS, "
            "or give --allow-no-key if that is meant"
        )


def bindable_port(host: str, port: int) -> int:
    """`port`, or a free one for 0."""
    try:
        with socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            return int(probe.getsockname()[1])
    except OSError as error:
        reason = str(error.strerror).partition(" (")[0].lower()
        raise SetupError(f"cannot listen on {host}:{port}: {reason}; choose another --port or --host") from None


def check_store(settings: StoreSettings) -> None:
    async def ping() -> None:
        store = open_store(settings)
        try:
            await store.ping()
        finally:
            await store.close()

    asyncio.run(ping())


def fetch_model(model: ModelSettings) -> None:
    """Here, and not first in a replica, so that the person sees the download and any mistake in the name."""
    model.check_server()
    if model.engine in BUILT_IN_ENGINES:
        installed_engine(model.engine, has_gpu=True)
        from anyjev_deployments.engines.checkpoint import fetch  # needs the engine's packages

        what = f"the tokenizer of {model.model}" if model.engine_url else model.model
        fetch(model.model, model.revision, lambda: say(f"Downloading {what} ..."), weights=not model.engine_url)
