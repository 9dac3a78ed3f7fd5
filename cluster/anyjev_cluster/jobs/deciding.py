"""Answers every row of a file, in order and in flat memory."""

import hashlib
import shutil
import signal
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import aclosing, contextmanager
from itertools import islice
from pathlib import Path

from tqdm import tqdm

from anyjev_cluster.clients.caller import Caller, Overrides
from anyjev_cluster.clients.ordered import in_order
from anyjev_cluster.files.answers import JsonLinesAnswers, TableAnswers, chosen_option
from anyjev_cluster.files.labels import LabelReader
from anyjev_cluster.files.states import STANDARD_INPUT, Row, StatesFile, open_states
from anyjev_cluster.jobs.examples import draw
from anyjev_cluster.jobs.output import Checkpoint, ResumableOutput
from anyjev_cluster.jobs.pace import Pace
from anyjev_cluster.terminal import progress, say
from anyjev_core.canonical import canonical
from anyjev_core.errors import DeadlineError, FormatError, InvalidRequestError, TooLargeError, TooManyTokensError
from anyjev_core.messages import DecideResponse
from anyjev_core.questions import Question
from anyjev_core.trace import UNLABELLED

_ROW_ERRORS = (InvalidRequestError, TooLargeError, TooManyTokensError)
_ESTIMATE_AFTER_S = 5
_WORTH_ADVICE_S = 60
_BAD_ROWS_SHOWN = 20


class DecideJob:
    def __init__(self, args: Namespace, questions: dict[str, Question], caller: Caller, overrides: Overrides) -> None:
        self._args = args
        self._questions = questions
        self._caller = caller
        self._overrides = overrides
        self._pace = Pace(args.concurrency)
        self._name = "standard input" if str(args.states) == "-" else str(args.states)
        (self._first_id, first), *others = questions.items()
        if args.label_column and others:
            args.usage_error("--label-column needs a questions file with one question")
        self._labels = None if others else LabelReader(first)
        self._options = canonical(first).options

    async def run(self) -> int:
        """The exit status: 1 if a row could not be answered."""
        args = self._args
        source = STANDARD_INPUT if str(args.states) == "-" else args.states
        if isinstance(source, Path) and (source.is_file() or not source.exists()):
            return await self._run_file(source)
        if not (args.output or args.sample or args.format in ("csv", "tsv")):
            with _interruptible():
                rows = open_states(source, args.state_column, args.encoding, self._name)
            return await self._answer(rows, None, self._writer(rows, []), None)
        # These need the input twice, and a pipe gives it once.
        with tempfile.NamedTemporaryFile() as copy, open(source, "rb", closefd=isinstance(source, Path)) as pipe:
            with _interruptible():
                shutil.copyfileobj(pipe, copy)
            copy.flush()
            return await self._run_file(Path(copy.name))

    async def _run_file(self, path: Path) -> int:
        args = self._args
        survey = open_states(path, args.state_column, args.encoding, self._name)
        fields: dict[str, None] = {}
        total = usable = 0
        first_problem = "has no rows"
        for row in survey:
            fields |= dict.fromkeys(row.cells)
            first_problem = first_problem if total else f"has no usable row; line {row.line} {row.problem}"
            total, usable = total + 1, usable + (row.problem is None)
        if not usable:
            raise FormatError(f"{self._name} {first_problem}")
        if args.label_column and Row(0, dict.fromkeys(fields, "")).cell(args.label_column) is None:
            raise FormatError(f"{self._name} has no column {args.label_column!r}")
        rows: Iterable[Row] = StatesFile(path, self._name, args.state_column, survey.encoding)
        if args.sample:
            rows, total = draw(rows, args.sample), min(total, args.sample)
        writer = self._writer(survey, list(fields))
        if not args.output:
            return await self._answer(rows, total, writer, None)
        # A spreadsheet that saved the input in its own way needs the mark to open the output as UTF-8.
        mark = "\ufeff" if writer.header and survey.encoding not in ("utf_8", "utf-8", "utf8") else ""
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256")
        shaping = (
            self._questions,
            writer.header,
            survey.encoding,
            args.state_column,
            args.sample,
            args.rotations,
            args.model,
        )
        digest.update(repr(shaping).encode())
        output = ResumableOutput(args.output, digest.hexdigest(), (mark + writer.header).encode())
        finished = False
        try:
            status = await self._answer(islice(rows, output.tally.rows, None), total, writer, output)
            finished = True
            return status
        finally:
            output.close(finished)

    def _writer(self, states: StatesFile, fields: list[str]) -> JsonLinesAnswers | TableAnswers:
        suffix = self._args.output.suffix.lower().lstrip(".") if self._args.output else ""
        if suffix in ("xlsx", "xls", "ods"):
            raise FormatError("the output can be .csv, .tsv or .jsonl; a spreadsheet opens the first two")
        named = {"csv": "csv", "tsv": "tsv", "jsonl": "jsonl", "ndjson": "jsonl", "json": "jsonl"}.get(suffix)
        form = self._args.format or named or ("csv" if states.columns else "jsonl")
        if form == "jsonl":
            return JsonLinesAnswers()
        return TableAnswers(states.columns or fields, self._questions, "\t" if form == "tsv" else ",")

    async def _decide(self, row: Row) -> tuple[Row, DecideResponse | str]:
        if row.problem:
            return row, f"line {row.line} {row.problem}"
        for _ in range(3):  # A deadline may have passed because of the rows around it.
            try:
                async with self._pace.turn():
                    return row, await self._caller.decide(row.state, self._questions, self._overrides)
            except _ROW_ERRORS as error:
                return row, f"line {row.line} was refused: {error}"
            except DeadlineError:
                continue
        raise DeadlineError(f"line {row.line} keeps passing the deadline; raise limits.deadline_s or lower --rotations")

    async def _answer(
        self,
        rows: Iterable[Row],
        total: int | None,
        writer: JsonLinesAnswers | TableAnswers,
        output: ResumableOutput | None,
    ) -> int:
        tally = output.tally if output else Checkpoint(job="")
        write = output.write if output else _print
        if not output:
            write(writer.header.encode())
        started, skipped, estimated = time.monotonic(), tally.rows, total is None
        with progress(total, skipped, " rows") as bar:
            async with aclosing(
                in_order(self._decide, rows, self._args.concurrency, blocking=total is None)
            ) as results:
                async for row, outcome in results:
                    self._count(tally, row, outcome)
                    write(writer.row(row.cells, outcome).encode())
                    bar.update()
                    elapsed = time.monotonic() - started
                    if total and not estimated and elapsed > _ESTIMATE_AFTER_S and not isinstance(outcome, str):
                        estimated = True
                        _estimate(elapsed / (tally.rows - skipped) * (total - tally.rows), outcome)
        say(f"Answered {tally.rows - tally.failed} of {tally.rows} rows.")
        if tally.labelled:
            say(f"{tally.right} of the {tally.labelled} labelled rows are right; `eval` tells more.")
        elif self._args.label_column:
            say(f"No row has a usable label under {self._args.label_column!r}.")
        return 1 if tally.failed else 0

    def _count(self, tally: Checkpoint, row: Row, outcome: DecideResponse | str) -> None:
        tally.rows += 1
        if isinstance(outcome, str):
            tally.failed += 1
            if tally.failed <= _BAD_ROWS_SHOWN:
                say(f"{self._name}, {outcome}")
        elif self._labels:
            try:
                label = self._labels.index(row.cell(self._args.label_column or "label"))
            except ValueError as error:
                if self._args.label_column:  # A column that happens to be called `label` may mean something else.
                    say(f"{self._name}, line {row.line}: {error}")
                return
            if label != UNLABELLED:
                tally.labelled += 1
                tally.right += self._options[label] == chosen_option(outcome.answers[self._first_id])


@contextmanager
def _interruptible() -> Iterator[None]:
    """asyncio's own handler of Ctrl-C only cancels a task, which does not end a read that waits for a pipe."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


def _print(line: bytes) -> None:
    sys.stdout.buffer.write(line)
    sys.stdout.buffer.flush()


def _estimate(seconds: float, sample: DecideResponse) -> None:
    say(f"About {tqdm.format_interval(seconds)} to go.")
    how = max((answer.x_anyjev for answer in sample.answers.values()), key=lambda how: how.rotations_read)
    if seconds > _WORTH_ADVICE_S:
        advice = "--sample 50 tries a few rows; more replicas or a GPU shorten it"
        if how.rotations_read > 2 and how.disagreement_bound is None:
            advice += (
                f"; --rotations 2 is about {how.rotations_read / 2:.0f} times as fast and less accurate; once the "
                "question is certified, by `calibrate` or by use, it stops early by itself"
            )
        say(f"{advice}.")
