"""Reads every rotation of many states through a cluster."""

import time
from collections.abc import Iterator, Sequence
from contextlib import aclosing

import numpy as np

from anyjev_cluster.clients.admin import Admin
from anyjev_cluster.clients.batcher import FAULTS, PLAIN_STATE, REFUSALS
from anyjev_cluster.clients.ordered import in_order
from anyjev_cluster.jobs.examples import Example
from anyjev_cluster.jobs.journal import FullRead, Journal
from anyjev_cluster.terminal import progress, say
from anyjev_core.errors import FormatError
from anyjev_core.identity import Layout
from anyjev_core.messages import TraceRequest, TraceResponse
from anyjev_core.questions import Choice, Question
from anyjev_core.trace import Trace

_REQUESTS_AT_ONCE = 4
_MOST_STATES_A_REQUEST = 32
_QUICK_S = 2.0


class UnreadableStateError(FormatError):
    """The cluster fails on this state, and reads others."""

    def __init__(self, example: Example, cause: Exception) -> None:
        super().__init__(f"the state on line {example.line} cannot be read: {cause}")
        self.digest = example.digest


class Recorder:
    def __init__(self, admin: Admin, model: str, question: Question, journal: Journal | None = None) -> None:
        self._admin = admin
        self._request = TraceRequest(model=model, states=[], question=question)
        self._journal = journal or Journal()

    async def describe(self, layout: Layout | None = None) -> TraceResponse:
        return await self._admin.trace(self._request.model_copy(update={"layout": layout}))

    async def record(self, examples: Sequence[Example], layout: Layout | None, flips: bool = False) -> Trace:
        served, question = await self.describe(layout), self._request.question
        request = self._request.model_copy(update={"layout": served.layout})
        if flips and not isinstance(question, Choice):
            raise FormatError("--flips is for a choice: a noul is read both ways, and a score has one order")
        reads = await self._read(examples, request, served.profile_key)
        flipped = None
        if flips and isinstance(question, Choice):
            criteria = {name: question.criteria[name] for name in reversed(served.options)}
            update = {"question": question.model_copy(update={"criteria": criteria}), "sort": False}
            backwards = await self._read(examples, request.model_copy(update=update), served.profile_key)
            flipped = np.array([read.logprobs for read in backwards], np.float32)[..., ::-1]
        return Trace(
            identity=served.identity,
            question=question,
            layout=served.layout,
            logprobs=np.array([read.logprobs for read in reads], np.float32),
            labels=np.array([example.label for example in examples]),
            state_digests=np.array([example.digest for example in examples]),
            computed_tokens=np.array([read.computed_tokens for read in reads]),
            reversed_logprobs=flipped,
            prior_strength=served.prior_strength,
        )

    async def _read(self, examples: Sequence[Example], request: TraceRequest, key: str) -> list[FullRead]:
        prefix = f"{key}:{request.layout}:{'sorted' if request.sort else 'reversed'}:"
        distinct = {prefix + example.digest: example for example in examples}
        missing = [example for name, example in distinct.items() if name not in self._journal.reads]
        if 0 < len(missing) < len(distinct):
            say(f"{len(distinct) - len(missing)} of {len(distinct)} states are already read.")
        size = 1  # It grows while requests are quick, so that a slow cluster still shows progress.

        def batches() -> Iterator[list[Example]]:
            start = 0
            while batch := missing[start : start + size]:
                start += len(batch)
                yield batch

        async def read_batch(batch: list[Example], again: bool = False) -> int:
            nonlocal size
            started = time.monotonic()
            try:
                response = await self._admin.trace(request.model_copy(update={"states": [e.state for e in batch]}))
            except (*REFUSALS, *FAULTS) as error:
                if isinstance(error, FAULTS):
                    await self._admin.trace(request.model_copy(update={"states": [PLAIN_STATE]}))
                    if len(batch) == 1 and not again:
                        return await read_batch(batch, again=True)
                if len(batch) == 1:
                    raise UnreadableStateError(batch[0], error) from None
                return await read_batch(batch[: len(batch) // 2]) + await read_batch(batch[len(batch) // 2 :])
            if response.profile_key != key:
                raise FormatError("the cluster's model changed during the recording; run it again")
            rows = zip(batch, response.logprobs, response.computed_tokens, strict=True)
            self._journal.add([FullRead(name=prefix + e.digest, logprobs=p, computed_tokens=t) for e, p, t in rows])
            quick = time.monotonic() - started < _QUICK_S
            size = min(2 * len(batch), _MOST_STATES_A_REQUEST) if quick else max(1, len(batch) // 2)
            return len(batch)

        with progress(len(distinct), len(distinct) - len(missing), " states") as bar:
            async with aclosing(in_order(read_batch, batches(), _REQUESTS_AT_ONCE)) as counts:
                async for count in counts:
                    bar.update(count)
        return [self._journal.reads[prefix + example.digest] for example in examples]
