"""A subset: something cheap picks the likely options, the *finalists*, and the model reads a few rotations of those."""

import math
from functools import cached_property, lru_cache
from typing import Literal

import numpy as np
from pydantic import Field

from anyjev_core.reading.identity import basis_of
from anyjev_core.reading.readout import LOGPROB_FLOOR, Floats, Ints, answer_mass
from anyjev_core.stages.base import Stage, mean_mass
from anyjev_core.stages.head import Head
from anyjev_core.stages.rotations import running_mean

LETTERS = 26
FINAL_ROTATIONS = 2
"""Stored profiles depend on these two numbers, so they can never change."""
DROPPED = -1000.0
"""An option's reading in a prompt that does not show it. Its probability is exactly zero."""

# Among finalists, likenesses spread by about 0.1 and the model's scores by about 5.5. These give both the same say.
LIKENESS_WEIGHT, _MODEL_WEIGHT = 2 / 0.1, 2 / 5.5
_TIE = 1e-6  # A dropped option never wins, though it tied with a finalist.
_ENDING_LINES = 2  # What follows a prompt's options costs about as much as this many of them.


class SubsetStage(Stage):
    """Its first step scores every option. Each later one is a rotation of the finalists.

    A `runoff` begins with the model's first read. A `shortlist` begins with the encoder, and `likeness` ends there.
    """

    kind: Literal["subset"] = "subset"
    name: Literal["runoff", "shortlist", "likeness"]
    options: int = Field(ge=2)
    keep: int = Field(ge=1)
    rotations: int = Field(ge=0)
    heats: int = Field(default=1, ge=1)
    """The prompts of a run-off's first read. Option i is in heat i mod `heats`, so that like names meet last."""
    head: Head | None = None
    """On the encoder alone. It takes the place of likeness."""

    @cached_property
    def source(self) -> str:
        return basis_of(self.name, self.keep, self.rotations, self.heats, self.head and self.head.digest)

    @cached_property
    def costs(self) -> Floats:
        final = (self.keep + _ENDING_LINES) / (self.options + _ENDING_LINES)
        return np.array([float(self.name == "runoff"), *[final] * self.rotations])

    @property
    def shares_first_rotation(self) -> bool:
        return self.name == "runoff" and self.heats == 1

    @property
    def summary(self) -> str:
        return f"a {'run-off' if self.name == 'runoff' else 'shortlist'} of {self.keep} options"

    def check(self, options: int, rotations: int) -> None:
        if not max(self.heats, self.rotations) <= self.keep < options == self.options:
            raise ValueError("the subset is for another question")

    def finalists(self, first: Floats) -> Ints:
        """From one state's first step, in canonical order: each heat's best, then each one's second, and so on."""
        ranks = np.empty(len(first), np.intp)
        for heat in range(self.heats):
            ranks[heat :: self.heats] = (-first[heat :: self.heats]).argsort(kind="stable").argsort()
        return np.sort(np.lexsort((-first, ranks))[: self.keep])

    def scores(self, readings: Floats) -> Floats:
        first, finals = readings[:, :1].astype(np.float64), running_mean(readings[:, 1:])
        dropped = finals <= DROPPED
        if self.name != "runoff":
            return np.hstack([first, np.where(dropped, DROPPED, first + _MODEL_WEIGHT * finals)])
        # A dropped option keeps its odds against its heat's finalists. With one heat, that is its probability.
        for heat in (np.s_[..., heat :: self.heats] for heat in range(self.heats)):
            before, after = (np.exp(values[heat]) * ~dropped[heat] for values in (first, finals))
            gain = np.log(after.sum(axis=-1, keepdims=True) / before.sum(axis=-1, keepdims=True))
            finals[heat] = np.where(dropped[heat], first[heat] + gain - _TIE, finals[heat])
        return np.hstack([first, finals])

    def masses(self, readings: Floats, rotations: Floats, steps: Ints) -> Floats:
        """The final's, or the first read's if that is less. A heat may rightly find that none of its options fits."""
        first = np.ones(len(steps))
        if self.name == "runoff":
            first = np.max([answer_mass(readings[:, 0, heat :: self.heats]) for heat in range(self.heats)], axis=0)
        final = mean_mass(readings[:, 1:], np.maximum(steps - 1, 1)) if (steps > 1).any() else first
        return np.where(steps > 1, np.minimum(first, final), first)

    def as_one_read(self, readings: Floats) -> Floats:
        """From one state's [steps, options], log-probabilities that add up to its answer mass.

        An option that a shortlist dropped is read as its worst finalist is, since no temperature fits a zero.
        """
        whole, final = readings[None], readings[1:].mean(axis=0)
        scores, (mass,) = self.scores(whole)[0, -1], self.masses(whole, whole, np.array([self.steps]))
        scores = np.where(scores > DROPPED, scores, readings[0] + _MODEL_WEIGHT * final[final > DROPPED].min())
        logprobs: Floats = np.maximum(scores - np.logaddexp.reduce(scores) + np.log(max(mass, 1e-30)), LOGPROB_FLOOR)
        return logprobs

    def rotations_read(self, steps: Ints) -> Ints:
        return np.minimum(steps, int(self.shares_first_rotation))

    @property
    def own_reads(self) -> float:
        return float(self.costs.sum() - self.shares_first_rotation)


@lru_cache(256)
def runoff(options: int, keep: int, rotations: int = FINAL_ROTATIONS) -> SubsetStage:
    """It keeps at least one option of each heat."""
    keep = max(keep, heats := math.ceil(options / LETTERS))
    return SubsetStage(name="runoff", options=options, keep=keep, rotations=min(rotations, keep), heats=heats)


def wide_runoff(options: int) -> SubsetStage:
    """How version 3 of the prompt reads more options than there are letters, so its numbers can never change."""
    return runoff(options, keep=min(max(options // 6, 6), 12), rotations=4)


@lru_cache(256)
def shortlist(options: int, keep: int, rotations: int = FINAL_ROTATIONS, head: Head | None = None) -> SubsetStage:
    """One of a single option is an answer by likeness alone."""
    if keep == 1:
        return SubsetStage(name="likeness", options=options, keep=1, rotations=0)
    return SubsetStage(name="shortlist", options=options, keep=keep, rotations=min(rotations, keep), head=head)
