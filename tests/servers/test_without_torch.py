"""`serve --engine llamacpp-server`, installed as the manual says."""

import json
import os
import random
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
from safetensors.torch import load_file, save_file
from support.gguf_file import write_gguf
from support.local import body
from support.model_servers import SERVER_KEY, llama_server
from support.reference import save_tiny_model
from support.servers import ROOT, SMALL_MODEL, Served

from anyjev_core import Choice

pytestmark = pytest.mark.long
BIN = Path(sys.executable).parent
QUESTION = Choice(criteria={"late": None, "broken": None})
WORDS = ["parcel", "late", "broken", "thanks", "refund", "today", "never", "blue", "order", "again", "kind", "slow"]


def quick_gguf(folder, small_model):
    """One layer of random weights whose likeliest tokens are labels."""
    save_tiny_model(folder, small_model, num_hidden_layers=1, max_position_embeddings=8192)
    weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    vocabulary = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    labels = [at for piece, at in vocabulary.items() if re.fullmatch("Ġ?([A-Z]{1,2}|[Yy]es|[Nn]o)", piece)]
    weights["model.layers.0.self_attn.o_proj.weight"][0] = 0  # The first dimension stays put, and lifts the labels.
    weights["model.layers.0.self_attn.v_proj.weight"][:, 0] = 0
    weights["model.layers.0.mlp.down_proj.weight"][:] = 0
    weights["model.embed_tokens.weight"][:, 0] = 0.5
    weights["lm_head.weight"][labels, 0] = 10
    save_file(weights, folder / "model.safetensors")
    return write_gguf(folder, folder / "quick.gguf")


@pytest.fixture(scope="module")
def served(small_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("no-torch")
    python = folder / "venv/bin/python"
    subprocess.run([BIN / "uv", "venv", "--python", sys.executable, folder / "venv"], check=True)
    install = [BIN / "uv", "pip", "install", "--python", python, "-c", ROOT / "constraints/common.txt"]
    online = {name: value for name, value in os.environ.items() if name != "OUTSIDE_LOG"}
    subprocess.run([*install, f"{ROOT}[server]"], check=True, env=online)
    assert "No module named 'torch'" in subprocess.getoutput(f"{python} -c 'import torch'")
    with llama_server(quick_gguf(folder / "model", small_model), "--threads", 1) as server:
        flags = ("--engine", "llamacpp-server", "--engine-url", server.url, "--model", SMALL_MODEL)
        env = {"ANYJEV_ENGINE_KEY": SERVER_KEY}
        args = {"models": [{"min_answer_mass": 0}], "learning": {"epsilon": 0.4}}  # Random weights earn no less.
        served = Served(folder / "serve", args, *flags, command=python.with_name("anyjev-cluster"), env=env)
        yield served
        assert served.stop() == []
    assert SERVER_KEY not in served.log.read_text()


def test_it_learns_a_certificate_and_passes_jevcompat(served, tmp_path):
    def rotations_read(number):
        state = " ".join(random.Random(number).choices(WORDS, k=8))
        reply = http.post("/v1/systemone", json=body(state, QUESTION))
        return reply.raise_for_status().json()["answers"]["q"]["x_anyjev"]["rotations_read"]

    with httpx.Client(base_url=served.url, timeout=300) as http, ThreadPoolExecutor(8) as callers:
        assert set(callers.map(rotations_read, range(400))) == {2}
        assert any(1 in list(callers.map(rotations_read, range(at, at + 20))) for at in range(400, 1500, 20))
        assert '"certified"' in http.get("/v1/profiles").text

    subprocess.run([BIN / "jevcompat", "test", served.url, "--timeout", "600", "--json", "report.json"], cwd=tmp_path)
    summary = json.loads((tmp_path / "report.json").read_text())["summary"]
    assert all(summary[level]["passed"] == summary[level]["tested"] > 0 for level in ("MUST", "SHOULD")), summary
