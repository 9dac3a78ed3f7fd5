"""Plain-text tables."""

from collections.abc import Iterable, Sequence

from anyjev_cluster.terminal import printable


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> list[str]:
    cells = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def percent(share: float) -> str:
    return f"{100 * share:.3g}%"
