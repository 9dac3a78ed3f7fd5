"""Labels a large table with Ray Data. It needs `pip install 'ray[data]'`.

    python examples/label_table.py examples/tickets/tickets.csv labelled/

It joins the Ray cluster that `anyjev-cluster serve` runs, or the one in RAY_ADDRESS.
"""

import sys

import ray

from anyjev_cluster import Labeller
from anyjev_core import Noul

source, destination = sys.argv[1:]
ray.init(address="auto")
ray.data.read_csv(source).map_batches(
    Labeller,
    fn_constructor_args=[{"money": Noul(instructions="Is this about money?")}],
    batch_format="pyarrow",
    batch_size=256,
    compute=ray.data.ActorPoolStrategy(size=2),
    num_cpus=0,  # The actors only wait.
).write_csv(destination)
