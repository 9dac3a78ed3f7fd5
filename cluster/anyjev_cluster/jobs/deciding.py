"""Answers every row of a file, in order and in flat memory."""

import hashlib
import pickle
import shutil
import signal
import sys
import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from contextlib import aclosing, closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import cast

from anyjev_cluster.clients.batcher import REFUSALS, Batcher
from anyjev_cluster.clients.caller import Caller, Overrides
from anyjev_cluster.clients.ordered import in_order
from anyjev_cluster.clients.pace import MOST_STATES_A_CALL
from anyjev_cluster.clients.sample import Sample
from anyjev_cluster.files.answers import JsonLinesAnswers, TableAnswers, chosen_option
from anyjev_cluster.files.labels import LabelReader
from anyjev_cluster.files.states import STANDARD_INPUT, Row, StatesFile, open_states
from anyjev_cluster.jobs.examples import draw
from anyjev_cluster.jobs.meter import Meter
from anyjev_cluster.jobs.output import Checkpoint, ResumableOutput
from anyjev_cluster.terminal import say
from anyjev_core.canonical import canonical
from anyjev_core.errors import DeadlineError, EngineError, FormatError
from anyjev_core.messages import DecideResponse, Source
from anyjev_core.questions import Question
from anyjev_core.trace import UNLABELLED

_PLAIN_STATE = "0"
_BYTES_AHEAD = 32 << 20
_PIPE_ROWS_A_CALL = 8  # Nobody knows how long its rows are.
_BAD_ROWS_SHOWN = 20


class DecideJob:
    def __init__(self, args: Namespace, questions: dict[str, Question], caller: Caller, overrides: Overrides) -> None:
        self._args = args
        self._questions = questions
        self._caller = caller
        self._overrides = overrides
        self._batcher = Batcher(caller, questions, overrides, args.concurrency)
        self._ahead = args.concurrency * _PIPE_ROWS_A_CALL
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
            return await self._answer(lambda: rows, None, self._writer(rows, []), None)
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
        fitting = _BYTES_AHEAD * total // path.stat().st_size
        self._ahead = max(args.concurrency, min(args.concurrency * MOST_STATES_A_CALL, fitting))
        drawn: list[Row] = []

        def rows() -> Iterable[Row]:
            return drawn or StatesFile(path, self._name, args.state_column, survey.encoding)

        if args.sample:
            drawn, total = draw(rows(), args.sample), min(total, args.sample)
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
            status = await self._answer(rows, total, writer, output)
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

    async def _decide(self, row: Row, source: Source) -> DecideResponse | str:
        if row.problem:
            return f"line {row.line} {row.problem}"
        try:
            try:
                return await self._batcher.decide(row.state, source)
            except EngineError:
                # An engine that fails on any state ends the run here, so that no row is given up for it.
                await self._caller.decide(_PLAIN_STATE, self._questions, self._overrides | {"rotations": 1})
                try:
                    return await self._batcher.decide(row.state, source)
                except EngineError as error:
                    return f"line {row.line} could not be read: {error}"
        except REFUSALS as error:
            return f"line {row.line} was refused: {error}"
        except DeadlineError:
            advice = "raise limits.deadline_s or lower --rotations"
            raise DeadlineError(f"line {row.line} keeps passing the deadline; {advice}") from None

    async def _take_sample(
        self, sample: Sample[str], rows: Iterable[Row], output: ResumableOutput | None, meter: Meter
    ) -> None:
        wanted = set(sample.positions)
        with tempfile.TemporaryFile() as drawn:  # Thousands of long rows would not be flat memory.
            offsets = {}
            for position, row in enumerate(rows):
                if position in wanted:
                    offsets[position] = drawn.tell()
                    pickle.dump(row, drawn)

            def row_at(position: int) -> Row:
                drawn.seek(offsets[position])
                return cast(Row, pickle.load(drawn))

            states = (row_at(position).state for position in sample.positions)
            answering = sample.answers(lambda position: self._decide(row_at(position), "traffic"), states, self._ahead)
            async with aclosing(answering) as answers:
                async for position, outcome in answers:
                    if output:
                        output.keep(position, outcome)
                    meter.count(outcome)

    async def _answer(
        self,
        rows: Callable[[], Iterable[Row]],
        total: int | None,
        writer: JsonLinesAnswers | TableAnswers,
        output: ResumableOutput | None,
    ) -> int:
        """`rows` is called twice only if there is a `total`."""
        tally = output.tally if output else Checkpoint(job="")
        write = output.write if output else _print
        if not output:
            write(writer.header.encode())
        sample: Sample[str] = Sample(total or 0, self._overrides)
        for kept in output.sampled() if output else ():
            sample.add(kept.position, kept.outcome)

        async def decide(numbered: tuple[int, Row]) -> tuple[int, Row, DecideResponse | str]:
            position, row = numbered
            return position, row, sample.kept(position) or await self._decide(row, sample.source_of_rest)

        with closing(Meter(total, tally.rows + sum(position >= tally.rows for position in sample.outcomes))) as meter:
            if sample.positions and not tally.rows:  # What is left of a file is no fair sample of it.
                await self._take_sample(sample, rows(), output, meter)
            rest = islice(enumerate(rows()), tally.rows, None)
            async with aclosing(in_order(decide, rest, self._ahead, blocking=total is None)) as results:
                async for position, row, outcome in results:
                    self._count(tally, row, outcome)
                    write(writer.row(row.cells, outcome).encode())
                    if position not in sample.outcomes:
                        meter.count(outcome)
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
