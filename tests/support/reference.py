"""What both engines must agree with: transformers, one whole prompt at a time, in float32."""

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from anyjev_core.canonical import canonical
from anyjev_core.questions import Choice, Noul, Score
from anyjev_deployments.shards import Shard

STATE = "The kettle arrived on Monday with a cracked lid, and nobody has answered my two letters about it since. " * 2
CHOICE = canonical(
    Choice(instructions="Who handles it?", criteria={"returns": "Broken goods", "sales": None, "x": None})
)
NOUL = canonical(Noul(instructions="Is it damaged?"))
SCORE = canonical(Score(instructions="How urgent?", criteria=["low", "high"]))
SHARDS = [
    *(Shard(STATE, CHOICE, rotation) for rotation in range(3)),
    Shard(STATE, NOUL, 0),
    Shard(STATE, NOUL, 1),
    Shard("Fine.", SCORE, 0),
    Shard("Fine.", CHOICE, 1, "question-first"),
    Shard("Fine.", CHOICE, 1, "options-first"),
]


def wide(options):
    return canonical(Choice(criteria={str(index): None for index in range(options)}))


def plain_logprobs(folder, prompts):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    with torch.inference_mode():
        rows = [model(torch.tensor([prompt.tokens])).logits[0, -1].softmax(-1).double() for prompt in prompts]
    return [
        np.log([row[list(ids)].sum() for ids in prompt.spellings]) for prompt, row in zip(prompts, rows, strict=True)
    ]


def largest_gap(readings, expected):
    return max(np.abs(reading.logprobs - row).max() for reading, row in zip(readings, expected, strict=True))
