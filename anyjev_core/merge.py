"""Collects one decision's shards as they arrive."""

from dataclasses import dataclass

import numpy as np

from anyjev_core.readout import Floats, answer_mass
from anyjev_core.stopping import Policy


@dataclass(frozen=True, slots=True)
class Merged:
    scores: Floats
    """[options]; their softmax is the answer."""
    logprobs: Floats
    """[rotations used, options], in reading order."""

    @property
    def answer_mass(self) -> float:
        return float(answer_mass(self.logprobs).mean())


class Merge:
    """Uses rotations in their planned order only, and none past the stopping point.

    The result therefore does not depend on which shard returns first. A certificate needs that: it was
    earned by reading in the planned order.
    """

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._arrived: dict[int, Floats] = {}
        self._in_order: list[Floats] = []
        self.result: Merged | None = None

    def add(self, rotation: int, logprobs: Floats) -> None:
        """Take a shard. A repeat, or one that comes after the result, changes nothing."""
        self._arrived.setdefault(rotation, logprobs)
        plan, rows, known = self._policy.rotations, self._in_order, len(self._in_order)
        while len(rows) < len(plan) and plan[len(rows)] in self._arrived:
            rows.append(self._arrived[plan[len(rows)]])
        could_stop = self._policy.threshold is not None or len(rows) == len(plan)
        if self.result is None and len(rows) > known and could_stop:
            stacked = np.array(rows)
            scores = self._policy.scores(stacked)
            if used := int(self._policy.stops(scores)):
                self.result = Merged(scores[used - 1], stacked[:used])
