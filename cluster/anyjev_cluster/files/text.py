"""From a file's bytes to its text, and writing a file without losing the old one."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import charset_normalizer

from anyjev_core.errors import FormatError

_HEAD_BYTES = 1 << 20
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


def open_text(source: Path | int, name: str, encoding: str | None = None) -> io.TextIOWrapper:
    """Any line ending reads as a line feed. A byte that does not decode becomes a lone surrogate, so that it
    spoils only its own row."""
    file = io.BufferedReader(io.FileIO(source, closefd=isinstance(source, Path)), _HEAD_BYTES)
    if encoding is None:
        head = file.peek()
        if (line_end := head.rfind(b"\n")) > 4000:
            head = head[: line_end + line_end % 2]  # not in the middle of a character, in any of the encodings
        match = charset_normalizer.from_bytes(head, cp_isolation=_ENCODINGS, threshold=1, preemptive_behaviour=False)
        best = next((found for found in match if "utf_8" in found.could_be_from_charset), match.best())
        if best is None or head.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
            file.close()
            raise FormatError(f"{name} is not text in a known encoding; save it as CSV in UTF-8, or give --encoding")
        encoding = "utf_8_sig" if best.bom and best.encoding == "utf_8" else best.encoding
    return io.TextIOWrapper(file, encoding, errors="surrogateescape")


def is_whole(text: str) -> bool:
    """False if `open_text` met a byte that it could not decode."""
    return text.isascii() or not any("\ud800" <= character <= "\udfff" for character in text)


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once it is complete."""
    if path.exists() and not path.is_file():  # such as /dev/stdout
        with path.open("wb") as device:
            yield device
        return
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def check_output(path: Path, *inputs: Path | None) -> None:
    """Fail before the work, not after it."""
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise FormatError(f"cannot write {path}: it is a folder, or its folder is missing or read-only")
    if path.exists() and any(source and source.exists() and path.samefile(source) for source in inputs):
        raise FormatError(f"{path} is also an input; choose another name for the output")
