"""Notices an engine that is alive but no longer answers."""

import asyncio
import time

from anyjev_core.canonical import canonical
from anyjev_core.errors import EngineError
from anyjev_core.questions import Noul
from anyjev_deployments.engines.base import Engine
from anyjev_deployments.shards import Shard

_PROBE = Shard("ping", canonical(Noul(instructions="Is this a word?")), rotation=0)


class Watchdog:
    """Silence alone proves nothing, since callers cancel. After a silence, a probe that nobody cancels decides."""

    def __init__(self, engine: Engine, timeout_s: float) -> None:
        self._engine = engine
        self._timeout_s = timeout_s
        self._silent_since: float | None = None
        self._probe: asyncio.Task[object] | None = None

    def asked(self) -> None:
        self._silent_since = self._silent_since or time.monotonic()

    def answered(self, more_to_come: bool) -> None:
        self._silent_since = time.monotonic() if more_to_come else None

    def check(self) -> None:
        if self._probe and self._probe.done():
            probe, self._probe, self._silent_since = self._probe, None, None
            probe.result()
        if self._silent_since is None:
            return
        silence = time.monotonic() - self._silent_since
        if self._probe and silence > self._timeout_s:
            raise EngineError(f"the engine has answered nothing for {silence:.0f} s")
        if not self._probe and silence > self._timeout_s / 4:
            self._probe = asyncio.create_task(self._engine.read([_PROBE]))
