import json

import numpy as np
import pytest
import torch
from support.lens import QUESTIONS, fitted, lens_logprobs, write_inputs
from support.reference import SHARDS, largest_gap
from transformers import AutoModelForCausalLM

from anyjev_deployments.engines.torch.engine import TorchEngine
from anyjev_deployments.lens.fitting import blind_agreement, fit_lens
from anyjev_deployments.settings import ModelSettings


@pytest.fixture
def lens(run, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(folder := tmp_path_factory.mktemp("lens"))
    write_inputs(folder)
    inputs = ["--questions", "q.json", "states.csv", "--layout", "options-first"]
    return lambda model, *more: run("lens", "--model", model, *inputs, "-o", "cut", *more)


def test_a_planted_affine_map_is_found_and_noise_is_not_fitted():
    torch.manual_seed(0)
    early = torch.randn(600, 16)
    early[:, 0] = 5  # what all states share
    full = early @ torch.randn(16, 16) + torch.randn(16)
    assert (fit_lens(early[:400], full[:400])(early[400:]) - full[400:]).abs().max() < 0.01

    wide, unseen = torch.randn(2, 60, 64)
    assert (fit_lens(wide, wide + torch.randn(60, 64))(unseen) - unseen).square().mean() < 0.01


def test_a_model_that_always_picks_the_first_position_is_matched_without_the_state():
    assert blind_agreement([0, 1, 2] * 4, "abc" * 4, 6) == 1
    assert blind_agreement([0, 1, 1, 0, 1, 0, 0], "aaaaaab", 3) == 0.25


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("granite", {"tie_word_embeddings": True, "logits_scaling": 2}),
        pytest.param("qwen3", {}, marks=pytest.mark.long),
    ],
)
async def test_the_folder_gives_the_lens_s_own_log_probabilities(lens, tiny, monkeypatch, kind, changes):
    model, lenses = tiny(kind, num_hidden_layers=4, **changes), fitted(monkeypatch)
    result = lens(model, "--agreement", 0.5)
    assert result.status == 0, result.err
    engine = TorchEngine(ModelSettings(model="cut"))
    assert len({path.stat().st_mode for path in engine.checkpoint.folder.iterdir()}) == 1
    about = json.loads((engine.checkpoint.folder / "lens.json").read_text())
    tuned = [float(line.split()[2]) for line in result.out.splitlines()[2:5]]
    assert engine.config.num_hidden_layers == about["blocks"] == 1 + [share >= 0.5 for share in tuned].index(True)
    expected = lens_logprobs(model, about["blocks"], lenses[-1], engine.prompts.build_all(SHARDS))
    assert largest_gap(await engine.read(SHARDS), expected) < 1e-3
    unmapped = lens_logprobs(model, about["blocks"], lambda x: x, engine.prompts.build_all(SHARDS))
    assert np.abs(expected[0] - unmapped[0]).max() > 0.05
    await engine.start()  # though it has no mass on the labels of other questions
    engine.close()


def attentive(folder, idle_blocks=0):
    """A random model whose choice depends on the state, and whose last blocks do nothing."""
    model = AutoModelForCausalLM.from_pretrained(folder)
    for number, layer in enumerate(reversed(model.model.layers)):
        layer.self_attn.q_proj.weight.data *= 10
        for output in (layer.self_attn.o_proj, layer.mlp.down_proj):
            output.weight.data *= number >= idle_blocks
    model.save_pretrained(folder)
    return folder


def test_blocks_that_do_nothing_are_cut(lens, tiny):
    assert "Wrote 2 of 4 blocks to cut. They agree on 1.000" in lens(attentive(tiny(num_hidden_layers=4), 2)).out


def test_where_no_depth_passes_nothing_is_written(lens, tiny, tmp_path):
    result = lens(attentive(tiny()))
    assert (result.status, "nothing was written" in result.out) == (3, True)
    assert sorted(path.name for path in tmp_path.cwd().iterdir()) == ["q.json", "states.csv"]


def test_what_cannot_work_is_refused_before_the_model_runs(lens, tiny, tmp_path):
    assert "at least 60 distinct states, and has 10" in lens("unknown", "--sample", 10).err
    assert "one of the kinds granite, llama" in lens(tiny("gpt2")).err
    (tmp_path.cwd() / "q.json").write_text(json.dumps({"q": QUESTIONS["q"] | {"criteria": {"one": None}}}))
    assert "no question with two options" in lens("unknown").err
    (tmp_path.cwd() / "cut").mkdir()
    assert "exists already" in lens("unknown").err
