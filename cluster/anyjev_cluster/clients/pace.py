"""How many states to keep in flight, and how many of them to put in one call."""

import math

MOST_STATES_A_CALL = 64

_PROMPT_S = 10.0
_QUICK_SHARE = 0.2
_SAFE_SHARE = 0.75
_OVERLAPPING_CALLS = 4  # so that the cluster has work while an answer and the next call travel
_RECOVERY = 1.005  # of the size after each call, once one was too large


class Pace:
    """A GPU needs hundreds of states to be busy. On a CPU, sixteen would make each other pass the deadline."""

    def __init__(self, calls: int, deadline_s: float | None = None) -> None:
        self._calls = calls
        self._prompt_s = _PROMPT_S
        self.keep_within(deadline_s or math.inf)
        self._fitting = float(MOST_STATES_A_CALL)
        self._overran_at = math.inf
        self.allowed = min(2, calls)

    @property
    def size(self) -> int:
        return min(int(self._fitting), math.ceil(self.allowed / min(self._calls, _OVERLAPPING_CALLS)))

    def keep_within(self, deadline_s: float) -> None:
        """The cluster's own deadline is known only once a call has passed it."""
        self._prompt_s = min(self._prompt_s, deadline_s / 4)

    def answered(self, states: int, seconds: float, in_flight: int) -> None:
        """Over one round of calls, quick answers double the states in flight and late ones halve them."""
        self._fitting = min(self._fitting * _RECOVERY, MOST_STATES_A_CALL)
        if seconds >= self._prompt_s:
            self.allowed = max(1, self.allowed - math.ceil(states / 2))
        elif self.allowed < 2 * in_flight:  # Room that goes unused has not been shown to be there.
            quick = seconds < self._prompt_s * _QUICK_SHARE
            self.allowed += states if quick and self.allowed + states < self._overran_at * _SAFE_SHARE else 1

    def overran(self, states: int, in_flight: int) -> None:
        """That many met a full queue or passed a deadline. The way back up to there is slow."""
        self._overran_at = in_flight
        self.allowed = max(1, min(self.allowed, in_flight) - states)

    def refused(self, states: int) -> None:
        """A call was refused as a whole. If it had one state, that was the cause, and not the size of calls."""
        self._fitting = min(self._fitting, states // 2) if states > 1 else MOST_STATES_A_CALL
