"""One question about one state, with everything that is settled before it is read."""

from dataclasses import dataclass

import numpy as np

from anyjev_core.answers import Answer, Diagnostics, answer
from anyjev_core.merge import Merged
from anyjev_core.questions import Question
from anyjev_core.readout import probabilities
from anyjev_core.stopping import Policy
from anyjev_deployments.routing.profiles import Known
from anyjev_deployments.routing.waves import Subject


@dataclass(frozen=True, slots=True)
class Decision:
    question: Question
    key: str
    subject: Subject
    full_read: tuple[int, ...]
    known: Known
    policy: Policy
    teaches: bool
    """It recurs, and is read in the question's usual way."""

    def answer(self, merged: Merged | None) -> Answer:
        """`merged` is None for a single option, which is certain and is not read."""
        profile = self.known.profile
        # The certificate, the temperature and the gates hold for the profile's own way of reading alone.
        own = profile if self.policy is self.known.policy else None
        fit = own.label_fit if own else None
        served = probabilities(merged.scores / (own.temperature if own else 1)) if merged else np.ones(1)
        how = Diagnostics(
            rotations_read=len(merged.logprobs) if merged else 0,
            rotations_total=len(self.full_read),
            answer_mass=merged.answer_mass if merged else 1.0,
            profile=profile.version if profile else None,
            degraded=self.known.degraded,
            disagreement_bound=own.certificate.epsilon if own and own.certificate else None,
            accept=bool(served.max() >= fit.error_gate.threshold) if fit and fit.error_gate else None,
            flag=bool(served[1] >= fit.miss_gate.threshold) if fit and fit.miss_gate else None,
        )
        return answer(self.question, self.subject.question.options, served, how)
