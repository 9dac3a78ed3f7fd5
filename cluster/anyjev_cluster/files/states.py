"""A file of states: JSON Lines, or a table as a spreadsheet saves it."""

import json
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, dropwhile, islice
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from anyjev_cluster.files.records import Record, records
from anyjev_cluster.files.text import is_whole, open_text
from anyjev_cluster.terminal import say
from anyjev_core.errors import FormatError

STANDARD_INPUT = 0

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"  # for a table of one column, whose commas are text
_HEADER_WITHIN_LINES = 50
_UNDECODED = "has bytes that are not {encoding}; save the file as UTF-8, or give --encoding"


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

    def __init__(
        self,
        source: Path | int,
        name: str,
        state_column: str = "state",
        encoding: str | None = None,
        warn: Callable[[str], None] = lambda _: None,
    ) -> None:
        self.name = name
        self._warn = warn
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
        delimiter, header, below = self._header(head)
        width = max(i + 1 for cells in (header.values, *below) for i, cell in enumerate(cells) if cell.strip())
        self.columns = _column_names([cell.strip() for cell in header.values[:width]])
        rest = dropwhile(lambda record: record.line <= header.line, records(chain(head, lines), delimiter))
        return self._table_rows(rest, delimiter, header.values, self.columns)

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

    def _header(self, head: list[tuple[int, str]]) -> tuple[str, Record, list[list[str]]]:
        """The delimiter, the first record that names the state column, and the cells below it. Above it is a title."""
        wanted = folded(self._state_column)
        tables = {d: [r for r in records(head, d) if r.filled] for d in _NO_DELIMITER + _DELIMITERS}
        found = [(d, r) for d, table in tables.items() for r in table if wanted in map(folded, r.values)]
        # A title of one cell may be the same word.
        delimiter, header = min(found, key=lambda f: (f[1].filled == 1, f[1].line), default=("", None))
        above = [record for record in tables.get(delimiter, ()) if header and record.line < header.line]
        # Under a row as wide as itself, the word is a value and not a header.
        if header is None or any(record.filled >= header.filled > 1 for record in above):
            likeliest = max((record for table in tables.values() for record in table[:5]), key=lambda r: r.filled)
            raise FormatError(
                f"{self.name} has no column {self._state_column!r} in its header (line {likeliest.line}); give "
                f"--state-column with one of: {', '.join(cell.strip() for cell in likeliest.values)[:300]}"
            )
        below = [record for record in tables[delimiter] if record.line > header.line]
        if below and below[0].values != header.values and self._state_column in map(str.strip, below[0].values):
            raise FormatError(f"{self.name}: line {header.line} or {below[0].line} may be the header; remove the title")
        names = [cell.strip() for cell in header.values]
        if list(map(folded, names)).count(wanted) > 1 and names.count(self._state_column) != 1:
            raise FormatError(f"{self.name} has more than one column {self._state_column!r}; rename the others")
        if above:
            self._warn(f"{self.name}: the header is on line {header.line}, and what is above it is left out.")
        return delimiter, header, [record.values for record in below]

    def _table_rows(
        self, table: Iterable[Record], delimiter: str, header: list[str], columns: list[str]
    ) -> Iterator[Row]:
        state_column = _find(columns, self._state_column)
        for number, values, problem in table:
            stripped = [value.strip() for value in values]
            if not problem and (not any(stripped) or (len(columns) > 1 and values == header)):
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
            elif any(_holds_rows(value, delimiter, len(columns)) for value in values):
                self._warn(f"{self.name}, line {number}: a quoted cell seems to hold other rows; is a quote stray?")
            yield Row(number, cells, None if problem else state, problem)


def open_states(source: Path | int, state_column: str, encoding: str | None, name: str | None = None) -> StatesFile:
    states = StatesFile(source, name or str(source), state_column, encoding, warn=say)
    if encoding is None and not states.encoding.startswith("utf"):
        say(f"Reading {states.name} as {states.encoding}; if its letters come out wrong, give --encoding.")
    return states


def _holds_rows(cell: str, delimiter: str, width: int) -> bool:
    later = cell.split("\n")[1:]
    return width > 1 and bool(later) and all(line.count(delimiter) == width - 1 for line in later)


def _column_names(header: list[str]) -> list[str]:
    """Distinct names, so that no column is lost."""
    names: list[str] = []
    for position, name in enumerate(header, 1):
        names.append(name if name and name not in names else f"{name or 'column'} {position}")
    return names


def _find(names: Iterable[str], wanted: str) -> str | None:
    return wanted if wanted in names else next((name for name in names if folded(name) == folded(wanted)), None)
