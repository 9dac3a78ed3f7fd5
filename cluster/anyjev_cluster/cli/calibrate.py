"""`anyjev-cluster calibrate`"""

from argparse import Namespace
from dataclasses import replace
from typing import get_args

from anyjev_cluster.cli.sources import given_examples, given_trace
from anyjev_cluster.clients.admin import Admin
from anyjev_cluster.files.text import check_output, replacing
from anyjev_cluster.jobs.examples import Example, draw
from anyjev_cluster.jobs.recording import Recorder
from anyjev_cluster.reports.calibration import describe_calibration, describe_layouts, describe_publication
from anyjev_cluster.terminal import say, show
from anyjev_core.calibration import FIT_STATES, Goals, calibrate, quotes
from anyjev_core.certificate import DEFAULT_EPSILON
from anyjev_core.errors import FormatError
from anyjev_core.identity import Layout
from anyjev_core.layouts import DEFAULT_MARGIN, compare_layouts
from anyjev_core.questions import Question
from anyjev_core.trace import UNLABELLED, Trace

_CERTIFYING_STATES = 1000  # Beyond this, more reading buys little.


async def run(args: Namespace) -> None:
    if args.search_layouts and (args.trace or args.layout):
        args.usage_error("--search-layouts reads the states in every layout; leave out --trace and --layout")
    if args.output:
        check_output(args.output, args.states, args.questions, args.trace)
    goals = Goals(
        rule=args.rule,
        epsilon=args.epsilon or DEFAULT_EPSILON,
        max_error=args.max_error,
        max_miss=args.max_miss,
        layouts_tried=len(get_args(Layout)) if args.search_layouts else 1,
    )
    async with Admin(args.url) as admin:
        if (trace := given_trace(args)) is None:
            trace = await _record(args, admin, goals)
        else:
            _check_labels(args, trace.question, int(trace.labelled.sum()))
        goals = _with_strength(goals, args, trace)
        calibration = calibrate(trace, goals)
        show(*describe_calibration(calibration, goals, quotes(trace, goals)))
        if args.output:
            with replacing(args.output) as file:
                file.write(calibration.profile.model_dump_json(indent=2).encode() + b"\n")
            show(f"Wrote the profile to {args.output}. `anyjev-cluster profiles import` publishes it.")
        else:
            show(describe_publication(await admin.publish(calibration.profile)))


def _with_strength(goals: Goals, args: Namespace, trace: Trace) -> Goals:
    return replace(goals, prior_strength=trace.prior_strength if args.prior_strength is None else args.prior_strength)


def _check_labels(args: Namespace, question: Question, labels: int) -> None:
    if args.max_miss and question.type != "noul":
        args.usage_error("--max-miss is for a noul; for a choice or a score, use --max-error")
    if not labels and (args.max_error or args.max_miss or args.search_layouts):
        raise FormatError("a gate or a layout search needs labels, and these states have none; see --label-column")


async def _record(args: Namespace, admin: Admin, goals: Goals) -> Trace:
    question, examples = given_examples(args)
    labelled = [example for example in examples if example.label != UNLABELLED]
    _check_labels(args, question, len(labelled))
    known = {example.digest for example in labelled}
    unlabelled = list({e.digest: e for e in examples if e.digest not in known}.values())
    enough = FIT_STATES
    if question.type == "choice":
        enough += max(_CERTIFYING_STATES, 3 * goals.trials_needed(goals.epsilon))
    if len(unlabelled) > enough and not args.sample:
        say(f"Reading {enough} of the {len(unlabelled)} unlabelled states, drawn at random; --sample sets a number.")
        unlabelled = draw(unlabelled, enough)
    recorder = Recorder(admin, args.model, question)
    layout = await _search(args, recorder, labelled, goals) if args.search_layouts else args.layout
    return await recorder.record(labelled + unlabelled, layout)


async def _search(args: Namespace, recorder: Recorder, labelled: list[Example], goals: Goals) -> Layout:
    traces = {layout: (await recorder.record(labelled, layout)).distinct() for layout in get_args(Layout)}
    margin = args.margin or DEFAULT_MARGIN
    candidates = compare_layouts(traces, _with_strength(goals, args, traces["state-first"]), margin)
    chosen = next(candidate for candidate in candidates if candidate.good_enough)
    show(*describe_layouts(candidates, chosen, margin))
    return chosen.layout
