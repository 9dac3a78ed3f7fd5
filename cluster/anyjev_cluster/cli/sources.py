"""The flags that `record`, `calibrate` and `eval` share: where their states or their trace come from."""

from argparse import Namespace

import numpy as np

from anyjev_cluster.files.questions import read_question
from anyjev_cluster.jobs.examples import Example, draw, read_examples
from anyjev_core.questions import Question
from anyjev_core.trace import Trace


def given_trace(args: Namespace) -> Trace | None:
    """The trace that `--trace` names, or None if one is to be recorded."""
    if args.trace is None:
        return None
    if args.questions or args.states or args.layout:
        args.usage_error("--trace takes the place of --questions, STATES and --layout")
    trace = Trace.load(args.trace)
    return trace.rows(np.array(draw(range(len(trace)), args.sample))) if args.sample else trace


def given_examples(args: Namespace) -> tuple[Question, list[Example]]:
    if not (args.questions and args.states):
        args.usage_error("give --questions and STATES" + (", or --trace" if "trace" in args else ""))
    question = read_question(args.questions, args.question)
    examples = read_examples(args.states, question, args.state_column, args.label_column, args.encoding)
    return question, draw(examples, args.sample) if args.sample else list(examples)
