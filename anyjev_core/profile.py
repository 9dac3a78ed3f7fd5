"""What is known about one question on one model."""

import hashlib
import json
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from anyjev_core.canonical import canonical
from anyjev_core.certificate import Certificate
from anyjev_core.errors import FormatError, describe, problems_of
from anyjev_core.gates import ErrorGate, MissGate
from anyjev_core.identity import DEFAULT_LAYOUT, Layout, ModelIdentity, profile_key
from anyjev_core.prior import Alpha, PriorStrength
from anyjev_core.questions import Question
from anyjev_core.rotations import reading_order
from anyjev_core.stages import Plan
from anyjev_core.stopping import DEFAULT_RULE, Rotations, Rule, score_shifts

PROFILE_FORMAT = 1


class _Part(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class LabelFit(_Part):
    """What labels taught about the probabilities of one exact way of reading."""

    basis: str
    """`Profile.basis` at the time."""
    temperature: float | None = Field(default=None, ge=1e-3)
    error_gate: ErrorGate | None = None
    miss_gate: MissGate | None = None


class Learned(_Part):
    """How far a profile that came from live traffic has got."""

    run: int
    fitted: bool
    looks: int = Field(default=0, ge=0, le=32)
    settings: str = ""


class Profile(_Part):
    """An immutable record. A change is a new version, and the store numbers the versions."""

    format: Literal[1] = 1
    key: str
    version: int | None = None
    identity: ModelIdentity
    question: Question
    rotations: tuple[int, ...] = Field(min_length=1)
    """The full read, in reading order."""
    layout: Layout = DEFAULT_LAYOUT
    prior: tuple[Annotated[float, Field(gt=0, le=1)], ...]
    alpha: Alpha
    alpha_source: Literal["auto", "fixed", "labels"]
    offsets: tuple[tuple[Annotated[float, Field(ge=-1000, le=1000)], ...], ...] | None = None
    """A row for each of `rotations`."""
    rule: Rule = DEFAULT_RULE
    threshold: float | None = Field(default=None, gt=0)
    certificate: Certificate | None = None
    label_fit: LabelFit | None = None
    witnesses: str = ""
    """Short hashes of the states that calibrated it, by which `eval` knows them again, with spaces between."""
    learned: Learned | None = None
    """None if a person published it."""
    withdrawn: "Profile | None" = None
    """A person's profile that drift revoked. It is kept, and not applied."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        question = canonical(self.question)
        count = len(question.options)
        if count < 2 or self.rotations != reading_order(count)[: len(self.rotations)]:
            raise ValueError("rotations is not a full read of the question")
        if self.key != profile_key(self.identity, question, self.rotations):
            raise ValueError("key does not match the identity, question and rotations")
        if len(self.prior) != count:
            raise ValueError(f"prior must have {count} entries, one for each option")
        if self.offsets is not None and list(map(len, self.offsets)) != [count] * len(self.rotations):
            raise ValueError(f"offsets must be {len(self.rotations)} rows of {count}")
        if (self.threshold is None) != (self.certificate is None):
            raise ValueError("a threshold and its certificate come together")
        if self.threshold is not None and question.kind != "choice":
            raise ValueError("only a choice may stop early")
        if self.label_fit and self.label_fit.basis != self.basis():
            raise ValueError("label_fit belongs to another prior, alpha, layout or threshold; remove it or calibrate")
        if self.label_fit and self.label_fit.miss_gate and question.kind != "noul":
            raise ValueError("only a noul has a miss gate")
        return self

    def basis(self) -> str:
        """A hash of all that shapes the scores."""
        parts = [self.key, self.layout, self.prior, self.alpha, self.offsets, self.rule, self.threshold]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:16]

    @property
    def temperature(self) -> float:
        return (self.label_fit and self.label_fit.temperature) or 1.0

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        try:
            fields = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise FormatError(f"not a profile: it is not JSON ({error})") from None
        if not isinstance(fields, dict) or "format" not in fields:
            raise FormatError("not a profile: it has no format number")
        if fields["format"] != PROFILE_FORMAT:
            raise FormatError(
                f"the profile has format {fields['format']!r} and this release reads format "
                f"{PROFILE_FORMAT}; upgrade anyjev-cluster"
            )
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise FormatError(f"not a valid profile: {describe(problems_of(error))}") from None

    def to_stored(self) -> bytes:
        """The store keeps the version beside the record."""
        return self.model_dump_json(exclude={"version"}).encode()

    def under(self, setting: PriorStrength) -> Self:
        """The profile as a cluster with this `prior_strength` applies it.

        A number replaces an automatic exponent, though not one that a person or labels chose. Nothing that was
        fitted under the old one still holds.
        """
        if setting in ("auto", self.alpha) or self.alpha_source != "auto":
            return self
        return self.model_copy(update={"alpha": setting, "threshold": None, "certificate": None, "label_fit": None})

    def plan(self) -> Plan:
        """Stops early if there is a certificate, and is the full read otherwise."""
        offsets = None if self.offsets is None else np.array(self.offsets)
        shifts = score_shifts(len(self.rotations), self.alpha * np.log(self.prior), offsets)
        return Plan((Rotations(shifts, self.rule),), self.threshold)

    def fixed_plan(self, count: int | None = None, alpha: float | None = None) -> Plan:
        """Reads the first `count` rotations, or all, and divides the prior out."""
        rotations = self.rotations[:count]
        log_prior = (self.alpha if alpha is None else alpha) * np.log(self.prior)
        return Plan((Rotations(score_shifts(len(rotations), log_prior)),))
