"""A file of states: JSON Lines, or a table as a spreadsheet saves it."""

import csv
import json
import unicodedata
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from anyjev_cluster.files.text import is_whole, open_text
from anyjev_cluster.terminal import say
from anyjev_core.errors import FormatError

STANDARD_INPUT = 0

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # for a table of one column, whose commas are text
_HEADER_WITHIN_LINES = 50
_UNDECODED = "has bytes that are not {encoding}; save the file as UTF-8, or give --encoding"

csv.field_size_limit(1 << 22)


def folded(text: str) -> str:
    """A header or a label without its case and stray spaces."""
    return " ".join(unicodedata.normalize("NFKC", text).replace("\ufeff", "").casefold().split())


@dataclass(frozen=True, slots=True)
class Row:
    line: int
    cells: dict[str, Any]
    state: Any = None
    problem: str | None = None
    """Why the row has no state."""

    def cell(self, name: str) -> Any:
        return self.cells[column] if (column := _find(self.cells, name)) is not None else None


class StatesFile:
    """Reads once from start to end, in flat memory. A bad row comes out with its problem, and spoils no other."""

    def __init__(self, source: Path | int, name: str, state_column: str = "state", encoding: str | None = None) -> None:
        self.name = name
        self._state_column = state_column
        self._file = open_text(source, name, encoding)
        self.encoding = self._file.encoding
        self.columns: list[str] | None = None
        """A table's; None for JSON Lines."""
        try:
            self._rows = self._start(Path(name).suffix.lower())
        except BaseException:
            self._file.close()
            raise

    def __iter__(self) -> Iterator[Row]:
        with self._file:
            yield from self._rows

    def _lines(self) -> Iterator[tuple[int, str]]:
        try:
            for number, line in enumerate(self._file, 1):
                yield number, line.removeprefix("\ufeff")
        except UnicodeError:
            raise FormatError(f"{self.name} {_UNDECODED.format(encoding=self.encoding)}") from None

    def _start(self, suffix: str) -> Iterator[Row]:
        lines = self._lines()
        first = next((numbered for numbered in lines if numbered[1].strip()), None)
        if first is None:
            raise FormatError(f"{self.name} is empty")
        opening = first[1].strip()
        is_table = suffix in (".csv", ".tsv")
        if not is_table and (opening == "{" or opening.startswith("[")):
            raise FormatError(f"{self.name} is one JSON document; write one object on each line (JSON Lines)")
        if not is_table and (suffix in (".jsonl", ".ndjson") or opening.startswith("{")):
            return (self._json_row(number, line) for number, line in chain([first], lines) if line.strip())
        head = [first, *islice(lines, _HEADER_WITHIN_LINES)]
        index, delimiter, header = self._header([line for _, line in head])
        self.columns = _column_names(header)
        return self._table_rows(chain(head[index + 1 :], lines), delimiter, header, self.columns)

    def _json_row(self, number: int, line: str) -> Row:
        if not is_whole(line):
            return Row(number, {}, problem=_UNDECODED.format(encoding=self.encoding))
        try:
            cells = from_json(line, allow_inf_nan=True)
        except ValueError as error:
            return Row(number, {}, problem=f"is not JSON: {str(error).replace('line 1 ', '')}")
        if not isinstance(cells, dict):
            return Row(number, {}, problem="is not a JSON object")
        state = Row(number, cells).cell(self._state_column)
        if isinstance(state, str | dict | list):
            return Row(number, cells, state)
        found = "has no" if state is None else f"has {json.dumps(state)}, which is not text, as its"
        return Row(number, cells, problem=f"{found} {self._state_column!r} (--state-column names the field)")

    def _header(self, lines: list[str]) -> tuple[int, str, list[str]]:
        """The widest of the first lines that name the state column. Anything above it is a title."""
        wanted = folded(self._state_column)
        splits = [
            (
                index,
                delimiter,
                [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])],
            )
            for index, line in enumerate(lines)
            for delimiter in _NO_DELIMITER + _DELIMITERS
        ]
        if not (found := [split for split in splits if wanted in map(folded, split[2])]):
            likeliest = max(splits[:25], key=lambda split: sum(map(bool, split[2])))[2]
            raise FormatError(
                f"{self.name} has no column {self._state_column!r}; give --state-column with one of: "
                + ", ".join(filter(None, likeliest))[:300]
            )
        # Below a real header, a row may happen to hold the same word.
        index, delimiter, header = max(found, key=lambda split: sum(map(bool, split[2])) > 1)
        if list(map(folded, header)).count(wanted) > 1 and header.count(self._state_column) != 1:
            raise FormatError(f"{self.name} has more than one column {self._state_column!r}; rename the others")
        return index, delimiter, header

    def _table_rows(
        self, lines: Iterable[tuple[int, str]], delimiter: str, header: list[str], columns: list[str]
    ) -> Iterator[Row]:
        state_column = _find(columns, self._state_column)
        for number, values, problem in _records(lines, delimiter):
            stripped = [value.strip() for value in values]
            if not problem and (not any(stripped) or (len(columns) > 1 and stripped == header)):
                continue
            cells = dict.fromkeys(columns, "") | dict(zip(columns, values, strict=False))
            state = cells[state_column or ""].strip()
            if not is_whole("".join(values)):
                problem = _UNDECODED.format(encoding=self.encoding)
                cells = {name: value.encode(errors="replace").decode() for name, value in cells.items()}
            elif any(stripped[len(columns) :]):
                problem = f"has {len(values)} cells under {len(columns)} headers; quote text that holds {delimiter!r}"
            elif not problem and not state:
                problem = f"has nothing under {state_column!r}"
            yield Row(number, cells, None if problem else state, problem)


def open_states(source: Path | int, state_column: str, encoding: str | None, name: str | None = None) -> StatesFile:
    states = StatesFile(source, name or str(source), state_column, encoding)
    if encoding is None and not states.encoding.startswith("utf"):
        say(f"Reading {states.name} as {states.encoding}; if its letters come out wrong, give --encoding.")
    return states


def _records(lines: Iterable[tuple[int, str]], delimiter: str) -> Iterator[tuple[int, list[str], str | None]]:
    """Each record with its first line. A stray quote costs its own line, and the rest are read again."""
    source = iter(lines)
    again: deque[tuple[int, str]] = deque()
    taken: list[tuple[int, str]] = []

    def next_line() -> str | None:
        if numbered := again.popleft() if again else next(source, None):
            taken.append(numbered)
        return numbered[1] if numbered else None

    while True:
        taken.clear()
        try:
            reader = csv.reader(iter(next_line, None), delimiter=delimiter, skipinitialspace=True, strict=True)
            if (values := next(reader, None)) is None:
                return
            yield taken[0][0], values, None
        except csv.Error:
            again.extendleft(reversed(taken[1:]))
            number, line = taken[0]
            yield (
                number,
                line.rstrip("\n").split(delimiter),
                'has a stray quote; inside quotes, write " as ""',
            )


def _column_names(header: list[str]) -> list[str]:
    """Distinct names, so that no column is lost, without the empty ones that a spreadsheet leaves at the end."""
    names: list[str] = []
    for position, name in enumerate(header[: max(i for i, name in enumerate(header) if name) + 1], 1):
        names.append(name if name and name not in names else f"{name or 'column'} {position}")
    return names


def _find(names: Iterable[str], wanted: str) -> str | None:
    return wanted if wanted in names else next((name for name in names if folded(name) == folded(wanted)), None)
