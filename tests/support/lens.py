"""Inputs for `anyjev-cluster lens`, and what its folder must give: by transformers' own hidden states."""

import json
import random

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from anyjev_deployments.lens import fitting

QUESTIONS = {"q": {"type": "choice", "criteria": dict.fromkeys("abcdefghijkl")}}


def write_inputs(folder):
    rng, words = random.Random(0), ["sky", "grass", "blood", "sea", "leaf", "rose", "ice", "moss"]
    (folder / "q.json").write_text(json.dumps(QUESTIONS))
    (folder / "states.csv").write_text("\n".join(["state", *(" ".join(rng.choices(words, k=12)) for _ in range(90))]))


def fitted(monkeypatch):
    """Gets each lens as it is fitted. The last is the one that is written."""
    lenses, fit = [], fitting.fit_lens
    monkeypatch.setattr(fitting, "fit_lens", lambda *states: lenses.append(fit(*states)) or lenses[-1])
    return lenses


@torch.inference_mode()
def lens_logprobs(whole_model, blocks, lens, prompts):
    model = AutoModelForCausalLM.from_pretrained(whole_model, dtype=torch.float32, attn_implementation="eager")
    rows = []
    for prompt in prompts:
        state = model.model(torch.tensor([prompt.tokens]), output_hidden_states=True).hidden_states[blocks][0, -1]
        logits = model.lm_head(lens(model.model.norm(state))) / getattr(model.config, "logits_scaling", 1)
        rows.append(np.log([logits.double().softmax(-1)[list(ids)].sum() for ids in prompt.spellings]))
    return rows
