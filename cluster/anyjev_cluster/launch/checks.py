"""What can be found wrong before anything is started."""

import asyncio
import socket
import time
from collections.abc import Sequence
from importlib.util import find_spec
from urllib.parse import urlsplit

from anyjev_cluster.terminal import say
from anyjev_core.api.errors import SetupError
from anyjev_deployments.engines.base import installed_engine
from anyjev_deployments.server_urls import proxy_remark
from anyjev_deployments.settings import BUILT_IN_ENGINES, EncoderSettings, ModelSettings, StoreSettings
from anyjev_deployments.store import open_store

_SERVER_PATIENCE_S = 30


def check_store(settings: StoreSettings) -> None:
    async def ping() -> None:
        store = open_store(settings)
        try:
            await store.ping()
        finally:
            await store.close()

    asyncio.run(ping())


def await_a_server(urls: Sequence[str]) -> None:
    """A replica would wait minutes for one, and a mistake in the address would show only in Ray's logs."""
    if not urls or any(map(listens, urls)):
        return
    absent = f"listens at {' or '.join(urls)}"
    say(f"Nothing {absent} yet; waiting up to {_SERVER_PATIENCE_S} s ...")
    give_up_at = time.monotonic() + _SERVER_PATIENCE_S
    while not any(map(listens, urls)):
        if time.monotonic() > give_up_at:
            raise SetupError(f"no model server {absent}{proxy_remark(urls[0])}; start it, or check --engine-url")
        time.sleep(0.2)


def listens(url: str) -> bool:
    parts = urlsplit(url)
    try:
        with socket.create_connection((parts.hostname, parts.port or (443 if parts.scheme == "https" else 80)), 3):
            return True
    except OSError:
        return False


def fetch_encoder(encoder: EncoderSettings) -> None:
    if not find_spec("tokenizers"):
        raise SetupError("the encoder is not installed; in the checkout, run: pip install '.[onnx]'")
    from anyjev_deployments.engines import checkpoint  # needs those packages

    checkpoint.fetch_encoder(encoder, lambda: say(f"Downloading {encoder.model} ..."))


def fetch_model(model: ModelSettings) -> None:
    """Here, and not first in a replica, so that the person sees the download and any mistake in the name."""
    model.check_server()
    if model.engine in BUILT_IN_ENGINES:
        installed_engine(model.engine, has_gpu=True)
        from anyjev_deployments.engines.checkpoint import fetch  # needs the engine's packages

        what = f"the tokenizer of {model.model}" if model.engine_url else model.model
        fetch(model.model, model.revision, lambda: say(f"Downloading {what} ..."), weights=not model.engine_url)
