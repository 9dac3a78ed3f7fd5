"""Collects what a router's decisions and their audits teach, and hands it on in the background."""

import asyncio
import logging
import random
import time

import numpy as np

from anyjev_core.api.errors import UnavailableError
from anyjev_core.reading.readout import Floats
from anyjev_core.reading.trace import state_digest
from anyjev_deployments.learning.auditor import Audited, Auditor
from anyjev_deployments.learning.progress import Audit, TrafficReport
from anyjev_deployments.learning.samples import pack_sample, required_sources
from anyjev_deployments.learning.traffic_fitter import TrafficFitter
from anyjev_deployments.routing.decision import Decided, Decision
from anyjev_deployments.settings import LearningSettings
from anyjev_deployments.store.base import Sample, Store, UnwritableError
from anyjev_deployments.telemetry import Telemetry

log = logging.getLogger(__name__)

OPEN_REPORTS = 1024
_BUFFERED_BYTES = 32 << 20
_AUDITS_A_REPORT = 10_000
_TICK_S = 0.1
_COUNTS_EVERY_S = 2.0
_CLOSING_S = 5.0


class SampleBuffer:
    def __init__(self, settings: LearningSettings, fitter: TrafficFitter, store: Store, telemetry: Telemetry) -> None:
        self._settings = settings
        self._fitter = fitter
        self._store = store
        self._telemetry = telemetry
        self._auditor = Auditor(settings.audit_rate, telemetry, self._audited)
        self._open: dict[str, TrafficReport] = {}
        self._sealed: dict[str, TrafficReport] = {}  # on their way, and unchanged until the store has them
        self._buffered_bytes = 0
        self._worker: asyncio.Task[None] | None = None
        self.is_refused = False
        """The store would not take the latest reports."""

    def pauses(self, key: str) -> bool:
        return self._auditor.pauses(key)

    def hear(self, decided: Decided, unheard: tuple[int, int] = (0, 0)) -> None:
        decision, answered = decided.decision, decided.as_planned
        cached, shortcut, teaches = decision.cached, decision.shortcut, decision.spec.scheduling.teaches
        claimed = answered[decided.claimed[answered]].tolist()
        if decision.source:
            self._auditor.was_read(decision.key, len(answered) - len(claimed))
        if not (self._settings.enabled and decision.source and len(decided.exits.answered)) or cached.frozen:
            return
        if cached.degraded and shortcut is None:  # A claim is audited even while the store is away.
            return
        if (report := self._report(decision)) is None:
            return
        report.decisions += unheard[0] + len(all_answered := decided.exits.answered)
        report.rotations_read += unheard[1] + int(decided.exits.rotations[all_answered].sum())
        wants_samples = (shortcut is None or bool(decided.deferred)) and self._wants_samples(decision)
        if shortcut is None:
            if wants_samples and len(decision.sampled) > 1:  # The stages before the reference are still to be read.
                self._auditor.complete(decided, answered.tolist())
            elif wants_samples:
                for state in answered.tolist():
                    self._sample(report, decision, decided.states[state], decided.readers.whole_readings(state))
            return
        # Under a shortcut only the hard states are read in full, and they are no fair sample. Audits are one.
        if decision.source != "covered":
            self._auditor.draw(decided, claimed)
        # A later start's certificate is claimed for states that an earlier one defers, so its sample needs them.
        for state in decided.deferred if wants_samples else ():
            readings = decided.readers.whole_readings(state)
            if required_sources(cached) <= readings.keys() and random.random() < self._settings.audit_rate:
                self._sample(report, decision, decided.states[state], readings)
        if teaches and decision.exits_early:
            report.strays[shortcut.since] += len(answered) - 2 * len(claimed)

    async def close(self) -> None:
        await self._auditor.close(6 * _CLOSING_S)
        for report in self._open.values():
            report.opened_at = -np.inf
        if self._worker:
            await asyncio.wait([self._worker], timeout=_CLOSING_S)
            self._worker.cancel()

    def _report(self, decision: Decision, always: bool = False) -> TrafficReport | None:
        if decision.key not in self._open:
            if len(self._open) + len(self._sealed) >= OPEN_REPORTS and not always:
                return None
            identity = decision.spec.identity
            self._open[decision.key] = TrafficReport(identity, decision.question, decision.full_read, time.monotonic())
            if self._worker is None or self._worker.done():
                self._worker = asyncio.create_task(self._work())
        self._open[decision.key].offers.update((offer.name, offer) for offer in decision.offers)
        return self._open[decision.key]

    def _wants_samples(self, decision: Decision) -> bool:
        policy = self._fitter.policy
        has_use = decision.question.type == "choice" or policy.prior_strength not in ("auto", 0)
        return (
            decision.spec.scheduling.teaches and has_use and policy.samples_needed(decision.cached.profile) is not None
        )

    def _sample(self, report: TrafficReport, decision: Decision, state: str, readings: dict[str, Floats]) -> None:
        if held := report.samples.get(digest := state_digest(state)):
            report.samples[digest] = Sample(held.packed, held.rows + 1)
        elif self._buffered_bytes < _BUFFERED_BYTES:
            report.samples[digest] = Sample(pack_sample(decision.cached.layout, readings), 1)
            self._buffered_bytes += _size(report.samples[digest])

    def _audited(self, decision: Decision, audited: Audited) -> None:
        report = self._report(decision, always=True)
        assert report is not None
        if decision.shortcut and len(report.audits) < _AUDITS_A_REPORT:
            report.audits.append(Audit(decision.shortcut.since, audited.disagreed, audited.new))
        if self._wants_samples(decision):
            self._sample(report, decision, audited.state, audited.readings)

    async def _work(self) -> None:
        while self._open or self._sealed:
            await asyncio.sleep(_TICK_S * random.uniform(0.5, 1))  # uneven, so that routers do not keep colliding
            stale = time.monotonic() - _COUNTS_EVERY_S
            for key, report in list(self._open.items()):
                urgent = report.samples or report.audits or report.strays.total() > 0
                if key not in self._sealed and (urgent or report.opened_at < stale):
                    self._sealed[key] = self._open.pop(key)
            try:
                await self._hand_over()
                self.is_refused = False
            except UnavailableError as error:
                self.is_refused = isinstance(error, UnwritableError)
                self._telemetry.count("store_errors", kind="unwritable" if self.is_refused else "unreachable")
                await asyncio.sleep(1)

    async def _hand_over(self) -> None:
        if not self._sealed:
            return
        await self._sweep()  # first too, since a full store takes no report until it has room
        for key, report in list(self._sealed.items()):
            try:
                if not await self._fitter.take(key, report):
                    continue
            except UnavailableError:
                raise
            except Exception:
                log.exception("a report for question %s was dropped", key)
            del self._sealed[key]
            if not (key in self._open and self._open[key].audits):
                self._auditor.was_recorded(key)
            self._buffered_bytes -= sum(map(_size, report.samples.values()))
        await self._sweep()

    async def _sweep(self) -> None:
        await self._store.sweep(time.time(), self._settings.max_questions)


def _size(sample: Sample) -> int:
    return len(sample.packed) + 200  # with Python's own overhead
