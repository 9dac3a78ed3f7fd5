"""Listing, publishing, freezing and resetting profiles."""

import time

from anyjev_core.canonical import canonical
from anyjev_core.errors import FormatError, InvalidRequestError, NotFoundError
from anyjev_core.messages import Activity, ProfileEntry, ProfileList, PublishRequest, Stage
from anyjev_core.profile import Profile
from anyjev_core.rotations import full_read
from anyjev_deployments.learning.progress import stored_progress
from anyjev_deployments.learning.teacher import course_of
from anyjev_deployments.routing.models import Models
from anyjev_deployments.routing.profiles import ProfileCache, stored_profile
from anyjev_deployments.settings import Settings
from anyjev_deployments.store.base import Entry, Store

_PAGE = 100


class Catalogue:
    def __init__(self, settings: Settings, models: Models, store: Store, profiles: ProfileCache) -> None:
        self._settings = settings
        self._models = models
        self._store = store
        self._profiles = profiles

    async def page(self, after: str) -> ProfileList:
        entries = await self._store.page(after, _PAGE)
        return ProfileList(
            profiles=[await self._describe(entry) for entry in entries],
            next=entries[-1].key if len(entries) == _PAGE else None,
        )

    async def show(self, key: str) -> ProfileEntry:
        entry, _ = await self._profiles.refresh(key)
        if entry == Entry(key):
            raise _not_found(key)
        return await self._describe(entry)

    async def publish(self, key: str, request: PublishRequest) -> ProfileEntry:
        """What comes this way is a person's, even if it was once learned: its samples did not come with it."""
        if request.profile.key != key:
            raise InvalidRequestError.at(["profile", "key"], "differs from the key in the path")
        (entry,) = await self._store.read([key])
        try:
            stored_profile(entry)
        except FormatError as error:
            raise FormatError(f"the stored profile is left as it is until it is reset: {error}") from None
        profile = request.profile
        if profile.learned and profile.threshold is not None:
            profile = profile.model_copy(update={"learned": None})
        elif profile.learned:  # It has no certificate yet, so it goes on to earn one, in a new run.
            learned = profile.learned.model_copy(update={"run": entry.version or 0, "fitted": False, "looks": 0})
            profile = profile.model_copy(update={"learned": learned})
        await self._store.publish(key, profile.to_stored(), request.replaces)
        return await self.show(key)

    async def freeze(self, key: str, frozen: bool) -> ProfileEntry:
        await self.show(key)
        await self._store.freeze(key, frozen, time.time() + self._settings.learning.expire_s)
        return await self.show(key)

    async def reset(self, key: str) -> None:
        if not await self._store.delete(key):
            raise _not_found(key)
        await self._profiles.refresh(key)

    async def _describe(self, entry: Entry) -> ProfileEntry:
        profile = progress = problem = None
        try:
            profile = stored_profile(entry)
            progress = stored_progress(entry)
        except FormatError as error:
            problem = str(error)
        about = profile or progress
        learns = self._settings.learning.enabled and about and about.question.type == "choice" and not entry.frozen
        wanted = course_of(self._settings).next_samples(profile) if learns else None
        return ProfileEntry(
            key=entry.key,
            stage="unreadable" if problem and not profile else _stage(profile),
            model=about.identity.model if about else None,
            question=about.question if about else None,
            frozen=entry.frozen,
            samples=entry.samples,
            samples_needed=wanted.stop if wanted else None,
            activity=Activity.model_validate(progress.following(profile).model_dump()) if progress else None,
            version=entry.version,
            profile=profile,
            error=problem,
            served=await self._is_served(profile) if profile else None,
        )

    async def _is_served(self, profile: Profile) -> bool | None:
        model = self._models.by_name.get(profile.identity.model)
        if (
            model is None
            or full_read(canonical(profile.question), self._settings.full_read_budget) != profile.rotations
        ):
            return False
        if profile.under(self._settings.prior_strength) is not profile:
            return False
        if not model.dispatcher.reader.replicas():
            return None  # Asking would start a GPU.
        return (await model.dispatcher.card()).identity == profile.identity


def _stage(profile: Profile | None) -> Stage:
    if profile is None:
        return "uncalibrated"
    if profile.learned and not profile.learned.fitted:
        return "revoked" if profile.learned.run else "uncalibrated"
    return "certified" if profile.certificate else "fitted"


def _not_found(key: str) -> NotFoundError:
    return NotFoundError(f"nothing is stored under the key {key[:100]!r}; `profiles list` shows the keys")
