"""Labels a large table with Ray Data, through the application's handle. It needs `pip install 'ray[data]'`.

    python examples/label_table.py examples/tickets/tickets.csv labelled/

It joins the Ray cluster that `anyjev-cluster serve` runs, or the one in RAY_ADDRESS.
"""

import sys
import time

import ray
from ray import serve

from anyjev_core import OverloadedError

QUESTIONS = {"money": {"type": "noul", "instructions": "Is this about money?"}}


class Labeller:
    """One actor of the pool. A batch's rows are all in flight at once, so the router can coalesce them."""

    def __init__(self):
        self.app = serve.get_app_handle("anyjev")

    def ask(self, state):
        return self.app.decide.remote({"model": "jev-latest", "state": state, "questions": QUESTIONS})

    def answer(self, state, response):
        while True:
            try:
                return response.result()["answers"]["money"]["noul"]
            except OverloadedError:
                time.sleep(1)
                response = self.ask(state)

    def __call__(self, batch):
        asked = [(str(state), self.ask(str(state))) for state in batch["state"]]
        return batch | {"about_money": [self.answer(*pair) for pair in asked]}


if __name__ == "__main__":
    source, destination = sys.argv[1:]
    ray.init(address="auto")
    # The actors only wait, so they reserve no CPU.
    pool = ray.data.ActorPoolStrategy(size=2)
    ray.data.read_csv(source).map_batches(Labeller, batch_size=64, compute=pool, num_cpus=0).write_csv(destination)
