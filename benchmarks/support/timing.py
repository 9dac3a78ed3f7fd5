"""One row of the side-by-side benchmark: what it asks for, and how either side is timed."""

import os
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from anyjev_core.reading.identity import Layout


@dataclass(frozen=True)
class Row:
    name: str
    rotations: Literal["auto", "all", 1] = "auto"
    layout: Layout = "state-first"
    in_batches: bool = False
    long: bool = False
    fp8: bool = False
    subset: tuple[Literal["runoff", "shortlist"], int] | None = None
    tools: bool = False
    """Each call has 40 options of its own."""
    grows: bool = False
    """Each state is the last with one more turn."""
    head: bool = False

    @property
    def overrides(self) -> dict[str, Any]:
        return {"rotations": self.rotations, **dict([self.subset] if self.subset else [])}

    @property
    def needs_encoder(self) -> bool:
        return self.head or "shortlist" in self.overrides

    def engine_args(self, given: dict[str, Any]) -> dict[str, Any]:
        return given | {"quantization": "fp8"} if self.fp8 else given


# The full read is first, since the others' choices are compared with it. The head is last, since it stays.
ROWS = {
    row.name: row
    for row in (
        Row("full-read", "all"),
        Row("one-read", 1),
        Row("certified"),
        Row("batches", in_batches=True),
        Row("options-first", layout="options-first", in_batches=True),
        Row("long-states", long=True),
        Row("runoff", subset=("runoff", 6)),
        Row("shortlist", subset=("shortlist", 4)),
        Row("40-tools", subset=("runoff", 6), tools=True),
        Row("conversation", 1, long=True, grows=True),
        Row("fp8", fp8=True),
        Row("head", in_batches=True, head=True),
    )
}


class Decision(NamedTuple):
    seconds: float
    rotations: int
    choice: str
    certified: bool


@dataclass(frozen=True)
class Timing:
    idle: list[Decision]
    loaded: list[Decision]
    seconds: float
    tokens: float
    gpu_busy: float | None


Ask = Callable[[Sequence[str]], list[Decision]]


def timed(alone: Ask, loaded: Ask, tokens: Callable[[], float], spare: Sequence[str], states: Sequence[str]) -> Timing:
    """The `spare` states go one at a time, and the first of them only warms up. Then `states` go together."""
    _, *idle = (alone([state])[0] for state in spare)
    before = tokens()
    with _gpu_samples() as busy:
        started = time.monotonic()
        decisions = loaded(states)
        seconds = time.monotonic() - started
    return Timing(idle, decisions, seconds, tokens() - before, sum(busy) / len(busy) if busy else None)


@contextmanager
def _gpu_samples() -> Iterator[list[float]]:
    """Afterwards, the list holds the share of the time in which the first GPU ran a kernel, ten times a second."""
    samples: list[float] = []
    if not shutil.which("nvidia-smi"):
        yield samples
        return
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    words = f"nvidia-smi --id={first} --query-gpu=utilization.gpu --format=csv,noheader,nounits -lms 100".split()
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as sampler:
        try:
            yield samples
        finally:
            sampler.terminate()
        samples += [int(line) / 100 for line in sampler.communicate()[0].splitlines() if line.strip().isdigit()]
