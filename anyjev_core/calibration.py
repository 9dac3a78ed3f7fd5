"""From a trace to a profile."""

from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from anyjev_core.certificate import DEFAULT_DELTA, DEFAULT_EPSILON, Certificate, trials_needed
from anyjev_core.fitting import certified, fit, suspended
from anyjev_core.gates import ErrorGate, Flags, GateTest
from anyjev_core.label_fitting import Way, shortcut_ways, with_ways
from anyjev_core.prior import PriorStrength
from anyjev_core.profile import Profile
from anyjev_core.profile_parts import Learning
from anyjev_core.samples import FIT_STATES, Parts, split
from anyjev_core.stopping import DEFAULT_RULE, Rule
from anyjev_core.temperature import ALPHA_LABELS, TEMPERATURE_LABELS, choose_alpha
from anyjev_core.trace import Trace

QUOTED_EPSILONS = (0.01, 0.02, 0.05)
QUOTED_ERRORS = (0.02, 0.05, 0.1, 0.2, 0.3)

_WITNESSES = 5000

Gate = Literal["error_gate", "miss_gate"]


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

    @property
    def own_delta(self) -> float:
        return self.delta / self.layouts_tried

    def trials_needed(self, rate: float) -> int:
        return trials_needed(rate, self.own_delta)


@dataclass(frozen=True, slots=True)
class Calibration:
    profile: Profile
    parts: Parts
    kept: Literal["shortcut", "labels"] | None = None
    """Why the current profile's reference was kept: for the sake of its shortcut, or of its label fit."""
    gate_test: GateTest | None = None
    failed: dict[Gate, Literal["biased", "unproven"]] = field(default_factory=dict)
    """The gates that were asked for and not given."""


def calibrate(trace: Trace, goals: Goals, current: Profile | None = None, fair: Flags | None = None) -> Calibration:
    """What these states cannot earn again is kept from `current`. `fair` is as for `split`."""
    needed = goals.trials_needed(goals.epsilon) if trace.question.type == "choice" else None
    parts = split(trace, needed, goals.max_error is not None, fair)
    kept = _worth_keeping(current, trace, parts, goals)
    profile = _kept(current, parts, goals) if current and kept else _fitted(parts, goals)
    calibration = Calibration(profile, parts, kept)
    if kept != "labels":
        calibration = _with_labels(calibration, goals)
    profile = calibration.profile
    if parts.certifying.states:
        profile = certified(profile, parts.certifying, goals.delta, 1 / goals.layouts_tried) or suspended(profile)
    labelled_first = trace.witnesses[np.argsort(~trace.labelled, kind="stable")].tolist()
    witnesses = list(dict.fromkeys([*labelled_first, *profile.witnesses.split()]))[:_WITNESSES]
    profile = profile.but(
        version=None,
        published_by="person",
        change=f"calibrated on {len(parts.distinct)} states, {parts.labelled.states} with labels",
        learning=Learning(step="look") if profile.shortcut and not profile.active else None,
        witnesses=" ".join(sorted(witnesses)),
    )
    return replace(calibration, profile=profile)


def quotes(trace: Trace, goals: Goals, fair: Flags | None = None) -> dict[float, Certificate | None]:
    """What calibrating with each of `QUOTED_EPSILONS` would earn."""
    shortcuts = {e: calibrate(trace, replace(goals, epsilon=e), None, fair).profile.active for e in QUOTED_EPSILONS}
    return {epsilon: shortcut.certificate if shortcut else None for epsilon, shortcut in shortcuts.items()}


def gate_quotes(
    trace: Trace, goals: Goals, current: Profile | None = None, fair: Flags | None = None
) -> dict[float, ErrorGate | None]:
    """The reference's gate at each of `QUOTED_ERRORS`, with δ split between them so that any one may be picked."""
    shared = replace(goals, delta=goals.delta / len(QUOTED_ERRORS), max_error=QUOTED_ERRORS[0], max_miss=None)
    test = calibrate(trace, shared, current, fair).gate_test
    return {rate: test.certify(rate, shared.own_delta) for rate in QUOTED_ERRORS} if test else {}


def _worth_keeping(
    current: Profile | None, trace: Trace, parts: Parts, goals: Goals
) -> Literal["shortcut", "labels"] | None:
    if current is None or (current.key, current.reference.layout) != (trace.key, trace.layout):
        return None
    if goals.prior_strength not in ("auto", current.reference.alpha):
        return None
    has_labels = goals.max_error or goals.max_miss or parts.labelled.states >= TEMPERATURE_LABELS
    if current.served_fit and not has_labels:
        return "labels"
    return (
        "shortcut" if current.active and parts.fair_states < FIT_STATES + goals.trials_needed(goals.epsilon) else None
    )


def _kept(current: Profile, parts: Parts, goals: Goals) -> Profile:
    shortcut = current.shortcut
    if shortcut and parts.certifying.states:
        shortcut = shortcut.but(epsilon=goals.epsilon)
    return current.but(reference=current.reference.but(fitted_by="person"), shortcut=shortcut)


def _fitted(parts: Parts, goals: Goals) -> Profile:
    profile, tuning = fit(parts.fitting, goals.rule, goals.prior_strength, goals.epsilon), parts.tuning
    if goals.prior_strength != "auto" or len(tuning) < ALPHA_LABELS:
        return profile
    alpha = choose_alpha(tuning.logprobs.mean(axis=1), tuning.labels, np.array(profile.reference.prior))
    return profile.but(reference=profile.reference.but(alpha=alpha, alpha_source="labels"))


def _with_labels(calibration: Calibration, goals: Goals) -> Calibration:
    profile, parts, failed = calibration.profile, calibration.parts, dict(calibration.failed)
    reference, early = Way(profile.plan().reference, parts), shortcut_ways(profile, parts)
    test, stated = None, {"delta": goals.delta}
    if goals.max_error:
        biased, gated = reference.labels_are_biased(), 0
        test = reference.gate_test() if parts.gating.states and not biased else None
        # In a fixed order that ends at the first failure, so that many ways are not many tries.
        for way in (reference, *early) if test else ():
            if (gate := way.gate_test().certify(goals.max_error, goals.own_delta)) is None:
                break
            way.add(error_gate=gate.model_copy(update=stated))
            gated += 1
        if gated:
            early = early[: gated - 1]
            profile = _within(profile, early, parts)
        else:
            failed["error_gate"] = "biased" if biased else "unproven"
    if goals.max_miss:
        biased = reference.labels_are_biased(by_class=True)
        if not biased and (miss_gate := reference.miss_gate(goals.max_miss, goals.own_delta)):
            reference.add(miss_gate=miss_gate.model_copy(update=stated))
        else:
            failed["miss_gate"] = "biased" if biased else "unproven"
    return replace(calibration, profile=with_ways(profile, reference, early), gate_test=test, failed=failed)


def _within(profile: Profile, gated: list[Way], parts: Parts) -> Profile:
    """With a shortcut only where it has a gate. A certificate also covers every threshold above its own."""
    active = profile.active
    if not gated:
        return profile.but(shortcut=None)
    if not (active and active.certificate) or any(way.plan.threshold == active.threshold for way in gated):
        return profile
    plan = gated[-1].plan
    cost = float(plan.replay(parts.distinct.readings)[1].mean())
    certificate = active.certificate.model_copy(update={"mean_rotations": cost})
    return profile.but(shortcut=active.but(threshold=plan.threshold, certificate=certificate))
