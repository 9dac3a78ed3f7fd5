"""Choosing the cheapest prompt layout that labels show to be good enough."""

from collections.abc import Mapping
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from anyjev_core.calibration import Goals
from anyjev_core.fitting import fit
from anyjev_core.gates import Flags
from anyjev_core.identity import DEFAULT_LAYOUT, Layout
from anyjev_core.trace import Trace

DEFAULT_MARGIN = 0.03


@dataclass(frozen=True, slots=True)
class Candidate:
    layout: Layout
    accuracy: float
    tokens: float
    """Computed for a full read; the median, since the first states also pay for what is then cached."""
    worst_change: float
    """A lower confidence bound on its accuracy less the default layout's."""
    good_enough: bool


def worst_change(candidate: Flags, reference: Flags, delta: float) -> float:
    """A one-sided bound on a paired difference of proportions (Bonett and Price, JEBS 37, 2012).

    One imagined win and one imagined loss keep it honest when the two seldom differ.
    """
    count = len(reference) + 2
    wins, losses = ((candidate & ~reference).sum() + 1) / count, ((reference & ~candidate).sum() + 1) / count
    error = np.sqrt((wins + losses - (wins - losses) ** 2) / count)
    return float(wins - losses - NormalDist().inv_cdf(1 - delta) * error)


def compare_layouts(traces: Mapping[Layout, Trace], goals: Goals, margin: float) -> list[Candidate]:
    """The candidates, cheapest first. Each trace holds the same labelled states in the same order."""

    def correct(trace: Trace) -> Flags:
        scores, _ = fit(trace, goals.rule, goals.prior_strength).fixed_plan().replay(trace.readings)
        right: Flags = scores.argmax(axis=-1) == trace.labels
        return right

    reference = correct(traces[DEFAULT_LAYOUT])
    candidates = []
    for layout, trace in traces.items():
        assert trace.computed_tokens is not None
        right, is_default = correct(trace), layout == DEFAULT_LAYOUT
        worst = 0.0 if is_default else worst_change(right, reference, goals.delta / (len(traces) - 1))
        tokens = float(np.median(trace.computed_tokens.sum(axis=1)))
        candidates.append(Candidate(layout, float(right.mean()), tokens, worst, is_default or worst > -margin))
    return sorted(candidates, key=lambda candidate: (candidate.tokens, candidate.layout != DEFAULT_LAYOUT))
