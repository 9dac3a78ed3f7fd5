"""Acts on new labels in the background: live figures, a refuted gate, and a refit when one is due."""

import asyncio
import contextvars
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from anyjev_core.calibration import Goals
from anyjev_core.canonical import canonical
from anyjev_core.errors import AnyJevError, FormatError, VersionConflictError
from anyjev_core.head_fitting import HEAD_LABELS
from anyjev_core.heads import option_texts
from anyjev_core.labels import gates_name
from anyjev_core.live import aims_of, live_figures, without_refuted
from anyjev_core.profile import Profile
from anyjev_core.profile_parts import Aims
from anyjev_core.refitting import Lessons, Outcome, refit
from anyjev_core.rotations import full_read
from anyjev_core.trace import Embedded, Trace
from anyjev_deployments.learning.progress import Labelling, Progress, stored_label, stored_note, stored_progress
from anyjev_deployments.routing.heads import Encoder
from anyjev_deployments.routing.profiles import Known, ProfileCache, stored_profile
from anyjev_deployments.routing.telemetry import Telemetry
from anyjev_deployments.settings import Settings
from anyjev_deployments.store.base import Entry, Store, StoredLabel

log = logging.getLogger(__name__)

_TICK_S = 1.0
_PAGE = 500
_REFIT_GROWTH, _GATE_GROWTH = 0.1, 0.5
_CLAIM_S, _CLAIM_S_A_LABEL = 15.0, 0.02  # If the router that is fitting dies, another starts again after this long.


class Refitter:
    def __init__(
        self, settings: Settings, store: Store, profiles: ProfileCache, encoder: Encoder | None, telemetry: Telemetry
    ) -> None:
        self._settings = settings
        self._store = store
        self._profiles = profiles
        self._encoder = encoder if settings.encoder and settings.encoder.store_embeddings else None
        self._telemetry = telemetry
        self._woken: set[str | None] = set()
        self.worker: asyncio.Task[None] | None = None

    def wake(self, key: str | None = None) -> None:
        """Without a key, look for what other routers left unfinished."""
        self._woken.add(key)
        if self.worker is None or self.worker.done():
            self.worker = asyncio.create_task(self._work(), context=contextvars.Context())

    async def _work(self) -> None:
        while self._woken:
            await asyncio.sleep(_TICK_S)
            for key in list(self._woken):
                self._woken.discard(key)
                try:
                    if not await (self._tend(key) if key else self._look_around()):
                        self._woken.add(key)
                except FormatError as error:
                    log.error("question %s does not learn from its labels until it is reset: %s", key, error)
                except AnyJevError:  # The store or the encoder is away, or another router wrote first.
                    self._woken.add(key)
                except Exception:
                    log.exception("the labels of question %s could not be used", key)

    async def _look_around(self) -> bool:
        after = ""
        while entries := await self._store.page(after, 100):
            self._woken.update(entry.key for entry in entries if entry.labels)
            after = entries[-1].key
        return True

    async def _tend(self, key: str) -> bool:
        """False if it must be looked at again."""
        entry, known = await self._profiles.refresh(key)
        if (progress := stored_progress(entry, stored_profile(entry))) is None:
            return True
        state, profile = progress.labelling, known.profile
        if state.seen == entry.last_label and not state.claimed_until:
            return True
        if not (stored := await self._labels(key, features=False)):
            return True
        notes = {label.number: stored_note(label) for label in stored}
        drawn = {label.number: (notes[label.number], label.draws) for label in stored if label.draws}
        live = live_figures(list(drawn.values()))
        state = state.but(seen=stored[-1].number)
        learns = self._settings.learning.enabled and not entry.frozen
        sampled = [number for number in drawn if number > state.refuted]
        if learns and profile and (suspended := without_refuted(profile, [drawn[number] for number in sampled])):
            await self._publish(suspended, profile)
            self._telemetry.count("gates_suspended", model=profile.identity.model)
            log.warning("after version %s of profile %s: %s", profile.version, key, suspended.change)
            await self._update(key, lambda old: {"live": live, "labelling": old.but(refuted=state.seen, tried_on=0)})
            return False
        goals = self._goals(profile)
        news = sum(note.origin == "feedback" for number, note in notes.items() if number > state.fitted)
        gating = sampled[-(len(stored) // 2) :] if self._gate_is_due(goals, state, sampled, len(stored)) else []
        enough = news >= max(HEAD_LABELS, _REFIT_GROWTH * len(stored))
        if enough and not gating and profile and gates_name(profile):
            waiting = "a new head needs a gate of its own, and waits for more sampled labels to certify one"
            enough, progress = False, progress.model_copy(update={"refit": waiting})
        busy = state.claimed_until > time.time()
        if busy or not (learns and (gating or enough)):
            state = state if busy else state.but(claimed_until=0)
            return await self._note(entry, progress, live=live, labelling=state) and not busy
        # The try is counted before it is made, so that no router's death makes one more for nothing.
        until = time.time() + _CLAIM_S + _CLAIM_S_A_LABEL * len(stored)
        state = state.but(claimed_until=until, tries=state.tries + bool(gating))
        if not await self._note(entry, progress, live=live, labelling=state):
            return False
        done: dict[str, object] = {}
        report: dict[str, object] = {}
        try:
            why = await self._refit(key, progress, known, goals, state, gating)
            done = {"fitted": state.seen} | ({"tried": state.seen, "tried_on": len(sampled)} if gating else {})
            report = {"refit": why}
        finally:
            # Unless it is done, the question stays due for whoever comes next.
            until = 0 if done else time.time()
            await self._update(key, lambda old: report | {"labelling": old.but(claimed_until=until, **done)})
        return True

    def _goals(self, profile: Profile | None) -> Goals:
        learning = self._settings.learning
        aims = (profile and aims_of(profile)) or Aims(max_error=learning.max_error, delta=learning.delta)
        return Goals(learning.rule, self._settings.prior_strength, learning.epsilon, **aims.model_dump())

    def _gate_is_due(self, goals: Goals, state: Labelling, sampled: Sequence[int], labels: int) -> bool:
        if not (rate := goals.max_error or goals.max_miss):
            return False
        # Twice the least that could pass, since every try costs the next some of its confidence.
        enough = min(len(sampled), labels // 2) >= 2 * _for_try(goals, state.tries + 1).trials_needed(rate)
        return enough and sum(number > state.tried for number in sampled) >= _GATE_GROWTH * state.tried_on

    async def _refit(
        self, key: str, progress: Progress, known: Known, goals: Goals, state: Labelling, gating: Sequence[int]
    ) -> str:
        form, profile = canonical(progress.question), known.profile
        rotations = profile.rotations if profile else full_read(form, self._settings.full_read_budget)
        like = Trace.empty(progress.identity, progress.question, known.layout, len(rotations))
        if like.key != key:
            return "the cluster's full read is no longer the one that these labels had"
        if self._encoder:
            options = await self._encoder.embed(option_texts(form), "batch")
            like = replace(
                like, embedded=Embedded(options.encoder, options.vectors, options.tokens, options.vectors).blank(0)
            )
        stored = [label for label in await self._labels(key, features=True) if label.number <= state.seen]

        def work() -> Outcome:
            lessons = Lessons.of(list(map(stored_label, stored)), [label.draws for label in stored], like)
            flags = np.isin([label.number for label in stored], gating)
            return refit(profile, lessons, _for_try(goals, max(1, state.tries)), flags)

        if len(stored) < HEAD_LABELS:
            return "the labels were replaced while they were being fitted"
        new, why = await asyncio.to_thread(work)
        if new:
            await self._publish(new.but(aims=profile and aims_of(profile)), profile)
        return why

    async def _publish(self, new: Profile, old: Profile | None) -> None:
        if (await self._profiles.refresh(new.key))[0].frozen:
            raise VersionConflictError("it was frozen meanwhile")
        await self._store.publish(new.key, new.to_stored(), old.version if old else None, keep=False)
        await self._profiles.refresh(new.key)

    async def _labels(self, key: str, features: bool) -> list[StoredLabel]:
        found: list[StoredLabel] = []
        while page := await self._store.labels(key, found[-1].number if found else 0, _PAGE, features):
            found += page
            if len(page) < _PAGE:
                break
        return sorted({label.state: label for label in found}.values())  # One may be replaced between two pages.

    async def _note(self, entry: Entry, progress: Progress, **changes: object) -> bool:
        record = progress.model_copy(update=changes).model_dump_json().encode()
        return await self._store.note(
            entry.key, record, entry.revision, {}, time.time() + self._settings.learning.expire_s
        )

    async def _update(self, key: str, changes: Callable[[Labelling], dict[str, object]]) -> None:
        while True:
            entry, _ = await self._profiles.refresh(key)
            progress = stored_progress(entry, stored_profile(entry))
            if progress is None or await self._note(entry, progress, **changes(progress.labelling)):
                return


def _for_try(goals: Goals, number: int) -> Goals:
    """Try j has δ / (j (j + 1)), so all of a question's tries together stay within δ."""
    return replace(goals, share=1 / (number * (number + 1)))
