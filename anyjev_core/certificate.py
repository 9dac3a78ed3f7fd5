"""A stopping threshold whose disagreement with the reference is bounded, with stated confidence."""

import math
from typing import Annotated

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BaseModel, ConfigDict, Field

from anyjev_core.readout import Floats, Ints
from anyjev_core.stages import Walk

Rate = Annotated[float, Field(gt=0, lt=1)]
DEFAULT_EPSILON = 0.01
DEFAULT_DELTA = 0.05

THRESHOLDS = np.geomspace(200.0, 0.01, 400)
"""The candidates, most cautious first. The bound holds only because they are fixed before any sample."""


class Certificate(BaseModel):
    """With confidence 1 − `delta`, the shortcut's choice differs from the reference's on at most `epsilon`
    of the decisions that are like the sample's, and of their distinct states. The counts are of distinct states."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    epsilon: Rate
    delta: Rate
    states: int = Field(ge=1)
    disagreements: int = Field(ge=0)
    mean_rotations: float = Field(gt=0)
    """The mean cost of a decision."""


def upper_bound(errors: ArrayLike, trials: ArrayLike, delta: float) -> Floats:
    """The one-sided Clopper–Pearson bound on an error rate, at confidence 1 − delta."""
    from scipy.special import betaincinv  # Slow to import, and a client never needs it.

    wrong = np.asarray(errors)
    right = np.asarray(trials) - wrong
    return np.where(right > 0, betaincinv(wrong + 1.0, np.maximum(right, 1.0), 1 - delta), 1.0)


def trials_needed(epsilon: float, delta: float) -> int:
    """The smallest sample that passes with no error in it."""
    return math.ceil(math.log(delta) / math.log1p(-epsilon))


def last_passing(errors: Ints, trials: ArrayLike, epsilon: float, delta: float) -> int | None:
    """The index of the last candidate before the first that fails, or None if the first fails.

    This is fixed-sequence testing (Learn then Test, arXiv:2110.01052). To select a bad candidate it must
    pass the first bad one, which happens with probability at most delta however many there are. `errors` is
    [..., candidates], and a candidate must pass every one of its tests, which takes no split of delta either.
    """
    tests = upper_bound(errors, trials, delta) <= epsilon
    passed = int(np.logical_and.accumulate(tests.all(axis=tuple(range(tests.ndim - 1)))).sum())
    return passed - 1 if passed else None


def sweep(walked: Walk, counts: Ints) -> tuple[Ints, Floats]:
    """For each way of counting the states [ways, states] and each of `THRESHOLDS`: disagreements and total cost."""
    choices = walked.scores.argmax(axis=-1)
    # [states, steps - 1]: how many of the thresholds a state has reached. Under all others it takes the next step.
    reached = np.searchsorted(THRESHOLDS[::-1], walked.reached[:, :-1], side="right").ravel()

    def totals(values: Floats) -> Floats:
        """Of [states, steps], each state's at the step where it leaves: [ways, thresholds]."""
        changes = (np.bincount(reached, (way[:, None] * np.diff(values)).ravel(), len(THRESHOLDS)) for way in counts)
        added = np.array([change[: len(THRESHOLDS)].cumsum()[::-1] for change in changes])
        sums: Floats = counts @ values[:, :1] + added
        return sums

    differs = (choices != choices[:, -1:]).astype(float)
    return totals(differs).astype(np.intp), totals(np.broadcast_to(walked.costs, differs.shape))


def certify(
    walked: Walk, counts: Ints, epsilon: float, delta: float, share: float = 1, floor: float = 0
) -> tuple[float, Certificate] | None:
    """The cheapest threshold from `floor` up that these states support, if any.

    `counts` is [2, states]: by rows and by distinct states. None may have been used to fit the stages. Where
    several tries together make one promise, each spends only its `share` of `delta`.
    """
    disagreements, costs = sweep(walked, counts)
    rows, states = trials = counts.sum(axis=1)
    chosen = last_passing(disagreements[:, floor <= THRESHOLDS], trials[:, None], epsilon, delta * share)
    if chosen is None:
        return None
    return float(THRESHOLDS[chosen]), Certificate(
        epsilon=epsilon,
        delta=delta,
        states=int(states),
        disagreements=int(disagreements[1, chosen]),
        mean_rotations=float(costs[0, chosen] / rows),
    )
