"""Text for the person at the terminal: `show` is for results, and the rest goes to standard error."""

import sys
from typing import Never

from tqdm import tqdm


def printable(text: object) -> str:
    """Text with its control characters spelt out, so that it stays on its line and cannot steer a terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(text))


def say(message: object) -> None:
    print(("\r\x1b[K" if sys.stderr.isatty() else "") + printable(message), file=sys.stderr)  # over any bar


def show(*lines: str) -> None:
    for line in lines:
        print(printable(line), flush=True)


def progress(total: int | None, initial: int, unit: str) -> "tqdm[Never]":
    """A bar on a terminal, and a line now and then in a log."""
    if sys.stderr.isatty():
        return tqdm(total=total, initial=initial, unit=unit, delay=2)
    return tqdm(total=total, initial=initial, unit=unit, delay=15, mininterval=15, bar_format="{r_bar}\n")
