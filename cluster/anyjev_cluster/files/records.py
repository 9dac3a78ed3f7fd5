"""The records of a delimited file, one bad one apart from the next."""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

csv.field_size_limit(1 << 22)


class Record(NamedTuple):
    line: int
    """The first, if it has several."""
    values: list[str]
    problem: str | None = None

    @property
    def filled(self) -> int:
        return sum(bool(value.strip()) for value in self.values)


def records(lines: Iterable[tuple[int, str]], delimiter: str) -> Iterator[Record]:
    """A stray quote costs its own line, and the rest are read again."""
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
            if (values := _first_record(iter(next_line, None), delimiter)) is None:
                return
            yield Record(taken[0][0], values)
        except csv.Error:
            again.extendleft(reversed(taken[1:]))
            yield _mended(*taken[0], delimiter)


def _first_record(lines: Iterable[str], delimiter: str) -> list[str] | None:
    return next(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True), None)


def _mended(number: int, line: str, delimiter: str) -> Record:
    """A space after a closing quote is a harmless slip. Anything else is a problem."""
    try:
        return Record(number, _first_record([re.sub(f'" +(?=[{delimiter}]|$)', '"', line)], delimiter) or [])
    except csv.Error:
        return Record(number, line.rstrip("\n").split(delimiter), 'has a stray quote; inside quotes, write " as ""')
