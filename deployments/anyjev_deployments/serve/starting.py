"""Starts a replica's engine, through faults that may pass."""

import asyncio
import logging

from anyjev_deployments.engines.base import Engine, NotYetError, load_engine
from anyjev_deployments.settings import ModelSettings

log = logging.getLogger(__name__)

_PAUSES_S = (1, 2, 4, 8, 15, 30, 60, 60, 60, 60)


async def started_engine(settings: ModelSettings) -> Engine:
    """Serve gives a model up after three failed starts, however close together, so an outage is waited out here."""
    for pause in _PAUSES_S:
        try:
            return await _start(settings)
        except (NotYetError, ConnectionError, TimeoutError) as error:
            log.warning("%s did not start, and is tried again in %g s: %s", settings.model, pause, error)
            await asyncio.sleep(pause)
    return await _start(settings)


async def _start(settings: ModelSettings) -> Engine:
    engine = load_engine(settings)
    try:
        await engine.start()
    except BaseException:
        engine.close()
        raise
    return engine
