"""Collects what a router's decisions teach, audits some of them, and hands it all on in the background."""

import asyncio
import logging
import random
import time

import numpy as np
from cachetools import LRUCache

from anyjev_core.errors import EngineError, UnavailableError
from anyjev_core.learning import run_of
from anyjev_core.merge import Merged
from anyjev_core.readout import Floats
from anyjev_core.stopping import Policy
from anyjev_core.trace import state_digest
from anyjev_deployments.learning.progress import Audit, Batch, Sample, pack_sample
from anyjev_deployments.learning.teacher import Teacher
from anyjev_deployments.routing.decision import Decision
from anyjev_deployments.routing.telemetry import Telemetry
from anyjev_deployments.routing.waves import Subject, read
from anyjev_deployments.settings import LearningSettings
from anyjev_deployments.store.base import Store

log = logging.getLogger(__name__)

REMEMBERED_QUESTIONS = 16_384
OPEN_BATCHES = 1024
_BUFFERED_BYTES = 32 << 20
_AUDITS_AT_ONCE = 64
_AUDITS_A_BATCH = 10_000
_AUDIT_PAUSES_S: tuple[float, ...] = (2, 10, 60, 300)
_TICK_S = 0.1
_COUNTS_EVERY_S = 2.0
_CLOSING_S = 5.0


class Learner:
    def __init__(self, settings: LearningSettings, teacher: Teacher, store: Store, telemetry: Telemetry) -> None:
        self._settings = settings
        self._teacher = teacher
        self._store = store
        self._telemetry = telemetry
        self._seen: LRUCache[str, None] = LRUCache(REMEMBERED_QUESTIONS)
        self._open: dict[str, Batch] = {}
        self._sealed: dict[str, Batch] = {}  # on their way, and unchanged until the store has them
        self._buffered_bytes = 0
        self._drawn = 0
        self._audits: set[asyncio.Task[Floats]] = set()
        self._worker: asyncio.Task[None] | None = None

    def recurs(self, key: str) -> bool:
        """Whether this router has met the question before. One that comes only once never reaches the store."""
        known = key in self._seen
        self._seen[key] = None
        return known

    def draws_audit(self, decision: Decision) -> bool:
        """Decided before reading, so that it cannot depend on how hard the state is. Call `audit` if so."""
        if decision.policy.threshold is None or not self._applies(decision):
            return False
        if random.random() >= self._settings.audit_rate:
            return False
        if self._drawn >= _AUDITS_AT_ONCE:
            self._telemetry.count("audits", model=decision.subject.identity.model, result="shed")
            return False
        self._drawn += 1
        return True

    def audit(self, decision: Decision, served: Merged | None) -> None:
        """Finish the full read, whether or not the caller stayed for the answer."""
        task = asyncio.create_task(self._full_read(decision, served))
        task.add_done_callback(lambda _: self._conclude(decision, task))
        self._audits.add(task)

    def observe(self, decision: Decision, served: Merged) -> None:
        if not self._applies(decision) or (batch := self._batch(decision)) is None:
            return
        batch.decisions += 1
        batch.rotations_read += len(served.logprobs)
        # Under a certificate only the hard states are read in full, and they are no fair sample.
        if decision.policy.threshold is None:
            self._sample(batch, decision, served.logprobs)

    async def close(self) -> None:
        if self._audits:
            await asyncio.wait(self._audits, timeout=6 * _CLOSING_S)
        for task in self._audits:
            task.cancel()
        await asyncio.gather(*self._audits, return_exceptions=True)
        for batch in self._open.values():
            batch.opened_at = -np.inf
        if self._worker:
            await asyncio.wait([self._worker], timeout=_CLOSING_S)
            self._worker.cancel()

    def _applies(self, decision: Decision) -> bool:
        return self._settings.enabled and decision.teaches and not (decision.known.frozen or decision.known.degraded)

    def _batch(self, decision: Decision, always: bool = False) -> Batch | None:
        if decision.key not in self._open:
            if len(self._open) + len(self._sealed) >= OPEN_BATCHES and not always:
                return None
            identity = decision.subject.identity
            self._open[decision.key] = Batch(identity, decision.question, decision.full_read, time.monotonic())
            if self._worker is None or self._worker.done():
                self._worker = asyncio.create_task(self._work())
        return self._open[decision.key]

    def _sample(self, batch: Batch, decision: Decision, logprobs: Floats) -> None:
        course, profile = self._teacher.course, decision.known.profile
        has_use = decision.question.type == "choice" or course.prior_strength not in ("auto", 0)
        if has_use and course.next_samples(profile) and self._buffered_bytes < _BUFFERED_BYTES:
            packed = pack_sample(logprobs, decision.subject.layout)
            batch.samples.append(Sample(run_of(profile), state_digest(decision.subject.state), packed))
            self._buffered_bytes += _size(batch.samples[-1])

    async def _full_read(self, decision: Decision, served: Merged | None) -> Floats:
        options = len(decision.subject.question.options)
        rows = served.logprobs if served else np.empty((0, options), np.float32)
        if rest := decision.full_read[len(rows) :]:
            rows = np.concatenate([rows, await _read_patiently(decision.subject, Policy.uncorrected(rest, options))])
        return rows

    def _conclude(self, decision: Decision, task: asyncio.Task[Floats]) -> None:
        self._audits.discard(task)
        self._drawn -= 1
        batch = self._batch(decision, always=True)
        assert batch is not None
        result = "failed"  # and counted as a disagreement: leaving it out could hide just the bad cases
        if not task.cancelled() and task.exception() is None:
            scores = decision.policy.scores(task.result())
            stopped = scores[int(decision.policy.stops(scores)) - 1]
            result = "agreed" if stopped.argmax() == scores[-1].argmax() else "disagreed"
            self._sample(batch, decision, task.result())
        if len(batch.audits) < _AUDITS_A_BATCH:
            batch.audits.append(Audit(run_of(decision.known.profile), result != "agreed"))
        self._telemetry.count("audits", model=decision.subject.identity.model, result=result)

    async def _work(self) -> None:
        while self._open or self._sealed:
            await asyncio.sleep(_TICK_S * random.uniform(0.5, 1))  # uneven, so that routers do not keep colliding
            stale = time.monotonic() - _COUNTS_EVERY_S
            for key, batch in list(self._open.items()):
                if key not in self._sealed and (batch.samples or batch.audits or batch.opened_at < stale):
                    self._sealed[key] = self._open.pop(key)
            try:
                await self._hand_over()
            except UnavailableError:
                self._telemetry.count("store_errors", kind="unreachable")
                await asyncio.sleep(1)

    async def _hand_over(self) -> None:
        if not self._sealed:
            return
        await self._sweep()  # first too, since a full store takes no batch until it has room
        for key, batch in list(self._sealed.items()):
            try:
                if not await self._teacher.take(key, batch):
                    continue
            except UnavailableError:
                raise
            except Exception:
                log.exception("a batch for question %s was dropped", key)
            del self._sealed[key]
            self._buffered_bytes -= sum(map(_size, batch.samples))
        await self._sweep()

    async def _sweep(self) -> None:
        await self._store.sweep(time.time(), self._settings.max_questions)


async def _read_patiently(subject: Subject, policy: Policy) -> Floats:
    """A failed audit counts against the certificate, and a short outage should not revoke it."""
    for pause in _AUDIT_PAUSES_S:
        try:
            return (await read(subject, policy, background=True))[0].logprobs
        except (EngineError, UnavailableError):
            await asyncio.sleep(pause)
    return (await read(subject, policy, background=True))[0].logprobs


def _size(sample: Sample) -> int:
    return len(sample.packed) + 200  # with Python's own overhead
