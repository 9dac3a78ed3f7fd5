"""One question of a request: all that is settled before its states are read, and then what came of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from anyjev_core.answers import Answer, Diagnostics, answer
from anyjev_core.gates import Flags
from anyjev_core.messages import Source
from anyjev_core.profile_parts import LabelFit, Shortcut, temperature_of
from anyjev_core.questions import Question
from anyjev_core.readout import answer_mass, probabilities
from anyjev_core.stages import Plan
from anyjev_core.stopping import ROTATIONS
from anyjev_deployments.routing.loop import Exits, StepReader
from anyjev_deployments.routing.profiles import Known
from anyjev_deployments.routing.rotations import RotationReader, Subject


@dataclass(frozen=True, slots=True)
class Decision:
    question: Question
    key: str
    subject: Subject
    full_read: tuple[int, ...]
    known: Known
    plan: Plan
    fit: LabelFit | None = None
    """For the answers that the shortcut does not give."""
    source: Source | None = None
    """None unless the question recurs, and is read in its usual way."""

    @property
    def shortcut(self) -> Shortcut | None:
        """The active one, if it is for this decision."""
        return self.known.profile.active if self.source and self.known.profile else None


@dataclass(frozen=True, slots=True)
class Decided:
    decision: Decision
    states: Sequence[str]
    rotations: RotationReader
    exits: Exits
    claimed: Flags
    """[states]: the shortcut answered, under its certificate."""

    @property
    def readers(self) -> Mapping[str, StepReader]:
        return {ROTATIONS: self.rotations}

    def answers(self) -> dict[int, Answer]:
        """For each state that has one, by its position."""
        decision, exits = self.decision, self.exits
        known, used, shortcut = decision.known, exits.steps[ROTATIONS], decision.shortcut
        fits = (decision.fit, shortcut.label_fit if shortcut else None)
        bounds = (None, shortcut.certificate.epsilon if shortcut and shortcut.certificate else None)
        temperatures = np.where(self.claimed, temperature_of(fits[True]), temperature_of(fits[False]))
        served = probabilities(exits.scores / temperatures[:, None])
        masses = answer_mass(self.rotations.values[:, : used.max(initial=0)]).cumsum(axis=1)
        answers = {}
        for state in exits.answered.tolist():
            count, row, claimed = int(used[state]), served[state], bool(self.claimed[state])
            fit = fits[claimed]
            how = Diagnostics(
                rotations_read=count,
                rotations_total=len(decision.full_read),
                answer_mass=float(np.minimum(masses[state, count - 1] / count, 1)) if count else 1.0,
                stage=exits.stages[state],
                profile=known.profile.version if known.profile else None,
                calibrated=bool(fit and fit.temperature),
                degraded=known.degraded,
                disagreement_bound=bounds[claimed],
                accept=bool(row.max() >= fit.error_gate.threshold) if fit and fit.error_gate else None,
                flag=bool(row[1] >= fit.miss_gate.threshold) if fit and fit.miss_gate else None,
            )
            answers[state] = answer(decision.question, decision.subject.question.options, row, how)
        return answers


class Listener(Protocol):
    """Whatever learns from decisions."""

    def hear(self, decided: Decided) -> None:
        """Once for each caller that got these answers."""

    def pauses(self, key: str) -> bool:
        """Whether the question's shortcut must not be served for now."""
