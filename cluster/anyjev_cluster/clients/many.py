"""One `decide_many`, apart from how its caller waits."""

import asyncio
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import Future
from contextlib import aclosing

from anyjev_cluster.clients.batcher import Batcher
from anyjev_cluster.clients.caller import Caller, Overrides, Questions
from anyjev_cluster.clients.ordered import check_many
from anyjev_cluster.clients.pace import MOST_STATES_A_CALL
from anyjev_cluster.clients.sample import Sample
from anyjev_core.errors import AnyJevError
from anyjev_core.messages import DecideResponse
from anyjev_core.questions import Content


class Many:
    """Await `take_sample`, and then `decide` each of `enumerate(states)`, at most `ahead` at once."""

    def __init__(
        self, caller: Caller, states: Iterable[Content], questions: Questions, overrides: Overrides, concurrency: int
    ) -> None:
        check_many(states, concurrency)
        if isinstance(states, Collection) and not isinstance(states, Sequence):
            states = list(states)  # such as an array, or a column of a data frame
        held = states if isinstance(states, Sequence) else ()
        self.states = states
        self.stride = MOST_STATES_A_CALL if held else 1
        """How many states can be taken at once without waiting for one."""
        self.ahead = concurrency * self.stride
        self._batcher = Batcher(caller, questions, overrides, concurrency)
        self._sample: Sample[AnyJevError] = Sample(len(held), overrides)
        self._drawn = {position: held[position] for position in self._sample.positions}

    async def take_sample(self) -> None:
        async with aclosing(self._sample.answers(self._try, self._drawn.values())) as answers:
            async for _, outcome in answers:
                if isinstance(outcome, AnyJevError):
                    return  # The run will end at that state.

    async def decide(self, numbered: tuple[int, Content]) -> DecideResponse:
        position, state = numbered
        outcome = self._sample.kept(position)
        if isinstance(outcome, AnyJevError):
            raise outcome
        return outcome or await self._batcher.decide(state, self._sample.source_of_rest)

    async def start(self, numbered: list[tuple[int, Content]]) -> list[Future[DecideResponse]]:
        """For another thread to wait on. Handing each state over by itself would break up the batches."""
        return [asyncio.run_coroutine_threadsafe(self.decide(one), asyncio.get_running_loop()) for one in numbered]

    async def _try(self, position: int) -> DecideResponse | AnyJevError:
        try:
            return await self._batcher.decide(self._drawn[position], "traffic")
        except AnyJevError as error:
            return error
