"""Labels a large table with Ray Data, through the application's handle. It needs `pip install 'ray[data]'`.

    python examples/label_table.py examples/tickets/tickets.csv labelled/

It joins the Ray cluster that `anyjev-cluster serve` runs, or the one in RAY_ADDRESS.
"""

import math
import sys
import time

import ray
from ray import serve

from anyjev_core import OverloadedError

QUESTIONS = {"money": {"type": "noul", "instructions": "Is this about money?"}}


class Labeller:
    """One actor of the pool. Each batch of rows is one call, which gives way to live traffic."""

    def __init__(self):
        self.app = serve.get_app_handle("anyjev")

    def results(self, states):
        # A table may be sorted, so it is sent as a stream, from which the question does not learn.
        body = {"model": "jev-latest", "states": states, "questions": QUESTIONS, "x_anyjev": {"source": "stream"}}
        while True:
            try:
                return self.app.decide_batch.remote(body).result()["results"]
            except OverloadedError:
                time.sleep(1)

    def __call__(self, batch):
        results = self.results(list(map(str, batch["state"])))
        return batch | {
            "about_money": [math.nan if "error" in r else r["answers"]["money"]["noul"] for r in results],
            "error": [r["error"]["message"] if "error" in r else "" for r in results],
        }


if __name__ == "__main__":
    source, destination = sys.argv[1:]
    ray.init(address="auto")
    # The actors only wait, so they reserve no CPU.
    pool = ray.data.ActorPoolStrategy(size=2)
    ray.data.read_csv(source).map_batches(Labeller, batch_size=64, compute=pool, num_cpus=0).write_csv(destination)
