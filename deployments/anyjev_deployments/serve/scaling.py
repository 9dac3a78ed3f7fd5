"""How many replicas a model should have. Serve calls this in its controller."""

import math
from typing import Any

from ray.serve.config import AutoscalingContext

OUTSTANDING_TOKENS = "outstanding_tokens"


class TokenPolicy:
    """One replica for each `target` tokens of work that has been asked for and not yet done.

    Serve's own policy counts calls, and a router keeps only a few on each replica however much is waiting.
    """

    def __init__(self, target: float) -> None:
        self._target = target

    def __call__(self, context: AutoscalingContext) -> tuple[int, dict[str, Any]]:
        tokens = sum((context.aggregated_metrics or {}).get(OUTSTANDING_TOKENS, {}).values())
        # A short call can come and go between two samples of the tokens, but Serve has counted it.
        return max(math.ceil(tokens / self._target), int(context.total_num_requests > 0)), {}
