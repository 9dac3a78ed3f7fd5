"""Answers a validated request."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from anyjev_core.answers import Answer
from anyjev_core.canonical import canonical, state_text
from anyjev_core.errors import InvalidRequestError, TooLargeError
from anyjev_core.identity import profile_key
from anyjev_core.messages import Cost, DecideRequest, DecideResponse, Overrides, TraceRequest, TraceResponse, Usage
from anyjev_core.rotations import full_read
from anyjev_core.stopping import Policy
from anyjev_deployments.learning.learner import Learner
from anyjev_deployments.routing.cost import cost_of, could_exceed, distinct_prefix_tokens
from anyjev_deployments.routing.decision import Decision
from anyjev_deployments.routing.dispatcher import Dispatcher
from anyjev_deployments.routing.models import Models
from anyjev_deployments.routing.profiles import Known, ProfileCache
from anyjev_deployments.routing.telemetry import Telemetry
from anyjev_deployments.routing.waves import Subject, all_or_none, read
from anyjev_deployments.settings import Settings
from anyjev_deployments.shards import Reading

_NO_OVERRIDES = Overrides()
_STOPPED_SHARE = 0.25  # of its rotations, roughly, that a certified decision reads


class Decider:
    def __init__(
        self, settings: Settings, models: Models, profiles: ProfileCache, learner: Learner, telemetry: Telemetry
    ) -> None:
        self._settings = settings
        self._models = models
        self._profiles = profiles
        self._learner = learner
        self._telemetry = telemetry

    async def decide(self, request: DecideRequest) -> DecideResponse:
        dispatcher = self._models.find(request.model).dispatcher
        decisions = await self._plan(request, dispatcher)
        async with self._admitted(dispatcher, [(decision.subject, decision.policy) for decision in decisions]):
            results = await all_or_none([self._answer(decision) for decision in decisions])
        firsts = [readings[0] for _, readings in results if readings]
        state_tokens = max((first.state_tokens for first in firsts), default=0)
        return DecideResponse(
            model=decisions[0].subject.identity.model,
            answers={name: result for name, (result, _) in zip(request.questions, results, strict=True)},
            usage=Usage(input_tokens=state_tokens + sum(r.prompt_tokens - r.state_tokens for r in firsts)),
            x_anyjev=Cost(computed_tokens=sum(r.computed_tokens for _, readings in results for r in readings)),
        )

    async def trace(self, request: TraceRequest) -> TraceResponse:
        dispatcher = self._models.find(request.model).dispatcher
        form = canonical(request.question, sort=request.sort)
        if not (plan := full_read(form, self._settings.full_read_budget)):
            raise InvalidRequestError.at(["question", "criteria"], "a trace needs at least two options")
        identity = (await dispatcher.card()).identity
        key = profile_key(identity, canonical(request.question), plan)
        layout = request.layout or (await self._profiles.lookup([key]))[0].layout
        policy = Policy.uncorrected(plan, len(form.options))
        subjects = [Subject(dispatcher, identity, state_text(state), form, layout) for state in request.states]
        async with self._admitted(dispatcher, [(subject, policy) for subject in subjects], background=True):
            reads = await all_or_none([read(subject, policy, background=True) for subject in subjects])
        return TraceResponse(
            profile_key=key,
            identity=identity,
            layout=layout,
            prior_strength=self._settings.prior_strength,
            options=list(form.options),
            rotations=list(plan),
            logprobs=[merged.logprobs.tolist() for merged, _ in reads],
            computed_tokens=[[reading.computed_tokens for reading in readings] for _, readings in reads],
        )

    async def _plan(self, request: DecideRequest, dispatcher: Dispatcher) -> list[Decision]:
        identity = (await dispatcher.card()).identity
        state, asked = state_text(request.state), request.x_anyjev or _NO_OVERRIDES
        forms = list(map(canonical, request.questions.values()))
        plans = [full_read(form, self._settings.full_read_budget) for form in forms]
        keys = [profile_key(identity, form, plan) for form, plan in zip(forms, plans, strict=True)]
        recurring = {key: self._learner.recurs(key) for key in dict.fromkeys(keys)}
        found = await self._profiles.lookup(keys)
        decisions = []
        for question, form, plan, key, known in zip(request.questions.values(), forms, plans, keys, found, strict=True):
            recurs = recurring[key] or known.stored
            count = asked.rotations if isinstance(asked.rotations, int) else None
            if asked.rotations == "auto" and not recurs and form.kind == "choice":
                count = self._settings.unseen_rotations
            policy = _profile_policy(known, asked, count) or Policy.uncorrected(plan[:count], len(form.options))
            subject = Subject(dispatcher, identity, state, form, known.layout)
            decisions.append(Decision(question, key, subject, plan, known, policy, recurs and asked == _NO_OVERRIDES))
        return decisions

    @asynccontextmanager
    async def _admitted(
        self, dispatcher: Dispatcher, reads: Sequence[tuple[Subject, Policy]], background: bool = False
    ) -> AsyncIterator[None]:
        """Refuse a request that is past a limit, before any of it reaches the model."""
        costs = [(cost_of(subject.shards([0])[0]), policy) for subject, policy in reads]
        work = distinct_prefix_tokens(cost for cost, _ in costs)
        likely = float(work)
        for cost, policy in costs:
            work += (full := cost.work * len(policy.rotations))
            likely += full if policy.threshold is None else full * _STOPPED_SHARE
        if work > (limit := self._settings.limits.work_tokens):
            raise TooLargeError(
                f"the request asks for about {work} tokens of work over all rotations, and the limit is "
                f"{limit}; split it"
            )
        most_tokens = (await dispatcher.card()).max_prompt_tokens
        doubtful = [
            shard
            for subject, policy in reads
            if could_exceed(subject.state, subject.question, most_tokens)
            for shard in subject.shards(policy.rotations)
        ]
        with dispatcher.admitted(likely, self._settings.limits.queued_steps, background):
            if doubtful:
                await dispatcher.reader.check_fit(doubtful)
            yield

    async def _answer(self, decision: Decision) -> tuple[Answer, list[Reading]]:
        if not decision.policy.rotations:
            return decision.answer(None), []
        merged, audited = None, self._learner.draws_audit(decision)
        try:
            merged, readings = await read(decision.subject, decision.policy)
        finally:
            if audited:
                self._learner.audit(decision, merged)
        self._learner.observe(decision, merged)
        result = decision.answer(merged)
        how, model = result.x_anyjev, decision.subject.identity.model
        mode = "degraded" if how.degraded else "certified" if how.disagreement_bound else "uncertified"
        self._telemetry.count("decisions", model=model, type=result.type, mode=mode)
        self._telemetry.count("rotations_read", how.rotations_read, model=model)
        self._telemetry.observe("answer_mass", how.answer_mass, model=model)
        return result, readings


def _profile_policy(known: Known, asked: Overrides, count: int | None) -> Policy | None:
    if (profile := known.profile) is None:
        return None
    if asked.prior_strength != "auto":
        return profile.fixed_policy(count, asked.prior_strength)
    same_reading = asked.rotations == "auto" or (asked.rotations == "all" and profile.threshold is None)
    return known.policy if same_reading else profile.fixed_policy(count)
