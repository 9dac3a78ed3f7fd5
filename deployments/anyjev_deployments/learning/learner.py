"""Collects what a router's decisions teach, audits some of them, and hands it all on in the background."""

import asyncio
import logging
import random
import time

import numpy as np

from anyjev_core.errors import UnavailableError
from anyjev_core.learning import run_of
from anyjev_core.readout import Floats
from anyjev_core.stopping import ROTATIONS
from anyjev_core.trace import state_digest
from anyjev_deployments.learning.progress import Audit, Batch, Sample, pack_sample
from anyjev_deployments.learning.teacher import Teacher
from anyjev_deployments.routing.decision import Decided, Decision
from anyjev_deployments.routing.loop import Exits, run
from anyjev_deployments.routing.telemetry import Telemetry
from anyjev_deployments.settings import LearningSettings
from anyjev_deployments.shards import Terms
from anyjev_deployments.store.base import Store

log = logging.getLogger(__name__)

OPEN_BATCHES = 1024
_BUFFERED_BYTES = 32 << 20
_AUDITS_AT_ONCE = 64
_AUDITS_A_BATCH = 10_000
_TICK_S = 0.1
_COUNTS_EVERY_S = 2.0
_CLOSING_S = 5.0


class Learner:
    def __init__(self, settings: LearningSettings, teacher: Teacher, store: Store, telemetry: Telemetry) -> None:
        self._settings = settings
        self._teacher = teacher
        self._store = store
        self._telemetry = telemetry
        self._open: dict[str, Batch] = {}
        self._sealed: dict[str, Batch] = {}  # on their way, and unchanged until the store has them
        self._buffered_bytes = 0
        self._audits: set[asyncio.Task[None]] = set()
        self._worker: asyncio.Task[None] | None = None

    def hear(self, decided: Decided) -> None:
        decision, answered = decided.decision, decided.exits.answered.tolist()
        if not (answered and self._applies(decision)) or (batch := self._batch(decision)) is None:
            return
        batch.decisions += len(answered)
        batch.rotations_read += int(decided.exits.steps[ROTATIONS][answered].sum())
        for state in answered:
            # Under a certificate only the hard states are read in full, and they are no fair sample.
            if decision.plan.threshold is None:
                self._sample(batch, decision, decided.states[state], decided.rotations.values[state])
            elif random.random() >= self._settings.audit_rate:
                pass
            elif len(self._audits) >= _AUDITS_AT_ONCE:
                self._telemetry.count("audits", model=decision.subject.identity.model, result="shed")
            else:
                self._audits.add(task := asyncio.create_task(self._audit(decided, state)))
                task.add_done_callback(self._audits.discard)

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
        known, teaches = decision.known, decision.subject.terms.teaches and bool(decision.full_read)
        return self._settings.enabled and teaches and not (known.frozen or known.degraded)

    def _batch(self, decision: Decision, always: bool = False) -> Batch | None:
        if decision.key not in self._open:
            if len(self._open) + len(self._sealed) >= OPEN_BATCHES and not always:
                return None
            identity = decision.subject.identity
            self._open[decision.key] = Batch(identity, decision.question, decision.full_read, time.monotonic())
            if self._worker is None or self._worker.done():
                self._worker = asyncio.create_task(self._work())
        return self._open[decision.key]

    def _sample(self, batch: Batch, decision: Decision, state: str, logprobs: Floats) -> None:
        course, profile = self._teacher.course, decision.known.profile
        has_use = decision.question.type == "choice" or course.prior_strength not in ("auto", 0)
        if has_use and course.next_samples(profile) and self._buffered_bytes < _BUFFERED_BYTES:
            packed = pack_sample(logprobs, decision.subject.layout)
            batch.samples.append(Sample(run_of(profile), state_digest(state), packed))
            self._buffered_bytes += _size(batch.samples[-1])

    async def _audit(self, decided: Decided, state: int) -> None:
        decision, reader = decided.decision, decided.rotations.part([state], Terms("batch"))
        exits = Exits.pending(decision.plan, 1, len(decision.subject.question.options))
        await run(decision.plan.reference, {ROTATIONS: reader}, exits.answered, exits)
        if exits.errors:
            self._telemetry.count("audits", model=decision.subject.identity.model, result="failed")
            return
        batch = self._batch(decision, always=True)
        assert batch is not None
        result = "agreed" if exits.scores[0].argmax() == decided.exits.scores[state].argmax() else "disagreed"
        self._sample(batch, decision, decided.states[state], reader.values[0])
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


def _size(sample: Sample) -> int:
    return len(sample.packed) + 200  # with Python's own overhead
