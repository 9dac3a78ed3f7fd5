"""Compare prompt wordings on labelled rows, for choices and for yes/no.

    python -m benchmarks.wordings TASK_FOLDER [--kind choice|noul] [--rows 60]

The folder holds `questions.json`, with one choice, and `train.jsonl`. Choices are read in two rotations.
Yes/no items ask whether a row is about its own label or, for every other row, about a random other one.
"""

import asyncio
import random
from dataclasses import replace
from pathlib import Path

import numpy as np
from transformers import AutoTokenizer

from anyjev_core.canonical import canonical
from anyjev_core.questions import Choice, Noul
from anyjev_core.readout import answer_mass
from anyjev_core.rotations import full_read
from anyjev_deployments.engines.torch.engine import TorchEngine
from anyjev_deployments.prompts.builder import PromptBuilder
from anyjev_deployments.prompts.wording import Wording
from anyjev_deployments.settings import DEFAULT_MODEL, ModelSettings
from anyjev_deployments.shards import Shard
from benchmarks.common import parser_of, question_of, report, rows_of

ASK_LETTER = "{instructions}\nAnswer with the letter of the best option.\n"
CHOICE = {
    "reply begins Answer:": {"choice": "{instructions}\n", "choice_reply": "Answer:"},
    "letter asked before": {"choice": ASK_LETTER, "choice_reply": ""},
    "letter asked before, Answer:": {"choice": ASK_LETTER, "choice_reply": "Answer:"},
    "letter asked after": {
        "choice": "{instructions}\n",
        "after_options": "\nAnswer with the letter only.",
        "choice_reply": "",
    },
    "letter asked before, The best option is": {"choice": ASK_LETTER, "choice_reply": "The best option is"},
    "Answer:, no dot after the letter": {"choice": "{instructions}\n", "option": "{label} {text}"},
}
NOUL = {
    "Yes or no: first": {"noul": "{First} or {second}: {instructions}", "noul_reply": ""},
    "Answer yes or no last": {"noul": "{instructions} Answer {first} or {second}.", "noul_reply": ""},
    "Answer yes or no last, Answer:": {
        "noul": "{instructions} Answer {first} or {second}.",
        "noul_reply": "Answer:",
    },
    "Yes or no? last": {"noul": "{instructions} {First} or {second}?", "noul_reply": ""},
    "Yes or no? last, Answer:": {"noul": "{instructions} {First} or {second}?", "noul_reply": "Answer:"},
    "Question: ... Yes or no?": {"noul": "Question: {instructions} {First} or {second}?", "noul_reply": ""},
}


def items(folder, kind, split, count):
    """(state, question, index of the right option) for the first rows of a split."""
    choice, rng = canonical(Choice(**question_of(folder))), random.Random(0)
    for number, row in enumerate(rows_of(folder, split, count)):
        if kind == "choice":
            yield row["state"], choice, choice.options.index(row["label"])
        else:
            others = [name for name in choice.options if name != row["label"]]
            topic = row["label"] if number % 2 else rng.choice(others)
            yield row["state"], canonical(Noul(instructions=f"Is this about {topic}?")), number % 2


async def measure(engine, cases):
    engine.passes.clear_cache()
    reads = await asyncio.gather(
        *(engine.read([Shard(state, q, r) for r in full_read(q)[:2]]) for state, q, _ in cases)
    )
    logprobs = np.array([[reading.logprobs for reading in read] for read in reads])
    truth = np.array([label for _, _, label in cases])
    scores = logprobs.mean(axis=1)
    right = scores[np.arange(len(truth)), truth]
    return {
        "accuracy": np.mean(scores.argmax(axis=-1) == truth),
        "log_loss": np.mean(np.logaddexp.reduce(scores, axis=-1) - right),
        "median_mass": np.median(answer_mass(logprobs).mean(axis=1)),
        "tokens_a_rotation": np.mean([read[1].computed_tokens for read in reads]),
    }


async def main():
    parser = parser_of(__doc__)
    parser.add_argument("task", type=Path)
    parser.add_argument("--kind", choices=["choice", "noul"], default="choice")
    parser.add_argument("--split", default="train")
    parser.add_argument("--rows", type=int, default=60)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--only", nargs="+", help="the names of the wordings to measure")
    parser.add_argument("--shipped", action="store_true", help="measure only the shipped wording")
    parser.add_argument("--cpu-kernels", default="onednn")
    args = parser.parse_args()
    engine = TorchEngine(ModelSettings(model=args.model, engine_args={"cpu_kernels": args.cpu_kernels}))
    tokenizer = AutoTokenizer.from_pretrained(engine.checkpoint.folder)
    cases = list(items(args.task, args.kind, args.split, args.rows))
    candidates = {"shipped": {}} if args.shipped else CHOICE if args.kind == "choice" else NOUL
    for name, changes in candidates.items():
        if args.only and name not in args.only:
            continue
        engine.prompts = PromptBuilder(tokenizer, engine.max_prompt_tokens, replace(Wording(), **changes))
        report(name, await measure(engine, cases))


if __name__ == "__main__":
    asyncio.run(main())
