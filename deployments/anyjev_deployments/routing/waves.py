"""Reads one question about one state, a wave of shards at a time, until its policy is satisfied."""

import asyncio
from collections.abc import Coroutine, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from anyjev_core.canonical import CanonicalQuestion
from anyjev_core.identity import Layout, ModelIdentity
from anyjev_core.merge import Merge, Merged
from anyjev_core.stopping import Policy
from anyjev_deployments.routing.dispatcher import Dispatcher
from anyjev_deployments.shards import Reading, Shard

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Subject:
    """What is read, and by which model."""

    dispatcher: Dispatcher
    identity: ModelIdentity
    state: str
    question: CanonicalQuestion
    layout: Layout

    def shards(self, rotations: Iterable[int]) -> list[Shard]:
        return [Shard(self.state, self.question, rotation, self.layout) for rotation in rotations]


async def read(subject: Subject, policy: Policy, background: bool = False) -> tuple[Merged, list[Reading]]:
    """The result, and the readings that it used."""
    dispatcher, merge = subject.dispatcher, Merge(policy)
    readings: list[Reading] = []
    while True:
        done = len(readings)
        wave = policy.rotations[done : done + wave_size(policy, done, dispatcher)]
        tickets = dispatcher.submit(subject.shards(wave), subject.identity, background)
        try:
            for ticket in tickets:
                outcome = await ticket.outcome
                if not isinstance(outcome, Reading):
                    raise outcome
                readings.append(outcome)
                merge.add(ticket.shard.rotation, outcome.logprobs)
                if merge.result:
                    return merge.result, readings
        finally:
            dispatcher.withdraw(tickets[len(readings) - done :])


def wave_size(policy: Policy, done: int, dispatcher: Dispatcher) -> int:
    """Wide when replicas are idle, since the extra shards are free, and otherwise the least that may do.

    An item that is still undecided after many rotations seldom stops at the very next, so waves grow.
    """
    if policy.threshold is None:
        return len(policy.rotations)
    least = 2 if policy.rule == "paper" and not done else 1
    return max(least + done // 6, dispatcher.spare_shards())


async def all_or_none(coroutines: Sequence[Coroutine[Any, Any, T]]) -> list[T]:
    """Like `gather`, but the first failure cancels the rest."""
    if len(coroutines) == 1:
        return [await coroutines[0]]
    tasks = list(map(asyncio.create_task, coroutines))
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
