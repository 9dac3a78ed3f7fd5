"""Identical requests in flight share one computation."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Hashable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

T = TypeVar("T")

# A client that timed out retries after a short pause. Work outlives its last caller by a fifth of the time
# that it has run, so a long computation is there for the retry and a short one leaves almost at once.
_LINGER_SHARE = 0.2
_MOST_LINGER_S = 2.0


@dataclass(slots=True)
class _Flight(Generic[T]):
    task: asyncio.Task[T]
    started: float
    callers: int = 0
    expiry: asyncio.TimerHandle | None = None


class SharedWork(Generic[T]):
    def __init__(self) -> None:
        self._flights: dict[Hashable, _Flight[T]] = {}

    async def run(self, key: Hashable, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        if (flight := self._flights.get(key)) is None:
            flight = self._flights[key] = _Flight(asyncio.create_task(work()), time.monotonic())
            # Every caller may have left by the time it fails.
            flight.task.add_done_callback(lambda task: task.cancelled() or task.exception())
        if flight.expiry:
            flight.expiry.cancel()
        flight.callers += 1
        try:
            return await asyncio.shield(flight.task)
        finally:
            flight.callers -= 1
            if flight.task.done():
                self._end(key, flight)
            elif not flight.callers:
                linger = min(_MOST_LINGER_S, _LINGER_SHARE * (time.monotonic() - flight.started))
                flight.expiry = asyncio.get_running_loop().call_later(linger, self._end, key, flight)

    def _end(self, key: Hashable, flight: _Flight[T]) -> None:
        flight.task.cancel()
        if self._flights.get(key) is flight:
            del self._flights[key]
