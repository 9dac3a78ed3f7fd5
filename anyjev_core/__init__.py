"""The method, and the typed questions, answers and errors. The names below are the public ones."""

from anyjev_core.answers import Answer, ChoiceAnswer, NoulAnswer, ScoreAnswer
from anyjev_core.errors import (
    AnyJevError,
    EngineError,
    InvalidRequestError,
    TooManyTokensError,
    UnavailableError,
    UnknownModelError,
)
from anyjev_core.questions import Choice, Noul, Question, Score

__all__ = [
    "Answer",
    "AnyJevError",
    "Choice",
    "ChoiceAnswer",
    "EngineError",
    "InvalidRequestError",
    "Noul",
    "NoulAnswer",
    "Question",
    "Score",
    "ScoreAnswer",
    "TooManyTokensError",
    "UnavailableError",
    "UnknownModelError",
]
