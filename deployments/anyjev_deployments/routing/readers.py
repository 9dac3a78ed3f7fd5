"""All that is read of a request's states for one question. Stages share what they both need."""

from collections.abc import Mapping, Sequence

from anyjev_core.heads import Head
from anyjev_core.stopping import ROTATIONS
from anyjev_deployments.routing.heads import Embedder, HeadReader
from anyjev_deployments.routing.loop import StepReader
from anyjev_deployments.routing.rotations import RotationReader
from anyjev_deployments.shards import Terms


class Readers:
    def __init__(self, rotations: RotationReader, embedder: Embedder, heads: Mapping[str, Head]) -> None:
        self.rotations, self.embedder, self.heads = rotations, embedder, heads
        self.by_stage: dict[str, StepReader] = {ROTATIONS: rotations}
        self.by_stage |= {name: HeadReader(head, rotations, embedder) for name, head in heads.items()}

    def part(self, states: Sequence[int], terms: Terms) -> "Readers":
        """Readers of these states alone, which go on from what has been read."""
        return Readers(self.rotations.part(states, terms), self.embedder.part(states, terms), self.heads)
