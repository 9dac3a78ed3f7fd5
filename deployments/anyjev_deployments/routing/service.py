"""Everything that one router does, put together."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

from anyjev_core.errors import AnyJevError, DeadlineError, OverloadedError, UnavailableError
from anyjev_core.messages import DecideRequest, DecideResponse, TraceRequest, TraceResponse
from anyjev_deployments.learning.learner import Learner
from anyjev_deployments.learning.teacher import Teacher
from anyjev_deployments.routing.catalogue import Catalogue
from anyjev_deployments.routing.decider import Decider
from anyjev_deployments.routing.models import Models
from anyjev_deployments.routing.profiles import ProfileCache
from anyjev_deployments.routing.reader import ShardReader
from anyjev_deployments.routing.sharing import SharedWork
from anyjev_deployments.routing.telemetry import Telemetry
from anyjev_deployments.routing.validation import encode, parse
from anyjev_deployments.settings import Settings
from anyjev_deployments.store.base import Store

T = TypeVar("T")


class Service:
    def __init__(self, settings: Settings, readers: Sequence[ShardReader], store: Store) -> None:
        self.settings = settings
        self.store = store
        self.telemetry = telemetry = Telemetry()
        self.models = Models(settings.models, readers, telemetry)
        self.profiles = profiles = ProfileCache(store, settings, telemetry)
        self.catalogue = Catalogue(settings, self.models, store, profiles)
        self.learner = Learner(settings.learning, Teacher(settings, store, profiles, telemetry), store, telemetry)
        self._decider = Decider(settings, self.models, profiles, self.learner, telemetry)
        self._shared: SharedWork[DecideResponse] = SharedWork()
        self._running = 0

    async def decide(self, request: DecideRequest, body: bytes) -> DecideResponse:
        """`body` is what `request` was read from: equal requests share their work."""
        started, result = time.monotonic(), "cancelled"
        try:
            response = await self._shared.run(body, lambda: self._bounded(lambda: self._decider.decide(request)))
            result = "ok"
            self.telemetry.observe("request_seconds", time.monotonic() - started)
            return response
        except Exception as error:
            result = (error if isinstance(error, AnyJevError) else AnyJevError).error_type
            raise
        finally:
            self.telemetry.count("requests", result=result)

    async def decide_dict(self, body: object) -> dict[str, Any]:
        data = encode(body, self.settings.limits)
        response = await self.decide(parse(DecideRequest, data, self.settings.limits), data)
        return response.model_dump(mode="json")

    async def trace(self, request: TraceRequest) -> TraceResponse:
        return await self._bounded(lambda: self._decider.trace(request))

    async def store_answers(self) -> bool:
        try:
            await asyncio.wait_for(self.store.ping(), self.settings.store.timeout_s)
        except (UnavailableError, TimeoutError):
            return False
        return True

    async def take_stock(self) -> None:
        """Record the gauges."""
        self.telemetry.observe("store_up", await self.store_answers())
        for model in self.models.all:
            self.telemetry.observe("queued_tokens", model.dispatcher.queued_tokens, model=model.settings.model)

    async def close(self) -> None:
        await self.learner.close()
        await self.store.close()

    async def _bounded(self, work: Callable[[], Awaitable[T]]) -> T:
        limits = self.settings.limits
        if self._running >= limits.requests:
            raise OverloadedError(f"the router is working on its limit of {limits.requests} requests; try again")
        self._running += 1
        try:
            async with asyncio.timeout(limits.deadline_s):
                return await work()
        except TimeoutError:
            raise DeadlineError(f"no answer within the deadline of {limits.deadline_s:g} s") from None
        finally:
            self._running -= 1
