"""Settles how each question of a request is to be read, from its profile and what the caller asked for."""

from dataclasses import replace

from cachetools import LRUCache

from anyjev_core.api.admin import TraceRequest
from anyjev_core.api.errors import InvalidRequestError
from anyjev_core.api.requests import Asking, Overrides
from anyjev_core.api.sets import expanded
from anyjev_core.fit.head import heads_of
from anyjev_core.fit.shortcut import takes_offers
from anyjev_core.profile.no_model import plans_without_model
from anyjev_core.profile.profile import Profile
from anyjev_core.reading.canonical import CanonicalQuestion, canonical
from anyjev_core.reading.identity import DEFAULT_LAYOUT
from anyjev_core.stages.base import Stage
from anyjev_core.stages.plan import Plan
from anyjev_core.stages.registry import KINDS
from anyjev_core.stages.rotations import plain_read
from anyjev_core.stages.subset import FINAL_ROTATIONS, SubsetStage, runoff, shortlist
from anyjev_deployments.routing.decision import Decision, Listener
from anyjev_deployments.routing.model_reads import ReadSpec
from anyjev_deployments.routing.models import Models, ServedModel
from anyjev_deployments.routing.profiles import CachedProfile, ProfileCache
from anyjev_deployments.routing.prompt_versions import identities_of, worded
from anyjev_deployments.routing.stages import reader_of
from anyjev_deployments.settings import Settings
from anyjev_deployments.shards import Scheduling

REMEMBERED_QUESTIONS = 16_384
NO_OVERRIDES = Overrides()


class Planner:
    def __init__(self, settings: Settings, models: Models, profiles: ProfileCache, listener: Listener) -> None:
        self._settings = settings
        self._models = models
        self._profiles = profiles
        self._listener = listener
        self._seen: LRUCache[str, None] = LRUCache(REMEMBERED_QUESTIONS)

    async def plan(self, request: Asking, model: ServedModel, scheduling: Scheduling, many: bool) -> list[Decision]:
        identities, asked = identities_of(await model.dispatcher.card()), request.x_anyjev or NO_OVERRIDES
        questions = expanded(request.whole)
        forms = list(map(canonical, questions.values()))
        found = await worded(identities, forms, self._settings.full_read_budget, self._profiles)
        keys = [one.key for one in found]
        recurring = {key: many or key in self._seen for key in keys}
        self._seen.update(dict.fromkeys(keys))
        usual = asked.rotations == asked.prior_strength == "auto"
        decisions = []
        for (name, question), form, (identity, read, key, cached) in zip(questions.items(), forms, found, strict=True):
            if identity.is_none and read:
                cached = cached if heads_of(cached.profile) else replace(cached, profile=None)
                spec = ReadSpec(model.dispatcher, identity, form, DEFAULT_LAYOUT, (), scheduling)
                plans = plans_without_model(question, cached.profile, "questions", name)
                decisions.append(Decision(question, key, spec, read, cached, plans))
                continue
            if plans := self._subset_plans(form, asked, cached.profile):
                by_head = any(isinstance(stage, SubsetStage) and stage.head for stage in plans[0].stages)
                spec = ReadSpec(model.dispatcher, identity, form, DEFAULT_LAYOUT, read[:1], scheduling)
                applied = cached if by_head else replace(cached, profile=None)
                decisions.append(Decision(question, key, spec, read, applied, plans))
                continue
            recurs = recurring[key] or cached.stored
            count = asked.rotations if isinstance(asked.rotations, int) else None
            if asked.rotations == "auto" and not recurs and form.kind == "choice":
                count = self._settings.unseen_rotations
            source = asked.source if recurs and usual and read else None
            own = replace(scheduling, teaches=True) if source == "traffic" else scheduling
            spec = ReadSpec(model.dispatcher, identity, form, cached.layout, read[:count], own)
            plan = _fixed_plan(cached.profile, asked, count) or plain_read(len(spec.rotations), len(form.options))
            decision = Decision(question, key, spec, read, cached, (plan,), source)
            decisions.append(await self._as_usual(decision, model) if source else decision)
        return decisions

    def _subset_plans(self, form: CanonicalQuestion, asked: Overrides, profile: Profile | None) -> tuple[Plan, ...]:
        """For a choice with more options than the caller wants kept. A run-off takes what a shortlist defers."""
        keep, options = asked.runoff or asked.shortlist, len(form.options)
        if not keep or keep >= options or form.kind != "choice":
            return ()
        rotations = {"auto": FINAL_ROTATIONS, "all": options}.get(str(asked.rotations)) or int(asked.rotations)
        by_model = Plan((runoff(options, max(2, keep), rotations),))
        if asked.runoff:
            return (by_model,)
        if not self._settings.encoder:
            problem = "needs a cluster with an encoder; ask for a runoff, or start it with `serve --encoder ID`"
            raise InvalidRequestError.at(["x_anyjev", "shortlist"], problem)
        head = next((head for head in heads_of(profile) if not head.rotations), None)
        return Plan((shortlist(options, keep, rotations, head),)), by_model

    async def plan_trace(self, request: TraceRequest, model: ServedModel, scheduling: Scheduling) -> Decision:
        """Its `sampled` stages are the served ones that a trace has to record."""
        form = canonical(request.question, sort=request.sort)
        if len(form.options) < 2:
            raise InvalidRequestError.at(["question", "criteria"], "a trace needs at least two options")
        served = identities_of(await model.dispatcher.card())
        if not (allowed := [one for one in served if request.prompt_version in (None, one.prompt_version)]):
            raise InvalidRequestError.at(["prompt_version"], "is not served; see the model's setting prompt_version")
        budget = self._settings.full_read_budget
        ((identity, rotations, key, cached),) = await worded(
            allowed, [canonical(request.question)], budget, self._profiles
        )
        layout, wanted = request.layout or cached.layout, rotations[: request.rotations]
        spec = ReadSpec(model.dispatcher, identity, form, layout, wanted, scheduling)
        plain = Decision(
            request.question, key, spec, wanted, CachedProfile(), (plain_read(len(wanted), len(form.options)),)
        )
        plain = replace(plain, embedding=cached.embedding)
        if not (request.stages and request.sort and wanted == rotations and layout == cached.layout):
            return plain
        usual = await self._as_usual(replace(plain, cached=cached), model)
        return replace(plain, sampled=tuple(stage for stage in usual.plans[0].stages if not stage.is_derived))

    async def _as_usual(self, decision: Decision, model: ServedModel) -> Decision:
        """With the profile's own plans, and with what its samples are to hold."""
        profile, offers = decision.cached.profile, dict[str, Stage]()
        may_stop = decision.question.type == "choice" and len(decision.full_read) > 1
        for kind in KINDS if may_stop and takes_offers(profile) else ():
            if offer := await reader_of(kind).offer(self._models, model, len(decision.spec.question.options)):
                offers[offer.name] = offer

        def at_hand(stage: Stage) -> bool:
            return reader_of(stage.kind).is_at_hand(stage, offers.get(stage.name))

        plans, own = decision.plans, decision.plans[0].stages
        if profile:
            plans = profile.whole_plans if self._listener.pauses(decision.key) else profile.plans(at_hand)
            own = tuple(filter(at_hand, profile.up_to_reference))
        sampled = offers | {stage.name: stage for stage in own}
        return replace(decision, plans=plans, sampled=tuple(sampled.values()), offers=tuple(offers.values()))


def _fixed_plan(profile: Profile | None, asked: Overrides, count: int | None) -> Plan | None:
    """For a caller's own `rotations` or `prior_strength`. A label fit holds only for the read that it was made for."""
    if profile is None or asked.rotations == asked.prior_strength == "auto":
        return None
    if asked.prior_strength != "auto":
        return profile.full_read.fixed_plan(count, asked.prior_strength)
    return profile.full_read.fixed_plan(count) if count else Plan((profile.full_read,), profile.full_read.label_fit)
