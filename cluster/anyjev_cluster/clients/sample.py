"""The states of a file or a list that are answered first, at random, so that its order misleads no question."""

import random
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator
from contextlib import aclosing
from typing import Generic, TypeVar

from anyjev_cluster.clients.caller import Overrides
from anyjev_cluster.clients.ordered import in_order
from anyjev_core.messages import DecideResponse, Source

Failure = TypeVar("Failure")

MOST_STATES = 2000
_IN_FLIGHT = 64  # Those sent before a certificate is published are read in full.
_CONVINCING = 128  # More than the cluster's guard needs to notice another mix of choices.


class Sample(Generic[Failure]):
    """It goes on until its latest answers all claim their bounds, and then it covers the other states in any order."""

    def __init__(self, total: int, overrides: Overrides) -> None:
        usual = all(overrides.get(name, "auto") == "auto" for name in ("rotations", "prior_strength"))
        self._given = overrides.get("source")
        count = min(total, MOST_STATES) if usual and not self._given else 0  # Others neither teach nor claim a bound.
        self.positions = random.Random(0).sample(range(total), count)
        """The same each time, so that a run can resume."""
        self.outcomes: dict[int, DecideResponse | Failure] = {}
        self._bounded: set[str] = set()
        self._run = 0

    @property
    def covers(self) -> bool:
        return self._run >= _CONVINCING

    @property
    def source_of_rest(self) -> Source:
        return self._given or ("covered" if self.covers else "stream")

    def add(self, position: int, outcome: DecideResponse | Failure) -> None:
        self.outcomes[position] = outcome
        if not isinstance(outcome, DecideResponse):
            return
        for name, answer in outcome.answers.items():
            # Traffic certifies only choices, and `calibrate` may have certified another kind.
            if answer.x_anyjev.disagreement_bound or (answer.type == "choice" and answer.x_anyjev.rotations_total > 1):
                self._bounded.add(name)
        claimed = all(outcome.answers[name].x_anyjev.disagreement_bound for name in self._bounded)
        self._run = self._run + 1 if claimed else 0

    def kept(self, position: int) -> DecideResponse | Failure | None:
        """None if the state is still to be answered.

        So is one that came before its question had a prior, which now costs little and makes it like the others.
        """
        outcome = self.outcomes.get(position)
        if not (self.covers and isinstance(outcome, DecideResponse)):
            return outcome
        return None if any(outcome.answers[name].x_anyjev.profile is None for name in self._bounded) else outcome

    async def answers(
        self, decide: Callable[[int], Awaitable[DecideResponse | Failure]], most_ahead: int = _IN_FLIGHT
    ) -> AsyncGenerator[tuple[int, DecideResponse | Failure], None]:
        """Each position with its outcome, as it is added. `decide` must send the state there as traffic."""

        async def answer(position: int) -> tuple[int, DecideResponse | Failure]:
            return position, await decide(position)

        # The answers that were on their way when it first covered may say otherwise.
        while next(self._wanted(), None) is not None:
            async with aclosing(in_order(answer, self._wanted(), min(most_ahead, _IN_FLIGHT))) as answered:
                async for position, outcome in answered:
                    self.add(position, outcome)
                    yield position, outcome

    def _wanted(self) -> Iterator[int]:
        for position in self.positions:
            if self.covers:
                return
            if position not in self.outcomes:
                yield position
