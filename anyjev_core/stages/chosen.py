"""A run-off or a shortlist that labels may choose as the reference. It is read whole, as one step."""

from functools import cached_property
from typing import Literal

import numpy as np

from anyjev_core.reading.canonical import CanonicalQuestion
from anyjev_core.reading.identity import EncoderIdentity, ModelIdentity, basis_of
from anyjev_core.reading.readout import Floats, Ints, answer_mass
from anyjev_core.stages.base import Stage
from anyjev_core.stages.subset import LETTERS, SubsetStage, runoff, shortlist

_FEWEST_OPTIONS = 12


class ChosenStage(Stage):
    kind: Literal["chosen"] = "chosen"
    name: Literal["runoff", "shortlist"]
    options: int
    keep: int
    encoder: EncoderIdentity | None = None

    @property
    def subset(self) -> SubsetStage:
        return (runoff if self.name == "runoff" else shortlist)(self.options, self.keep)

    @cached_property
    def source(self) -> str:
        return basis_of(self.subset.source, self.encoder and self.encoder.model_dump())

    @property
    def costs(self) -> Floats:
        return np.array([self.subset.costs.sum()])

    @property
    def summary(self) -> str:
        return self.subset.summary

    @property
    def embedding(self) -> EncoderIdentity | None:
        return self.encoder

    @property
    def own_reads(self) -> float:
        return self.subset.own_reads

    def check(self, options: int, rotations: int) -> None:
        if not 2 <= self.keep < options == self.options or bool(self.encoder) != (self.name == "shortlist"):
            raise ValueError("the subset is for another question, or is a shortlist without its encoder")

    def masses(self, readings: Floats, rotations: Floats, steps: Ints) -> Floats:
        return answer_mass(readings[:, 0])

    def rotations_read(self, steps: Ints) -> Ints:
        return self.subset.rotations_read(steps)


def subsets_to_try(
    question: CanonicalQuestion, model: ModelIdentity, encoder: EncoderIdentity | None
) -> list[ChosenStage]:
    if question.kind != "choice" or (options := len(question.options)) < _FEWEST_OPTIONS or model.is_none:
        return []
    by_model, by_encoder = (12, 8) if options > LETTERS else (6, 4)
    found = [] if model.reads_in_heats else [ChosenStage(name="runoff", options=options, keep=by_model)]
    return found + [ChosenStage(name="shortlist", options=options, keep=by_encoder, encoder=encoder)] * bool(encoder)
