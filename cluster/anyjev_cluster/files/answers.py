"""The output of `decide`: each input row with its answers, as JSON Lines or a table."""

import csv
import io
import json
import re
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

from anyjev_core.answers import Answer, ChoiceAnswer, NoulAnswer
from anyjev_core.canonical import NOUL_OPTIONS
from anyjev_core.messages import DecideResponse

ERROR = "anyjev_error"
_FIELDS = ("answer", "probability", "accept", "mass", "rotations", "profile")
_NEGATIVE_NUMBER = re.compile(r"-\d+([.,]\d+)?")


class JsonLinesAnswers:
    header = ""

    def row(self, cells: Mapping[str, Any], outcome: DecideResponse | str) -> str:
        record = {_own(name, ("answers", ERROR), cells): value for name, value in cells.items()}
        if isinstance(outcome, str):
            record[ERROR] = outcome
        else:
            record["answers"] = outcome.model_dump(mode="json")["answers"]
        return json.dumps(record, ensure_ascii=False) + "\n"


class TableAnswers:
    def __init__(self, columns: Sequence[str], question_ids: Iterable[str], delimiter: str) -> None:
        self._columns = columns
        self._delimiter = delimiter
        self._added = [f"{name}_{field}" for name in question_ids for field in _FIELDS]
        ours = [*self._added, ERROR]
        self.header = self._line([*(_own(name, ours, columns) for name in columns), *ours])

    def row(self, cells: Mapping[str, Any], outcome: DecideResponse | str) -> str:
        kept = [cells.get(name) for name in self._columns]
        if isinstance(outcome, str):
            return self._line([*kept, *[None] * len(self._added), outcome])
        return self._line([*kept, *(cell for answer in outcome.answers.values() for cell in _cells(answer)), None])

    def _line(self, values: Iterable[Any]) -> str:
        line = io.StringIO()
        csv.writer(line, delimiter=self._delimiter).writerow(map(_as_text, values))
        return line.getvalue()


def chosen_option(answer: Answer) -> str:
    """By its canonical name. A noul with a miss gate is a yes wherever the gate flags it."""
    if isinstance(answer, NoulAnswer):
        return NOUL_OPTIONS[answer.noul > 0.5 if answer.x_anyjev.flag is None else answer.x_anyjev.flag]
    if isinstance(answer, ChoiceAnswer):
        return answer.choice
    return max(answer.probabilities, key=answer.probabilities.__getitem__)


def _cells(answer: Answer) -> tuple[Any, ...]:
    """In the order of `_FIELDS`. The probability is always that of the answer beside it."""
    option, how = chosen_option(answer), answer.x_anyjev
    if isinstance(answer, NoulAnswer):
        value, probability = ("yes", answer.noul) if option == "true" else ("no", 1 - answer.noul)
    else:
        value = option if isinstance(answer, ChoiceAnswer) else answer.legend[option]
        probability = answer.probabilities[option]
    return value, round(probability, 6), how.accept, round(how.answer_mass, 4), how.rotations_read, how.profile


def _own(name: str, ours: Container[str], theirs: Container[str]) -> str:
    """An input column's name, moved aside if one of ours has it."""
    if name in ours:
        while name in ours or name in theirs:
            name = f"input_{name}"
    return name


def _as_text(value: Any) -> str:
    """A leading apostrophe keeps a spreadsheet from running a cell as a formula."""
    if not isinstance(value, str):
        return "" if value is None else json.dumps(value, ensure_ascii=False)
    runs = value.lstrip().startswith(("=", "+", "-", "@")) and not _NEGATIVE_NUMBER.fullmatch(value)
    return f"'{value}" if runs else value
