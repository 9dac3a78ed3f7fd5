"""Keeps no more requests in flight than the cluster answers promptly."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

_PROMPT_S = 10.0


class Pace:
    """On a CPU, sixteen wide choices at once would make each other pass the deadline."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._allowed = min(2, most)
        self._active = 0
        self._changed = asyncio.Event()

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        while self._active >= self._allowed:
            self._changed.clear()
            await self._changed.wait()
        self._active += 1
        started = time.monotonic()
        try:
            yield
        finally:
            self._active -= 1
            prompt = time.monotonic() - started < _PROMPT_S
            self._allowed = min(self._most, self._allowed + 1) if prompt else max(1, self._allowed - 1)
            self._changed.set()
