"""The bodies of requests and responses."""

from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    SkipValidation,
    StrictBool,
    StrictInt,
    ValidatorFunctionWrapHandler,
    field_validator,
)

from anyjev_core.answers import Answer, ChoiceAnswer, NoulAnswer, Record, ScoreAnswer
from anyjev_core.errors import AnyJevError, InvalidRequestError, Problem
from anyjev_core.heads import EncoderIdentity
from anyjev_core.identity import Layout, ModelIdentity
from anyjev_core.labels import Label
from anyjev_core.live import Live
from anyjev_core.matrices import Matrix
from anyjev_core.prior import PriorStrength
from anyjev_core.profile import Profile
from anyjev_core.profile_v1 import ProfileV1
from anyjev_core.questions import Content, Question, StoredQuestion

DEFAULT_MODEL_NAME = "jev-latest"

ModelName = Annotated[str, Field(examples=[DEFAULT_MODEL_NAME])]
Priority = Literal["live", "batch"]
Source = Literal["traffic", "stream", "covered"]
"""Where states come from. `traffic` teaches its question, and its mix of choices is watched. A `stream` is in an
order of somebody's choosing: it is watched apart, and does not teach. States are `covered` once a random sample of
them has been sent as traffic and answered under the bound: they neither teach nor are watched."""

_OVERRIDE_FORMS = {
    "rotations": 'must be "auto", "all" or a whole number from 1',
    "prior_strength": 'must be "auto" or a number from 0 to 2',
    "priority": 'must be "live" or "batch"',
    "deadline_s": "must be a number of seconds above 0",
    "source": 'must be "traffic", "stream" or "covered"',
}


class Overrides(BaseModel):
    """How a caller wants a request treated. No certificate covers its own `rotations` or `prior_strength`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    rotations: Literal["auto", "all"] | Annotated[int, Field(ge=1, strict=True)] = "auto"
    prior_strength: PriorStrength = "auto"
    priority: Priority | None = None
    """By default `live` for one state, and `batch` for many."""
    deadline_s: Annotated[float, Field(gt=0, strict=True, allow_inf_nan=False)] | None = None
    source: Source = "traffic"

    @field_validator("*", mode="wrap")
    @classmethod
    def _one_error(cls, value: Any, validate: ValidatorFunctionWrapHandler, info: Any) -> Any:
        try:
            return validate(value)
        except ValueError:
            raise ValueError(_OVERRIDE_FORMS[info.field_name]) from None


class Asking(BaseModel):
    model_config = ConfigDict(frozen=True)

    model: ModelName
    questions: dict[Annotated[str, Field(min_length=1)], Question] = Field(min_length=1, fail_fast=True)
    x_anyjev: Overrides | None = None


class DecideRequest(Asking):
    state: Content


class BatchRequest(Asking):
    states: list[SkipValidation[Content]]
    """Each is checked by itself, so that a bad one fails alone."""


class FeedbackRequest(DecideRequest):
    labels: dict[str, StrictBool | StrictInt | str] = Field(min_length=1, fail_fast=True)
    """By a question's id: a choice's option, a noul's true or false, or a score's level, counted from 0."""
    sampled: StrictBool = False
    """The decision was drawn at random, whatever its answer. Only such labels certify anything."""


class FeedbackResponse(Record):
    keys: dict[str, str]
    """By a question's id, its profile key."""


class LabelPage(Record):
    labels: list[Label] = Field(fail_fast=True)
    next: str | None = None
    """Pass it as `after` for the next page."""


class Usage(Record):
    input_tokens: int
    """The state once, and each question once."""
    output_tokens: int = 0


class Cost(Record):
    computed_tokens: int
    """What the model ran for the rotations that were used, after all sharing and caching."""
    warnings: list[str] = []
    """What is probably a slip in the questions, though they were answered."""


class DecideResponse(Record):
    model: str
    answers: dict[str, Answer]
    usage: Usage
    x_anyjev: Cost

    @property
    def choices(self) -> dict[str, ChoiceAnswer]:
        return {name: answer for name, answer in self.answers.items() if answer.type == "choice"}

    @property
    def nouls(self) -> dict[str, NoulAnswer]:
        return {name: answer for name, answer in self.answers.items() if answer.type == "noul"}

    @property
    def scores(self) -> dict[str, ScoreAnswer]:
        return {name: answer for name, answer in self.answers.items() if answer.type == "score"}


class StateError(Record):
    """What a single call for the state would have been refused with."""

    status: int
    error_type: str
    message: str
    problems: list[Problem] = []


class FailedState(Record):
    error: StateError

    @classmethod
    def of(cls, error: AnyJevError) -> "FailedState":
        problems = error.problems if isinstance(error, InvalidRequestError) else []
        return cls(
            error=StateError(status=error.status, error_type=error.error_type, message=str(error), problems=problems)
        )


class BatchResponse(Record):
    results: list[DecideResponse | FailedState]


class TraceRequest(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    model: ModelName = DEFAULT_MODEL_NAME
    states: list[Content] = Field(fail_fast=True)
    """May be empty, to learn the profile key alone."""
    question: Question
    layout: Layout | None = None
    """By default, the one in which the question is served."""
    prompt_version: int | None = Field(default=None, strict=True, exclude_if=lambda version: version is None)
    """Likewise."""
    sort: bool = Field(default=True, strict=True)
    rotations: int | None = Field(default=None, ge=0, strict=True, exclude_if=lambda count: count is None)
    """Read only the first so many."""
    embeddings: bool = Field(default=False, strict=True, exclude_if=lambda wanted: not wanted)
    """Embed the states too, if the cluster has an encoder. With no states, embed the options."""


class TraceResponse(Record):
    profile_key: str
    identity: ModelIdentity
    layout: Layout
    prior_strength: PriorStrength
    """The cluster's setting."""
    options: list[str]
    rotations: list[int]
    logprobs: list[list[list[float]]]
    """[states, rotations, options]"""
    computed_tokens: list[list[int]]
    """[states, rotations]"""
    encoder: EncoderIdentity | None = None
    embeddings: Matrix | None = None
    embedded_tokens: list[int] = []


class PublishRequest(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    profile: Profile
    """Of any format so far."""
    replaces: int | None = Field(default=None, strict=True)
    """The version that the publisher last saw, or null if it saw none."""


class RollbackRequest(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    to: int | None = Field(default=None, strict=True)
    """By default, the version before the current one."""


class FreezeRequest(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    frozen: bool = Field(strict=True)


class Activity(Record):
    """What the routers have seen of a question while learning was on."""

    decisions: int = 0
    rotations_read: int = 0
    audits: int = 0
    """Of the shortcut since it last became active, as are `disagreements` and `evidence`."""
    disagreements: int = 0
    evidence: float = 0.0
    revocations: int = 0
    """How often traffic has suspended the shortcut."""
    live: Live | None = None
    refit: str | None = None
    """What came of the latest fit to its labels, in words."""


Stage = Literal["uncalibrated", "fitted", "certified", "revoked", "unreadable"]
"""`revoked` is a profile whose shortcut is suspended."""


class ProfileEntry(Record):
    """One stored record. If it cannot be read, `profile` is null and `error` says why."""

    key: str
    stage: Stage
    model: str | None = None
    question: StoredQuestion | None = None
    frozen: bool = False
    samples: int = 0
    samples_needed: int | None = None
    """For learning's next step."""
    labels: int = 0
    activity: Activity | None = None
    version: int | None = None
    profile: ProfileV1 | None = None
    """As far as format 1 can show it."""
    full_profile: Profile | None = None
    error: str | None = None
    served: bool | None = None
    """Whether a model of this cluster, as it now runs, would use the profile. Null if that is not known."""

    @property
    def whole_profile(self) -> Profile | None:
        """Also from a cluster that knows only format 1."""
        return self.full_profile or (Profile.model_validate(self.profile.model_dump()) if self.profile else None)


class ProfileVersion(Record):
    version: int
    current: bool
    published_at: float | None
    """Seconds since 1970. Null if a release that kept no history published it."""
    profile: Profile | None = None
    error: str | None = None


class ProfileHistory(Record):
    versions: list[ProfileVersion]
    """Newest first."""


class ProfileList(Record):
    profiles: list[ProfileEntry]
    next: str | None = None
    """Pass it as `after` for the next page."""
