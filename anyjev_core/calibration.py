"""From a trace to a profile."""

from dataclasses import dataclass, replace

import numpy as np

from anyjev_core.certificate import DEFAULT_DELTA, DEFAULT_EPSILON, Certificate, certify, trials_needed
from anyjev_core.gates import certify_error_gate, certify_miss_gate
from anyjev_core.prior import PriorStrength, auto_alpha, fit_prior
from anyjev_core.profile import LabelFit, Profile
from anyjev_core.readout import Floats, probabilities
from anyjev_core.stages import walk
from anyjev_core.stopping import DEFAULT_RULE, ROTATIONS, Rule, fit_offsets
from anyjev_core.temperature import ALPHA_LABELS, TEMPERATURE_LABELS, choose_alpha, fit_temperature
from anyjev_core.trace import Trace

FIT_STATES = 100
QUOTED_EPSILONS = (0.01, 0.02, 0.05)

_ENOUGH_ALPHA_LABELS = 200
_WITNESSES = 5000


@dataclass(frozen=True, slots=True)
class Goals:
    rule: Rule = DEFAULT_RULE
    prior_strength: PriorStrength = "auto"
    epsilon: float = DEFAULT_EPSILON
    delta: float = DEFAULT_DELTA
    max_error: float | None = None
    max_miss: float | None = None
    layouts_tried: int = 1
    """If these states also chose the layout, each candidate gets its share of `delta`."""

    def trials_needed(self, rate: float) -> int:
        return trials_needed(rate, self.delta / self.layouts_tried)


@dataclass(frozen=True, slots=True)
class Parts:
    """Rows of a trace. `fitting`, `certifying` and `gating` share none, and `tuning` is none of the last two."""

    fitting: Trace
    tuning: Trace
    certifying: Trace
    gating: Trace
    not_gating: Trace


@dataclass(frozen=True, slots=True)
class Calibration:
    profile: Profile
    parts: Parts


def fit(trace: Trace, rule: Rule = DEFAULT_RULE, prior_strength: PriorStrength = "auto") -> Profile:
    """The prior and the offsets, without a threshold."""
    prior = fit_prior(trace.logprobs)
    if prior_strength != "auto":
        alpha = prior_strength
    else:
        # A prior from few states is mostly noise about which labels happened to come up.
        alpha = auto_alpha(trace.question.type, prior) if len(trace) >= FIT_STATES else 0.0
    steadied = rule == "shrinking" and trace.question.type == "choice"
    return Profile(
        key=trace.key,
        identity=trace.identity,
        question=trace.question,
        rotations=trace.rotations,
        layout=trace.layout,
        prior=prior.tolist(),
        alpha=alpha,
        alpha_source="auto" if prior_strength == "auto" else "fixed",
        offsets=fit_offsets(trace.logprobs).tolist() if steadied else None,
        rule=rule,
    )


def with_certificate(profile: Profile, logprobs: Floats, epsilon: float, delta: float, share: float = 1) -> Profile:
    """The profile with the threshold that these states support, or with none. It must not be fitted on them.

    A noul's callers threshold its probability, which a certificate does not cover, so only a choice stops.
    """
    if profile.question.type != "choice":
        return profile
    threshold, certificate = certify(walk(profile.plan().stages, {ROTATIONS: logprobs}), epsilon, delta, share) or (
        None,
        None,
    )
    return profile.model_copy(update={"threshold": threshold, "certificate": certificate})


def split(trace: Trace, goals: Goals) -> Parts:
    """Divide the distinct states at random, and spend unlabelled ones where no label is needed.

    Their digests set the order, so neither a sorted file nor running it again changes the outcome.
    """
    sample = trace.distinct()
    sample = sample.rows(np.argsort(sample.state_digests))
    labelled, unlabelled = np.flatnonzero(sample.labelled), np.flatnonzero(~sample.labelled)
    gating, labelled = np.split(labelled, [len(labelled) // 2 if goals.max_error else 0])
    others = np.concatenate([unlabelled, labelled])
    fitting, rest = np.split(others, [FIT_STATES])

    needed, spare_unlabelled = goals.trials_needed(goals.epsilon), int((~sample.labelled[rest]).sum())
    if trace.question.type != "choice":
        certifying = 0
    elif spare_unlabelled >= needed:
        certifying = spare_unlabelled
    else:  # Labels go to the exponent only once the certificate has twice its minimum.
        wanted = _ENOUGH_ALPHA_LABELS - int(sample.labelled[fitting].sum())
        certifying = len(rest) - int(np.clip(len(rest) - 2 * needed, 0, wanted))
    tuning = np.concatenate([fitting, rest[certifying if certifying >= needed else 0 :]])
    rows = (fitting, tuning[sample.labelled[tuning]], rest[:certifying], gating, others)
    return Parts(*map(sample.rows, rows))


def calibrate(trace: Trace, goals: Goals) -> Calibration:
    parts = split(trace, goals)
    profile = fit(parts.fitting, goals.rule, goals.prior_strength)
    if goals.prior_strength == "auto" and len(parts.tuning) >= ALPHA_LABELS:
        alpha = choose_alpha(parts.tuning.logprobs.mean(axis=1), parts.tuning.labels, np.array(profile.prior))
        profile = profile.model_copy(update={"alpha": alpha, "alpha_source": "labels"})
    profile = with_certificate(profile, parts.certifying.logprobs, goals.epsilon, goals.delta, 1 / goals.layouts_tried)
    labelled_first = trace.witnesses[np.argsort(~trace.labelled, kind="stable")].tolist()
    witnesses = " ".join(sorted(list(dict.fromkeys(labelled_first))[:_WITNESSES]))
    profile = profile.model_copy(update={"label_fit": _label_fit(profile, parts, goals), "witnesses": witnesses})
    return Calibration(profile, parts)


def quotes(trace: Trace, goals: Goals) -> dict[float, Certificate | None]:
    """What calibrating with each of `QUOTED_EPSILONS` would earn."""
    return {e: calibrate(trace, replace(goals, epsilon=e)).profile.certificate for e in QUOTED_EPSILONS}


def _label_fit(profile: Profile, parts: Parts, goals: Goals) -> LabelFit | None:
    """The temperature and the gates, on the scores as they will be served."""
    plan, others, gating = profile.plan(), parts.not_gating, parts.gating
    scores, gate_scores = (plan.replay(part.readings)[0] for part in (others, gating))
    temperature = error_gate = miss_gate = None
    if others.labelled.sum() >= TEMPERATURE_LABELS:
        temperature = fit_temperature(scores[others.labelled], others.labels[others.labelled])
    served, gate_served = (probabilities(part / (temperature or 1)) for part in (scores, gate_scores))
    delta = goals.delta / goals.layouts_tried
    if goals.max_error and len(gating):
        correct = gate_served.argmax(axis=-1) == gating.labels
        error_gate = certify_error_gate(gate_served.max(axis=-1), correct, served.max(axis=-1), goals.max_error, delta)
    if goals.max_miss:
        # Neither the prior nor the temperature changes the order of a noul's states, so every label may count.
        yes = np.concatenate([served[others.labelled], gate_served])[:, 1]
        truth = np.concatenate([others.labels[others.labelled], gating.labels]) == 1
        miss_gate = certify_miss_gate(yes, truth, goals.max_miss, delta)
    if not (temperature or error_gate or miss_gate):
        return None
    return LabelFit(
        basis=profile.basis(),
        temperature=temperature,
        error_gate=error_gate and error_gate.model_copy(update={"delta": goals.delta}),
        miss_gate=miss_gate and miss_gate.model_copy(update={"delta": goals.delta}),
    )
