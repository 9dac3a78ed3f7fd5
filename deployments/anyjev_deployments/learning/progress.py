"""What the store keeps about a question besides its profile: the running record, and the samples."""

import uuid
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from pydantic import ConfigDict, ValidationError

from anyjev_core.drift import weigh
from anyjev_core.errors import FormatError
from anyjev_core.identity import Layout, ModelIdentity
from anyjev_core.learning import run_of
from anyjev_core.messages import Activity
from anyjev_core.profile import Profile
from anyjev_core.questions import Question
from anyjev_core.readout import Floats
from anyjev_deployments.store.base import Entry

_REMEMBERED_BATCHES = 32


class Sample(NamedTuple):
    run: int
    state_digest: str
    packed: bytes


class Audit(NamedTuple):
    run: int
    disagreed: bool


@dataclass(slots=True)
class Batch:
    """What one router has seen of one question since it last told the store."""

    identity: ModelIdentity
    question: Question
    rotations: tuple[int, ...]
    opened_at: float
    decisions: int = 0
    rotations_read: int = 0
    samples: list[Sample] = field(default_factory=list)
    audits: list[Audit] = field(default_factory=list)
    id: str = field(default_factory=lambda: uuid.uuid4().hex[:12])


class Progress(Activity):
    model_config = ConfigDict(frozen=True, extra="forbid")

    format: Literal[1] = 1
    identity: ModelIdentity
    question: Question
    run: int = 0
    batches: tuple[str, ...] = ()
    """The latest that were added, so that one whose reply was lost is not added again."""

    def following(self, profile: Profile | None) -> "Progress":
        """With the audit record cleared if it belongs to an earlier run."""
        if self.run == (run := run_of(profile)):
            return self
        revocations = self.revocations + (run > 0)
        update = {"run": run, "audits": 0, "disagreements": 0, "evidence": 0.0, "revocations": revocations}
        return self.model_copy(update=update)

    def adding(self, batch: Batch, profile: Profile | None) -> "Progress":
        evidence, outcomes = self.evidence, []
        if profile and profile.certificate:
            outcomes = [audit.disagreed for audit in batch.audits if audit.run == self.run]
            for disagreed in outcomes:
                evidence = weigh(evidence, disagreed, profile.certificate.epsilon)
        update = {
            "decisions": self.decisions + batch.decisions,
            "rotations_read": self.rotations_read + batch.rotations_read,
            "audits": self.audits + len(outcomes),
            "disagreements": self.disagreements + sum(outcomes),
            "evidence": evidence,
            "batches": (*self.batches, batch.id)[-_REMEMBERED_BATCHES:],
        }
        return self.model_copy(update=update)


def stored_progress(entry: Entry) -> Progress | None:
    try:
        return None if entry.progress is None else Progress.model_validate_json(entry.progress)
    except ValidationError:
        raise FormatError("the learning record is damaged, or is from a later release") from None


def pack_sample(logprobs: Floats, layout: Layout) -> bytes:
    return _sample_header(layout) + logprobs.astype("<f4").tobytes()


def unpack_samples(packed: list[bytes], layout: Layout, rotations: int, options: int) -> Floats:
    """[samples, rotations, options]"""
    header = _sample_header(layout)
    if not all(one.startswith(header) and len(one) == len(header) + 4 * rotations * options for one in packed):
        raise FormatError("a sample is damaged, is for another layout, or is from a later release")
    values = np.frombuffer(b"".join(one[len(header) :] for one in packed), "<f4")
    return values.reshape(len(packed), rotations, options)


def _sample_header(layout: Layout) -> bytes:
    return f"1:{layout}:".encode()  # the format, then the layout
