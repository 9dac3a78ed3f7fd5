"""Gates through the router, many times over, against a population that is large enough to be the truth.

At 100 runs, a procedure that is false in 15% of them fails this 19 times in 20.
"""

import numpy as np
import pytest
from scipy.stats import binom
from support.desk import Desk
from support.local import replaying
from support.synthetic import saved, simulated_trace

POPULATION = simulated_trace(20_000, signal=1.1, noise=0.3, yes_share=0.5)
ERROR = 0.2


def traffic(order, rng, rows):
    """Some rows as they come, and the weight of each state in the traffic that they are from."""
    weights = np.ones(len(POPULATION))
    if order == "repeated":
        weights[rng.choice(len(weights), 20)] = len(weights) * 0.15 / np.arange(1, 21)
    drawn = rng.choice(len(weights), rows, p=weights / weights.sum())
    return drawn[np.argsort(POPULATION.labels[drawn], kind="stable")] if order == "sorted" else drawn, weights


@pytest.mark.parametrize("order", ["shuffled", "sorted", "repeated"])
@pytest.mark.parametrize(
    ("source", "runs"),
    [("file", 20), ("feedback", 5), *(pytest.param(one, 100, marks=pytest.mark.long) for one in ("file", "feedback"))],
)
async def test_a_gate_is_false_no_more_often_than_it_promises(start_router, tmp_path, source, order, runs):
    model, errors = replaying(saved(POPULATION, tmp_path / "trace.npz")), []
    desk = Desk(await start_router(model=model, learning={"max_error": ERROR}), POPULATION)
    for seed in range(runs):
        rows, weights = traffic(order, np.random.default_rng(seed), 240 if order == "repeated" else 160)
        if source == "file":
            await desk.calibrate(rows, max_error=ERROR)
        else:
            await desk.tell(rows, every=80, sampled=True)
        _, accepted, error = await desk.truth(weights)
        errors += [error] if accepted else []
        await desk.service.catalogue.reset(POPULATION.key)
    false = np.sum(np.array(errors) > ERROR)
    print(f"{source}, {order}: {len(errors)} gates in {runs} runs, {false} false")
    assert false <= binom.isf(0.05, runs, 0.05)
    fewest = (0.15 if source == "file" else 0.1) * runs  # so that giving no gate does not pass
    assert len(errors) == 0 if (source, order) == ("feedback", "sorted") else len(errors) >= fewest
