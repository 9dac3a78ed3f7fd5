"""`anyjev-cluster calibrate`"""

from argparse import Namespace
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import get_args

import numpy as np

from anyjev_cluster.cli.sources import given_examples, given_journal, given_trace
from anyjev_cluster.clients.admin import Admin
from anyjev_cluster.files.profiles import read_profile
from anyjev_cluster.files.text import check_output, replacing
from anyjev_cluster.jobs.examples import Example, draw
from anyjev_cluster.jobs.journal import Journal
from anyjev_cluster.jobs.recording import Recorder
from anyjev_cluster.reports.calibration import describe_calibration, describe_gate_quotes, describe_layouts
from anyjev_cluster.reports.profiles import describe_publication
from anyjev_cluster.terminal import say, show
from anyjev_core.calibration import Calibration, Goals, calibrate, gate_quotes, quotes
from anyjev_core.certificate import DEFAULT_DELTA, DEFAULT_EPSILON
from anyjev_core.errors import FormatError, VersionConflictError
from anyjev_core.gates import Flags
from anyjev_core.identity import Layout
from anyjev_core.layouts import DEFAULT_MARGIN, compare_layouts
from anyjev_core.profile import Profile
from anyjev_core.questions import Question
from anyjev_core.samples import FIT_STATES
from anyjev_core.temperature import TEMPERATURE_LABELS
from anyjev_core.trace import UNLABELLED, Trace

GATE_NOT_CERTIFIED = 3
"""The exit status."""

_CERTIFYING_STATES = 1000  # Beyond this, more reading buys little.
_ATTEMPTS = 3  # Traffic may publish while the labels are being fitted.


async def run(args: Namespace) -> int:
    if args.search_layouts and (args.trace or args.layout):
        args.usage_error("--search-layouts reads the states in every layout; leave out --trace and --layout")
    if args.output:
        check_output(args.output, args.states, args.questions, args.trace)
    goals = Goals(
        rule=args.rule,
        epsilon=args.epsilon or DEFAULT_EPSILON,
        delta=args.delta or DEFAULT_DELTA,
        max_error=args.max_error,
        max_miss=args.max_miss,
        layouts_tried=len(get_args(Layout)) if args.search_layouts else 1,
    )
    journal, fair = given_journal(args), None
    async with Admin(args.url) as admin:
        if (trace := given_trace(args)) is None:
            trace, fair = await _record(args, admin, goals, journal)
        else:
            _check_labels(args, trace.question, int(trace.labelled.sum()))
        for _ in range(_ATTEMPTS - 1):
            with suppress(VersionConflictError):
                status = await _conclude(args, admin, trace, fair, _with_strength(goals, args, trace))
                break
        else:
            status = await _conclude(args, admin, trace, fair, _with_strength(goals, args, trace))
    if not status:  # Otherwise a run with more labels reads only the new states.
        journal.remove()
    return status


async def _conclude(args: Namespace, admin: Admin, trace: Trace, fair: Flags | None, goals: Goals) -> int:
    entry = None if args.trace and args.output else await admin.entry(trace.key)
    current = entry.whole_profile if entry else None
    base = _to_build_on(current and current.under(trace.prior_strength), args)
    calibration = calibrate(trace, goals, base, fair)
    lines = [*describe_calibration(calibration, goals, quotes(trace, goals, fair))]
    if calibration.parts.labelled.states >= TEMPERATURE_LABELS:
        lines += describe_gate_quotes(gate_quotes(trace, goals, base, fair), calibration, goals)
    try:
        if _loses_a_gate(calibration, _written(args.output) if args.output else current):
            lines.append(f"Nothing was {'written' if args.output else 'published'}, so the working gate stays.")
        elif args.output:
            with replacing(args.output) as file:
                file.write(calibration.profile.model_dump_json(indent=2).encode() + b"\n")
            lines.append(f"Wrote the profile to {args.output}. `anyjev-cluster profiles import` publishes it.")
        else:
            lines += describe_publication(await admin.publish(calibration.profile, entry), entry)
    except VersionConflictError:
        lines.clear()
        raise
    finally:
        show(*lines)
    return GATE_NOT_CERTIFIED if calibration.failed else 0


def _to_build_on(current: Profile | None, args: Namespace) -> Profile | None:
    """None if the flags ask for something that its shortcut is not."""
    active = current.active if current else None
    if active and active.certificate and (args.epsilon or 1) < active.certificate.epsilon:
        return None
    return None if active and args.rule == "paper" != active.rule else current


def _written(path: Path) -> Profile | None:
    with suppress(FormatError):
        return read_profile(path) if path.is_file() else None
    return None


def _loses_a_gate(calibration: Calibration, old: Profile | None) -> bool:
    fit = old.served_fit if old else None
    return bool(calibration.failed and fit and (fit.error_gate or fit.miss_gate))


def _with_strength(goals: Goals, args: Namespace, trace: Trace) -> Goals:
    return replace(goals, prior_strength=trace.prior_strength if args.prior_strength is None else args.prior_strength)


def _check_labels(args: Namespace, question: Question, labels: int) -> None:
    if args.max_miss and question.type != "noul":
        args.usage_error("--max-miss is for a noul; for a choice or a score, use --max-error")
    if not labels and (args.max_error or args.max_miss or args.search_layouts):
        raise FormatError("a gate or a layout search needs labels, and these states have none; see --label-column")


async def _record(args: Namespace, admin: Admin, goals: Goals, journal: Journal) -> tuple[Trace, Flags]:
    """All labelled states and a random draw of all rows, with which of the trace's rows are that draw."""
    question, examples = given_examples(args)
    labelled = [example for example in examples if example.label != UNLABELLED]
    _check_labels(args, question, len(labelled))
    if not args.output:
        await admin.check_key()
    known = {example.digest for example in labelled}
    unlabelled, enough = len({example.digest for example in examples} - known), FIT_STATES
    if question.type == "choice":
        enough += max(_CERTIFYING_STATES, 3 * goals.trials_needed(goals.epsilon))
    drawn = set(range(len(examples)))
    if unlabelled > enough and not args.sample:
        drawn = set(draw(drawn, -(-len(examples) * enough // unlabelled)))
        say(f"Reading the labelled rows, and {len(drawn)} of all {len(examples)} at random; --sample sets a number.")
    rows = [row for row, example in enumerate(examples) if row in drawn or example.digest in known]
    recorder = Recorder(admin, args.model, question, journal)
    layout = await _search(args, recorder, labelled, goals) if args.search_layouts else args.layout
    return await recorder.record([examples[row] for row in rows], layout), np.isin(rows, list(drawn))


async def _search(args: Namespace, recorder: Recorder, labelled: list[Example], goals: Goals) -> Layout:
    traces = {layout: (await recorder.record(labelled, layout)).distinct() for layout in get_args(Layout)}
    margin = args.margin or DEFAULT_MARGIN
    candidates = compare_layouts(traces, _with_strength(goals, args, traces["state-first"]), margin)
    chosen = next(candidate for candidate in candidates if candidate.good_enough)
    show(*describe_layouts(candidates, chosen, margin))
    return chosen.layout
