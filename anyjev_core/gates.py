"""Thresholds on an answer's probability that carry a promise about the labels."""

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field

from anyjev_core.answers import Probability
from anyjev_core.certificate import Rate, last_passing, upper_bound
from anyjev_core.readout import Floats

Flags = NDArray[np.bool_]

_COVERAGES = np.linspace(0.02, 1, 50)
_ROUNDING = 1e-12  # The router's sum may differ from the calibration's in its last bit.


class ErrorGate(BaseModel):
    """With confidence 1 − `delta`, answers whose top probability is at least `threshold` are wrong at most
    `max_error` of the time."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    threshold: Probability
    max_error: Rate
    delta: Rate
    states: int = Field(ge=1)
    accepted: int = Field(ge=1)
    errors: int = Field(ge=0)


class MissGate(BaseModel):
    """With confidence 1 − `delta`, at most `max_miss` of the true yeses have a probability under `threshold`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    threshold: Probability
    max_miss: Rate
    delta: Rate
    yeses: int = Field(ge=1)
    misses: int = Field(ge=0)
    false_alarm_rate: Probability | None
    """Measured on the sample's true noes, and not certified."""


def certify_error_gate(
    confidence: Floats, correct: Flags, other_confidence: Floats, max_error: float, delta: float
) -> ErrorGate | None:
    """The lowest threshold that the gate's own sample supports, by fixed-sequence testing.

    The candidates and their order come from `other_confidence`, the calibrated top probabilities of other
    states. The sequence starts where those predict the tightest bound: the most cautious thresholds accept
    too few states to pass at all, and the first failure ends it.
    """
    thresholds = np.quantile(other_confidence, 1 - _COVERAGES, method="lower")
    others = other_confidence >= thresholds[:, None]
    expected = len(confidence) * others.mean(axis=1)
    expected_error = (others @ (1 - other_confidence)) / others.sum(axis=1)
    thresholds = thresholds[upper_bound(expected * expected_error, expected, delta).argmin() :]
    thresholds[-1] = 0.0

    accepted = confidence >= thresholds[:, None]
    counts, errors = accepted.sum(axis=1), (accepted & ~correct).sum(axis=1)
    if (chosen := last_passing(errors, counts, max_error, delta)) is None:
        return None
    return ErrorGate(
        threshold=float(thresholds[chosen]),
        max_error=max_error,
        delta=delta,
        states=len(confidence),
        accepted=int(counts[chosen]),
        errors=int(errors[chosen]),
    )


def certify_miss_gate(yes_probability: Floats, truth: Flags, max_miss: float, delta: float) -> MissGate | None:
    """The highest threshold that misses few enough of the true yeses.

    It is one of their own probabilities. If k of n lie below it, the share of all yeses below it is a
    Beta(k + 1, n − k) variable whatever their distribution, which is the Clopper–Pearson bound again.
    """
    yeses = np.sort(yes_probability[truth])
    if (misses := last_passing(np.arange(len(yeses)), len(yeses), max_miss, delta)) is None:
        return None
    threshold = float(yeses[misses]) * (1 - _ROUNDING)
    alarms = yes_probability[~truth] >= threshold
    return MissGate(
        threshold=threshold,
        max_miss=max_miss,
        delta=delta,
        yeses=len(yeses),
        misses=int((yeses < threshold).sum()),
        false_alarm_rate=float(alarms.mean()) if len(alarms) else None,
    )
