"""The steps by which a question calibrates itself from live traffic.

Each step is a function of the current profile and a fixed slice of the samples. Whichever router takes
it gets the same result, and taking it again is no second try.
"""

from dataclasses import dataclass

from anyjev_core.calibration import FIT_STATES, fit, with_certificate
from anyjev_core.identity import DEFAULT_LAYOUT
from anyjev_core.prior import PriorStrength
from anyjev_core.profile import Learned, Profile
from anyjev_core.stopping import Rule
from anyjev_core.trace import Trace

FIRST_LOOK_STATES = 500


@dataclass(frozen=True, slots=True)
class Course:
    """A learning run's settings."""

    rule: Rule
    prior_strength: PriorStrength
    epsilon: float
    delta: float
    looks: int

    def next_samples(self, profile: Profile | None) -> range | None:
        """The positions of the samples that the next step needs, or None if nothing is left to learn."""
        if profile is not None and profile.learned is None:
            return None
        if profile is None or profile.learned is None or not profile.learned.fitted:
            return range(FIT_STATES)
        taken = profile.learned.looks
        if taken >= self.looks or profile.question.type != "choice":
            return None
        start = FIT_STATES + FIRST_LOOK_STATES * (2**taken - 1)
        return range(start, start + FIRST_LOOK_STATES * 2**taken)

    def advance(self, profile: Profile | None, samples: Trace) -> Profile:
        """Fit the prior and offsets, or take the next look at a threshold.

        Look j spends δ/2^j, so all looks together stay within δ and the cheapest of their thresholds holds.
        """
        if profile is None or profile.learned is None or not profile.learned.fitted:
            learned = Learned(run=run_of(profile), fitted=True, settings=self.settings)
            withdrawn = profile.withdrawn if profile else None
            fitted = fit(samples, self.rule, self.prior_strength)
            return fitted.model_copy(update={"learned": learned, "withdrawn": withdrawn})
        look = profile.learned.looks + 1
        tried = with_certificate(profile, samples.logprobs, self.epsilon, self.delta, share=2.0**-look)
        cheaper = tried.threshold is not None and (profile.threshold is None or tried.threshold < profile.threshold)
        learned = profile.learned.model_copy(update={"looks": look})
        return (tried if cheaper else profile).model_copy(update={"learned": learned})

    @property
    def settings(self) -> str:
        return f"rule={self.rule} prior_strength={self.prior_strength} epsilon={self.epsilon} delta={self.delta}"

    def outdates(self, profile: Profile) -> bool:
        """Whether the profile was learned under other settings."""
        return profile.learned is not None and profile.learned.fitted and profile.learned.settings != self.settings


def run_of(profile: Profile | None) -> int:
    """Samples and audits count only towards the run in which they were read. Refits stay in one run."""
    if profile is None:
        return 0
    return profile.learned.run if profile.learned else -(profile.version or 0)


def revoked(profile: Profile) -> Profile:
    """The next version: it applies nothing and starts a new run. What a person published stays on record."""
    count = len(profile.prior)
    return Profile(
        key=profile.key,
        identity=profile.identity,
        question=profile.question,
        rotations=profile.rotations,
        layout=DEFAULT_LAYOUT,
        prior=(1 / count,) * count,
        alpha=0.0,
        alpha_source="auto",
        learned=Learned(run=profile.version or 0, fitted=False),
        withdrawn=profile.withdrawn if profile.learned else profile.model_copy(update={"withdrawn": None}),
    )
