"""The vLLM engine alone, on tiny random models. Each start takes most of a minute."""

import asyncio
import shutil
from importlib.resources import files

import pytest
from support.lens import fitted, lens_logprobs, write_inputs
from support.reference import (
    NOUL,
    SHARDS,
    STATE,
    conversation,
    largest_gap,
    plain_logprobs,
    tokens_after_the_state,
    tokens_beyond_each_turn,
    wide,
)
from support.servers import VLLM_ON_A_CPU

from anyjev_deployments.engines.base import load_engine
from anyjev_deployments.engines.priority import BATCH_PATIENCE_STEPS
from anyjev_deployments.prompts.builder import Prompt
from anyjev_deployments.settings import ModelSettings
from anyjev_deployments.shards import Reading, Scheduling, Shard

pytestmark = pytest.mark.vllm
SIZES = {"hidden_size": 128, "intermediate_size": 64, "head_dim": 64}
SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 64}
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4, "num_experts": 2, "num_experts_per_tok": 2},
    **{"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64},
}
ROTATIONS = [Shard(STATE * 8, wide(20), rotation) for rotation in range(3)]


@pytest.fixture
async def start(monkeypatch):
    for name, value in (VLLM_ON_A_CPU | {"OMP_NUM_THREADS": "1", "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}).items():
        monkeypatch.setenv(name, value)
    engines = []

    async def start(folder, dtype, head_dtype="auto", **args):
        given = {"dtype": dtype, "head_dtype": head_dtype, "engine_args": {"enforce_eager": True, **args}}
        engines.append(load_engine(ModelSettings(model=str(folder), engine="vllm", min_answer_mass=0, **given)))
        await engines[-1].start()
        return engines[-1]

    yield start
    for engine in engines:
        engine.close()


async def shares_computed(engine, shards, tolerance):
    readings = await engine.read(shards)
    assert largest_gap(readings, plain_logprobs(engine.checkpoint.folder, engine.prompts.build_all(shards))) < tolerance
    return [reading.computed_tokens / reading.prompt_tokens for reading in readings]


@pytest.mark.long
async def test_a_sliding_window_model_is_exact_computes_a_state_once_and_starves_nobody(tiny, start):
    engine = await start(tiny("gemma3_text", **SIZES, **SLIDING), "float32", block_size=32, max_num_batched_tokens=512)
    assert max((await shares_computed(engine, ROTATIONS, 1e-3))[1:]) < 0.3
    await shares_computed(engine, [*SHARDS, Shard("bin 7", wide(255), 127)], 1e-3)
    ended = []

    async def ask(caller, count, priority):
        for number in range(count):
            (reading,) = await engine.read(
                [Shard(f"{caller} {number} " + "word " * 450, NOUL, 0, scheduling=Scheduling(priority))]
            )
            ended.append((priority, reading.computed_tokens))

    await asyncio.gather(*(ask(caller, 5, "live") for caller in range(6)), ask("file", 1, "batch"))
    passed = [priority for priority, _ in ended].index("batch")
    assert BATCH_PATIENCE_STEPS <= sum(tokens for _, tokens in ended[:passed]) / 512 < BATCH_PATIENCE_STEPS + 8


@pytest.mark.long
async def test_a_hybrid_model_computes_a_state_once_and_a_float32_head_has_no_ties(tiny, start):
    engine = await start(tiny("qwen3_next", **SIZES, **HYBRID), "bfloat16", head_dtype="float32")
    first, *others = await shares_computed(engine, ROTATIONS, 0.3)
    prompt = engine.prompts.build_all(ROTATIONS)[0]
    assert max(others) <= (tokens_after_the_state(prompt) + 32) / len(prompt) < 0.5 < first < 1.01
    turns = conversation(as_json=True)
    readings = [(await engine.read([shard]))[0] for shard in turns]
    assert max(tokens_beyond_each_turn(engine.prompts.build_all(turns), readings)) <= 32
    (reading,) = await engine.score([Prompt(((1, 2, 3),), tuple((token,) for token in range(1000)))], "live")
    assert len(set(reading.logprobs)) > 990


@pytest.mark.long
async def test_a_hybrid_model_starts_though_vllm_refuses_our_unit_of_matching(tiny, start, monkeypatch):
    monkeypatch.setattr("anyjev_deployments.engines.vllm.arguments.MATCH_TOKENS", 77)
    engine = await start(tiny("qwen3_next", **SIZES, **HYBRID), "bfloat16")
    assert await shares_computed(engine, ROTATIONS, 0.3) == [1, 1, 1]


@pytest.mark.long
async def test_a_lens_s_folder_gives_the_lens_s_own_log_probabilities(tiny, start, run, tmp_path_factory, monkeypatch):
    model = tiny("granite", **SIZES, num_hidden_layers=3, tie_word_embeddings=True, logits_scaling=8)
    monkeypatch.chdir(folder := tmp_path_factory.mktemp("lens"))
    write_inputs(folder)
    lenses = fitted(monkeypatch)
    assert not run(
        "lens", "--model", model, "--questions", "q.json", "states.csv", "-o", "cut", "--agreement", 0.1
    ).status
    engine = await start(folder / "cut", "float32", block_size=32)
    expected = lens_logprobs(model, engine.config.num_hidden_layers, lenses[-1], engine.prompts.build_all(SHARDS))
    assert largest_gap(await engine.read(SHARDS), expected) < 1e-3


async def test_a_mistral_model_keeps_its_chat_template_where_vllm_is_installed(tiny):
    folder = tiny("mistral")
    shutil.copy(files("mistral_common") / "data" / "tekken_240911.json", folder / "tekken.json")
    engine = load_engine(ModelSettings(model=str(folder), engine="torch"))
    assert isinstance((await engine.read(SHARDS[:1]))[0], Reading)
