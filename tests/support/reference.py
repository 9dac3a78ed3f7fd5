"""What both engines must agree with: transformers, one whole prompt at a time, in float32."""

import json
import shutil

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from anyjev_core.api.questions import Choice, Noul, Score
from anyjev_core.reading.canonical import canonical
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


def save_tiny_model(folder, tokenizer_folder, model_type="llama", seed=0, **changes):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 49152}
    if model_type != "gpt2":
        sizes |= {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 4096}
    if model_type == "qwen3_moe":
        sizes |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    torch.manual_seed(seed)
    config = AutoConfig.for_model(model_type, pad_token_id=0, initializer_range=0.2, **sizes | changes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(tokenizer_folder / name, folder)
    return folder


def plain_logprobs(folder, prompts):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    with torch.inference_mode():
        rows = [model(torch.tensor([prompt.tokens]), logits_to_keep=1).logits[0, -1] for prompt in prompts]
    rows = [row.softmax(-1).double() for row in rows]
    return [
        np.log([row[list(ids)].sum() for ids in prompt.spellings]) for prompt, row in zip(prompts, rows, strict=True)
    ]


def largest_gap(readings, expected):
    return max(np.abs(reading.logprobs - row).max() for reading, row in zip(readings, expected, strict=True))


def conversation(layout="state-first", as_json=False, opening=900):
    """A shard for each turn of a transcript that grows."""
    turns = ["word " * opening, *(f"reply {'and more ' * (number % 5) ** 2}number {number}" for number in range(12))]
    states = (turns[:count] for count in range(1, len(turns) + 1))
    texts = (json.dumps([{"content": turn} for turn in state]) if as_json else "\n".join(state) for state in states)
    return [Shard(text, NOUL, 0, layout) for text in texts]


def tokens_after_the_state(prompt):
    return len(prompt) - sum(map(len, prompt.segments[: prompt.state_at])) - prompt.state_tokens


def tokens_beyond_each_turn(prompts, readings):
    """What was computed besides the new turn and whatever follows the state."""
    after = tokens_after_the_state(prompts[0])
    turns = zip(prompts, prompts[1:], readings[1:], strict=False)
    return [reading.computed_tokens - (len(new) - len(old)) - after for old, new, reading in turns]
