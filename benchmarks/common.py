"""What the benchmarks share: their command line, a task's files and their output."""

import argparse
import json
import os
from pathlib import Path

import numpy as np

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_TASK = str(Path(os.environ.get("TEST_DATA", Path(__file__).parents[2] / "shared")) / "data" / "clinc10")
MAX_PROMPT_TOKENS = 8000


def parser_of(description):
    return argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)


def add_task_and_model(parser):
    parser.add_argument("task", type=task_folder, nargs="?", default=DEFAULT_TASK)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--engine", choices=["auto", "torch", "vllm"], default="auto")
    parser.add_argument("--dtype", help="bfloat16 on a GPU and float32 otherwise")
    parser.add_argument("--engine-args", type=json.loads, default={}, help="as JSON")


def task_folder(text):
    if not all((Path(text) / name).is_file() for name in ("questions.json", "train.jsonl", "test.jsonl")):
        raise argparse.ArgumentTypeError(f"{text} must hold questions.json (one choice), train.jsonl and test.jsonl")
    return Path(text)


def model_settings(args):
    """Settles `args.engine` and `args.dtype`, so that every side of a comparison gets the same."""
    import torch

    from anyjev_deployments.engines.base import installed_engine

    args.engine = installed_engine(args.engine, has_gpu=torch.cuda.is_available())
    args.dtype = args.dtype or ("bfloat16" if torch.cuda.is_available() else "float32")
    given = {name: getattr(args, name) for name in ("model", "engine", "dtype", "engine_args")}
    return given | {"max_prompt_tokens": MAX_PROMPT_TOKENS}


def question_of(task):
    (question,) = json.loads((task / "questions.json").read_text()).values()
    return question


def rows_of(task, split, count=None):
    return [json.loads(line) for line in (task / f"{split}.jsonl").read_text().splitlines()[:count]]


def states_of(task, split, count=None):
    return [row["state"] for row in rows_of(task, split, count)]


def percentiles(seconds, prefix=""):
    p50, p99 = np.quantile(seconds, [0.5, 0.99])
    return {f"{prefix}p50 s": p50, f"{prefix}p99 s": p99}


def report(name, figures):
    def shown(value):
        if isinstance(value, float | np.floating):
            return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
        return value

    print(f"{name:42}", *(f"{key} {shown(value)}" for key, value in figures.items()), sep="  ", flush=True)
