"""The model's part of a subset: a run-off's first read, and then rotations of each state's own finalists."""

from collections.abc import Sequence
from dataclasses import astuple, replace

import numpy as np

from anyjev_core.api.errors import AnyJevError
from anyjev_core.reading.canonical import CanonicalQuestion
from anyjev_core.reading.identity import DEFAULT_LAYOUT
from anyjev_core.stages.subset import DROPPED, SubsetStage, wide_runoff
from anyjev_deployments.concurrency import all_or_none
from anyjev_deployments.routing.model_reads import ModelReads, ReadSpec
from anyjev_deployments.shards import Reading


class SubsetReads:
    """A shortlist's first step is for the caller to fill in."""

    def __init__(self, stage: SubsetStage, rotations: ModelReads, states: Sequence[str]) -> None:
        self.stage, self._rotations, self._states = stage, rotations, states
        self.values, self.counts = np.zeros((len(states), stage.steps, stage.options)), np.zeros(len(states), np.intp)
        self.errors: dict[int, AnyJevError] = {}
        self.heats = [rotations]
        if not stage.shares_first_rotation:
            heats = range(stage.heats if stage.name == "runoff" else 0)
            self.heats = [ModelReads(self._heat(heat), states) for heat in heats]
        self._finals: dict[int, ModelReads] = {}

    def _heat(self, heat: int) -> ReadSpec:
        """Its options are the same for every state, so it can be read in any layout."""
        whole = self._rotations.spec
        spec = whole.subset(range(heat, self.stage.options, self.stage.heats), 1)
        if whole.layout == DEFAULT_LAYOUT:
            return spec
        return replace(spec, question=CanonicalQuestion(*astuple(spec.question)), layout=whole.layout)

    async def read(self, states: Sequence[int], needed: int, wanted: int) -> None:
        # Each state goes on by itself, so that its final comes while a replica still has its text in the cache.
        waiting = (state for state in states if self.counts[state] < needed and state not in self.errors)
        await all_or_none([self._read_state(state, needed, wanted) for state in waiting])

    async def _read_state(self, state: int, needed: int, wanted: int) -> None:
        stage, values = self.stage, self.values[state]
        if not self.counts[state]:
            await all_or_none([reads.read([state], 1, 1) for reads in self.heats])
            for heat, reads in enumerate(self.heats):
                if not reads.counts[state]:
                    self.errors[state] = reads.errors[state]
                    return
                values[0, heat :: stage.heats] = reads.values[state, 0]
            self.counts[state] = 1
        if needed == 1:
            return
        finalists = stage.finalists(values[0])
        if (final := self._finals.get(state)) is None:
            spec = self._rotations.spec.subset(finalists.tolist(), stage.rotations)
            final = self._finals[state] = ModelReads(spec, [self._states[state]])
        await final.read([0], needed - 1, wanted - 1)
        values[1:] = DROPPED
        values[1:, finalists], self.counts[state] = final.values[0], 1 + final.counts[0]
        if final.errors:
            self.errors[state] = final.errors[0]

    def release(self, states: Sequence[int]) -> None:
        for reads in self.heats:
            reads.release(states)
        for state in states:
            if final := self._finals.get(state):
                final.release([0])

    def paid_for(self, state: int) -> list[Reading]:
        """The heats count as one prompt, which shows the state once and every option."""
        heats = [one for reads in self.heats if reads is not self._rotations for one in reads.readings[state]]
        finals = self._finals[state].readings[0] if state in self._finals else []
        if not heats:
            return list(finals)
        shown = heats[0].state_tokens + sum(heat.prompt_tokens - heat.state_tokens for heat in heats)
        computed = sum(heat.computed_tokens for heat in heats)
        return [Reading(self.values[state, 0], shown, heats[0].state_tokens, computed), *finals]


class WideReads(ModelReads):
    """A whole run-off stands as a wide choice's one rotation, so all that is fitted on a full read applies to it."""

    def __init__(self, spec: ReadSpec, states: Sequence[str]) -> None:
        super().__init__(spec, states)
        self._subset = SubsetReads(wide_runoff(len(spec.question.options)), self, states)
        self.errors = self._subset.errors

    async def read(self, states: Sequence[int], needed: int, wanted: int) -> None:
        subset, stage = self._subset, self._subset.stage
        await subset.read(new := [state for state in states if self.counts[state] < needed], stage.steps, stage.steps)
        for state in (state for state in new if state not in self.errors):
            self.values[state], self.counts[state] = stage.as_one_read(subset.values[state]), 1
            first, *_ = parts = subset.paid_for(state)
            computed = sum(part.computed_tokens for part in parts)
            self.readings[state].append(
                Reading(self.values[state, 0], first.prompt_tokens, first.state_tokens, computed)
            )

    def release(self, states: Sequence[int]) -> None:
        self._subset.release(states)


def reads_of(spec: ReadSpec, states: Sequence[str]) -> ModelReads:
    return (WideReads if spec.identity.reads_in_heats else ModelReads)(spec, states)
