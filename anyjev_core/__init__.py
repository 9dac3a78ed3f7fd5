"""The method, and the typed questions, answers and errors. The names below are the public ones."""

from anyjev_core.answers import Answer, ChoiceAnswer, NoulAnswer, ScoreAnswer
from anyjev_core.errors import (
    AnyJevError,
    AuthenticationError,
    DeadlineError,
    EngineError,
    InvalidRequestError,
    OverloadedError,
    TooLargeError,
    TooManyTokensError,
    UnavailableError,
    UnknownModelError,
)
from anyjev_core.messages import DecideResponse
from anyjev_core.questions import Choice, Noul, Question, Score

__all__ = [
    "Answer",
    "AnyJevError",
    "AuthenticationError",
    "Choice",
    "ChoiceAnswer",
    "DeadlineError",
    "DecideResponse",
    "EngineError",
    "InvalidRequestError",
    "Noul",
    "NoulAnswer",
    "OverloadedError",
    "Question",
    "Score",
    "ScoreAnswer",
    "TooLargeError",
    "TooManyTokensError",
    "UnavailableError",
    "UnknownModelError",
]
