"""Starts a replica's engine or encoder, through faults that may pass."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import TypeVar

from anyjev_deployments.engines.base import Engine, NotYetError, load_engine
from anyjev_deployments.settings import ModelSettings

log = logging.getLogger(__name__)

T = TypeVar("T")

_PAUSES_S = (1, 2, 4, 8, 15, 30, 60, 60, 60, 60)


async def patiently(model: str, start: Callable[[], Awaitable[T]]) -> T:
    """Serve gives a model up after three failed starts, however close together, so an outage is waited out here."""
    for pause in _PAUSES_S:
        try:
            return await start()
        except (NotYetError, ConnectionError, TimeoutError) as error:
            log.warning("%s did not start, and is tried again in %g s: %s", model, pause, error)
            await asyncio.sleep(pause)
    return await start()


async def started_engine(settings: ModelSettings) -> Engine:
    engine = load_engine(settings)
    try:
        await engine.start()
    except BaseException:
        engine.close()
        raise
    return engine
