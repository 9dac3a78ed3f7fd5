"""An output file that a run can go on with, however the last one ended."""

import os
import time
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from anyjev_cluster.files.text import replacing
from anyjev_cluster.terminal import say

_CHECKPOINT_EVERY_S = 1.0


class Checkpoint(BaseModel):
    format: Literal[1] = 1
    job: str
    """A hash of the input and of every choice that shapes the output."""
    size: int = 0
    rows: int = 0
    failed: int = 0
    labelled: int = 0
    right: int = 0


class ResumableOutput:
    """A checkpoint beside the file says how much of it is sure. Whatever follows is cut off and done again."""

    def __init__(self, path: Path, job: str, header: bytes) -> None:
        self._marker = path.with_name(f"{path.name}.resume")
        try:
            saved = Checkpoint.model_validate_json(self._marker.read_bytes())
            resumes = saved.job == job and saved.size <= path.stat().st_size
        except (OSError, ValidationError):
            resumes = False
        self.tally = saved if resumes else Checkpoint(job=job)
        if resumes:
            os.truncate(path, saved.size)
            say(f"Resuming after {saved.rows} rows.")
        elif path.exists() and path.stat().st_size:
            self._marker.unlink(missing_ok=True)
            say(f"The earlier {path} is kept as {path.replace(path.with_name(f'{path.name}.bak'))}.")
        self._file = path.open("ab")
        if not resumes:
            self._file.write(header)
        self._save()

    def write(self, line: bytes) -> None:
        """Count the row in `tally` first."""
        self._file.write(line)
        if time.monotonic() - self._saved_at > _CHECKPOINT_EVERY_S:
            self._save()

    def close(self, finished: bool) -> None:
        self._save()
        self._file.close()
        if finished:
            self._marker.unlink()
        else:
            say(f"Stopped after {self.tally.rows} rows. The same command goes on from there.")

    def _save(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())
        self.tally.size = self._file.tell()
        with replacing(self._marker) as marker:
            marker.write(self.tally.model_dump_json().encode())
        self._saved_at = time.monotonic()
