"""Takes a router's batch to the store, and then whatever step has become due: a fit, a look or a revocation."""

import asyncio
import hashlib
import logging
import time

import numpy as np

from anyjev_core.canonical import canonical
from anyjev_core.drift import ALARM
from anyjev_core.errors import EngineError, FormatError, VersionConflictError
from anyjev_core.identity import DEFAULT_LAYOUT
from anyjev_core.learning import Course, revoked
from anyjev_core.profile import Profile
from anyjev_core.readout import usable
from anyjev_core.trace import UNLABELLED, Trace
from anyjev_deployments.learning.progress import Batch, Progress, stored_progress, unpack_samples
from anyjev_deployments.routing.profiles import ProfileCache
from anyjev_deployments.routing.telemetry import Telemetry
from anyjev_deployments.settings import Settings
from anyjev_deployments.store.base import Sample, Store

log = logging.getLogger(__name__)

_LEASE_S = 5.0  # If the router that is fitting dies, another takes over after this long.
# A full store evicts what expires next. A question without a profile gets a little less time, so that a flood
# of new ones pushes out only the profiles that have been idle for longer than the difference.
_YOUNG_SHARE = 29 / 30


def course_of(settings: Settings) -> Course:
    learning = settings.learning
    return Course(learning.rule, settings.prior_strength, learning.epsilon, learning.delta, learning.looks)


class Teacher:
    def __init__(self, settings: Settings, store: Store, profiles: ProfileCache, telemetry: Telemetry) -> None:
        self.course = course_of(settings)
        self._settings = settings.learning
        self._store = store
        self._profiles = profiles
        self._telemetry = telemetry
        self._secret: bytes | None = None

    async def take(self, key: str, batch: Batch) -> bool:
        """False if another router wrote first. It is safe to bring the same batch again."""
        entry, known = await self._profiles.refresh(key)
        if known.frozen or known.degraded:
            return True
        profile, samples = known.profile, entry.samples
        try:
            progress = stored_progress(entry) or Progress(identity=batch.identity, question=batch.question)
            progress = progress.following(profile)
            if batch.id not in progress.batches:
                progress = progress.adding(batch, profile)
                new = await self._keyed(batch, progress.run) if self.course.next_samples(profile) else {}
                lifetime = self._settings.expire_s * (1 if profile else _YOUNG_SHARE)
                record = progress.model_dump_json().encode()
                if not await self._store.note(key, record, entry.revision, new, time.time() + lifetime):
                    return False
                samples += len(new)  # at most: some may be repeats
            if profile and (progress.evidence >= ALARM or self.course.outdates(profile)):
                await self._revoke(profile, drifted=progress.evidence >= ALARM)
            elif (wanted := self.course.next_samples(profile)) and samples >= wanted.stop:
                await self._advance(key, profile, batch, wanted)
        except VersionConflictError:
            pass  # Another router took the same step.
        except (FormatError, EngineError) as error:
            self._telemetry.count("store_errors", kind="unreadable")
            log.error("question %s does not learn until it is reset: %s", key, error)
        return True

    async def _keyed(self, batch: Batch, run: int) -> dict[bytes, Sample]:
        """The samples by a hash that nobody without the store's secret can test a guessed state against."""
        self._secret = secret = self._secret or await self._store.secret()
        keyed: dict[bytes, Sample] = {}
        for sample in batch.samples:
            if sample.run == run:
                state = hashlib.blake2b(sample.state_digest.encode(), key=secret, digest_size=16).digest()
                packed, rows = keyed.get(state, (sample.packed, 0))
                keyed[state] = Sample(packed, rows + 1)
        return keyed

    async def _revoke(self, profile: Profile, drifted: bool) -> None:
        await self._publish(revoked(profile), profile.version, drop_samples=True)
        if drifted:
            self._telemetry.count("revocations", model=profile.identity.model)
            log.warning("audits revoked version %s of profile %s", profile.version, profile.key)

    async def _advance(self, key: str, profile: Profile | None, batch: Batch, wanted: range) -> None:
        (entry,) = await self._store.read([key])
        if entry.samples < wanted.stop or entry.version != (profile.version if profile else None):
            return
        if not await self._store.lease(key, entry.version, _LEASE_S):
            return
        packed = [sample.packed for sample in (await self._store.samples(key))[wanted.start : wanted.stop]]
        if len(packed) < len(wanted):
            return  # It was reset meanwhile.
        values = unpack_samples(packed, DEFAULT_LAYOUT, len(batch.rotations), len(canonical(batch.question).options))
        trace = Trace(
            identity=batch.identity,
            question=batch.question,
            layout=DEFAULT_LAYOUT,
            logprobs=usable(values, values.shape),
            labels=np.full(len(values), UNLABELLED),
            state_digests=np.array(wanted).astype(str),  # The store has kept each state once.
        )
        learned = await asyncio.to_thread(self.course.advance, profile, trace)
        await self._publish(learned, entry.version, drop_samples=self.course.next_samples(learned) is None)

    async def _publish(self, profile: Profile, replaces: int | None, drop_samples: bool) -> None:
        await self._store.publish(profile.key, profile.to_stored(), replaces, keep=False, drop_samples=drop_samples)
        await self._profiles.refresh(profile.key)
