"""Refuses what is past a limit, before any of it reaches the model."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager

from pydantic_core import to_json

from anyjev_core.api.errors import AnyJevError, InvalidRequestError, TooLargeError, TooManyTokensError
from anyjev_core.stages.plan import Plan
from anyjev_core.stages.subset import wide_runoff
from anyjev_deployments.dispatch.cost import cost_of, could_exceed, distinct_prefix_tokens
from anyjev_deployments.dispatch.reader import ShardReader
from anyjev_deployments.routing.decision import Decision
from anyjev_deployments.routing.model_reads import ReadSpec
from anyjev_deployments.settings import Limits
from anyjev_deployments.shards import Shard

_STOPPED_SHARE = 0.25  # of its rotations, roughly, that a certified decision reads
_ANSWER_BYTES, _PROBABILITY_BYTES = 400, 24


def check_reply_size(decisions: Mapping[str, Decision], states: int, limits: Limits) -> None:
    """Each state's result repeats the questions' ids, their options' names and their levels."""
    if states < 2:  # Its reply is no larger than a few times its body.
        return
    size = 0
    for name, decision in decisions.items():
        question, options = decision.question, decision.spec.question.options
        repeated = (name, options, question.criteria if question.type == "score" else max(options, key=len))
        times = 3 if question.type == "noul" and "." in name else 1  # A tag is twice more in its set.
        size += states * (times * len(to_json(repeated)) + _ANSWER_BYTES + _PROBABILITY_BYTES * len(options))
    if size > limits.reply_bytes:
        raise TooLargeError(
            f"the reply would have about {size} bytes, and the limit is {limits.reply_bytes}; split the batch, or "
            "shorten the ids, options and levels, which each result repeats"
        )


@asynccontextmanager
async def admitted(
    reads: Sequence[tuple[ReadSpec, Plan]],
    states: Sequence[str],
    limits: Limits,
    parts: int = 1,
    in_outage: bool = False,
) -> AsyncIterator[dict[int, AnyJevError]]:
    """Hold room for reading each state in each of these ways. Gives the states that are refused on their own."""
    dispatcher, scheduling = reads[0][0].dispatcher, reads[0][0].scheduling
    most_tokens = (await dispatcher.card()).max_prompt_tokens
    refused: dict[int, AnyJevError] = {}
    doubtful: dict[int, list[Shard]] = {}
    total, likely = 0, 0.0
    # A subset never shows the whole list, which need not fit.
    specs = [
        spec.subset([0, 1], 1) if plan.stages[-1].own_reads or spec.identity.reads_in_heats else spec
        for spec, plan in reads
    ]
    for place, state in enumerate(states):
        work, likely_work = _work(reads, state)
        if work > limits.work_tokens:
            refused[place] = _too_much(work, limits)
            continue
        total, likely = total + work, likely + likely_work
        for spec in specs:
            # Also where no rotation is planned: the encoder would spend long on it, only to defer it to the model.
            if len(spec.question.options) > 1 and could_exceed(state, spec.question, most_tokens):
                doubtful.setdefault(place, []).extend(spec.shards(state, spec.rotations or [0]))
    if total > limits.work_tokens:
        raise _too_much(total, limits)
    with dispatcher.admitted(likely, limits.queued_steps, scheduling, parts, in_outage):
        yield refused | await _unfit(dispatcher.reader, doubtful) if doubtful else refused


def _work(reads: Sequence[tuple[ReadSpec, Plan]], state: str) -> tuple[int, float]:
    """In tokens: at most, and likely."""
    reads = [(spec, plan) for spec, plan in reads if spec.rotations or plan.own_reads]
    costs = [cost_of(spec.shards(state, [0])[0]) for spec, _ in reads]
    work = distinct_prefix_tokens(costs)
    likely = float(work)
    for cost, (spec, plan) in zip(costs, reads, strict=True):
        each = wide_runoff(len(spec.question.options)).own_reads if spec.identity.reads_in_heats else 1
        work += (full := round(cost.work * (each * len(spec.rotations) + plan.own_reads)))
        likely += full if plan.threshold is None else full * _STOPPED_SHARE
    return work, likely


def _too_much(work: int, limits: Limits) -> TooLargeError:
    return TooLargeError(
        f"the request asks for about {work} tokens of work over all rotations, and the limit is "
        f"{limits.work_tokens}; split it"
    )


async def _unfit(reader: ShardReader, shards: dict[int, list[Shard]]) -> dict[int, AnyJevError]:
    """One call if all fit, as they mostly do. Otherwise halving finds those that do not."""
    try:
        await reader.check_fit([shard for own in shards.values() for shard in own])
    except (TooManyTokensError, InvalidRequestError) as error:
        if len(shards) == 1:
            return dict.fromkeys(shards, error)
        items, half = list(shards.items()), len(shards) // 2
        return await _unfit(reader, dict(items[:half])) | await _unfit(reader, dict(items[half:]))
    return {}
