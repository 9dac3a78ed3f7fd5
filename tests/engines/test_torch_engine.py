import asyncio
import json
import random
import shutil

import numpy as np
import pytest
import torch
from support.reference import CHOICE, NOUL, SHARDS, STATE, largest_gap, plain_logprobs, wide
from transformers import AutoConfig, AutoModelForCausalLM

from anyjev_core.errors import EngineError, SetupError, TooManyTokensError
from anyjev_deployments.engines.checkpoint import fetch
from anyjev_deployments.engines.torch.engine import TorchEngine
from anyjev_deployments.engines.torch.packed_attention import PACKABLE
from anyjev_deployments.engines.torch.passes import PackedPasses
from anyjev_deployments.settings import ModelSettings
from anyjev_deployments.shards import Reading, Shard


def engine_for(folder, max_prompt_tokens=None, **args):
    args = {"device": "cpu", **args}
    return TorchEngine(
        ModelSettings(model=str(folder), dtype="float32", max_prompt_tokens=max_prompt_tokens, engine_args=args)
    )


@pytest.fixture
def tiny(tmp_path, small_model):
    """Makes a model of any architecture, with random weights and a real tokenizer."""

    def make(model_type="llama", seed=0, **changes):
        sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 49152}
        if model_type != "gpt2":
            sizes |= {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8, "max_position_embeddings": 4096}
        if model_type == "qwen3_moe":
            sizes |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
        torch.manual_seed(seed)
        config = AutoConfig.for_model(model_type, pad_token_id=0, initializer_range=0.2, **sizes, **changes)
        AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(small_model / name, tmp_path)
        return tmp_path

    return make


async def test_a_real_model_matches_a_plain_pass_cold_and_from_the_cache(small_model):
    engine = engine_for(small_model)
    prompts = engine.prompts.build_all(SHARDS)
    expected = plain_logprobs(small_model, prompts)
    cold, warm = await engine.read(SHARDS), await engine.read(SHARDS)
    assert largest_gap(cold, expected) < 1e-3
    assert largest_gap(warm, expected) < 1e-3
    assert cold[0].computed_tokens == len(prompts[0])
    assert cold[1].computed_tokens == len(prompts[1].segments[-1])
    assert [reading.computed_tokens for reading in warm] == [len(prompt.segments[-1]) for prompt in prompts]


@pytest.mark.parametrize(
    ("model_type", "changes", "packed"),
    [
        *((name, {}, True) for name in sorted(PACKABLE)),
        ("gpt2", {}, False),
        ("gemma2", {"sliding_window": 16}, False),
        ("mistral", {"sliding_window": 16}, False),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, False),
    ],
)
async def test_every_architecture_is_exact_on_its_path(tiny, model_type, changes, packed):
    folder = tiny(model_type, **changes)
    engine = engine_for(folder, batch_tokens=100, cpu_kernels="plain" if model_type == "gemma2" else "onednn")
    assert isinstance(engine.passes, PackedPasses) == packed
    expected = plain_logprobs(folder, engine.prompts.build_all(SHARDS))
    assert largest_gap(await engine.read(SHARDS) + await engine.read(SHARDS), expected * 2) < 1e-3


async def test_values_stay_exact_while_a_tiny_cache_is_fought_over(tiny):
    folder, rng = tiny(), random.Random(0)
    engine = engine_for(folder, max_prompt_tokens=800, cache_mib=0, batch_tokens=600)
    states = [f"{index} " + "word " * rng.choice([1, 40, 650]) for index in range(8)]
    layouts = ["state-first", "options-first"]
    calls = [
        [Shard(rng.choice(states), rng.choice([CHOICE, NOUL]), rng.randrange(2), rng.choice(layouts)) for _ in range(5)]
        for _ in range(12)
    ]
    abandoned = [asyncio.create_task(asyncio.wait_for(engine.read(call), 0.02)) for call in calls[:4]]
    readings = [reading for call in await asyncio.gather(*map(engine.read, calls)) for reading in call]
    await asyncio.gather(*abandoned, return_exceptions=True)
    prompts = engine.prompts.build_all([shard for call in calls for shard in call])
    assert largest_gap(readings, plain_logprobs(folder, prompts)) < 1e-3
    engine.passes.clear_cache()
    assert sorted(engine.passes._tree._free) == list(range(800))


async def test_255_options_are_read_exactly(tiny):
    folder = tiny()
    engine, shards = engine_for(folder), [Shard("bin 7", wide(255), 127)]
    assert largest_gap(await engine.read(shards), plain_logprobs(folder, engine.prompts.build_all(shards))) < 1e-3


async def test_a_cancelled_read_is_not_computed(tiny):
    engine, passes = engine_for(tiny(), batch_tokens=1), []
    run = engine.passes.run
    engine.passes.run = lambda jobs: (passes.append(len(jobs)), run(jobs))
    task = asyncio.create_task(engine.read([Shard(f"{index} {STATE}", CHOICE, 0) for index in range(200)]))
    while not passes:
        await asyncio.sleep(0)
    task.cancel()
    await engine.read([Shard("Next.", NOUL, 0)])
    assert len(passes) < 20


async def test_short_prompts_pass_a_long_one_but_not_for_ever(tiny):
    engine, passes = engine_for(tiny(), batch_tokens=512), []
    run = engine.passes.run
    engine.passes.run = lambda jobs: (passes.append(len(jobs)), run(jobs))
    long = asyncio.create_task(engine.read([Shard("word " * 3900, NOUL, 0)]))
    while not passes:
        await asyncio.sleep(0)
    await engine.read([Shard("Short.", NOUL, 0)])
    assert not long.done()

    async def keep_asking(caller):
        for number in range(100):
            if long.done():
                return True
            await engine.read([Shard(f"{caller} {number} " + "word " * 400, NOUL, 0)])
        return False

    assert all(await asyncio.gather(*map(keep_asking, range(4))))


async def test_a_failed_pass_or_a_long_prompt_spoils_only_its_own_shards(tiny):
    folder = tiny()
    engine = engine_for(folder, max_prompt_tokens=200)
    too_long, fine = await engine.read([Shard("word " * 200, NOUL, 0), Shard("word", NOUL, 0)])
    assert (type(too_long), type(fine)) == (TooManyTokensError, Reading)
    hook = engine.passes._model.model.layers[0].register_forward_pre_hook(lambda *_: 1 / 0)
    assert isinstance((await engine.read(SHARDS[:1]))[0], EngineError)
    hook.remove()
    assert largest_gap(await engine.read(SHARDS), plain_logprobs(folder, engine.prompts.build_all(SHARDS))) < 1e-3


async def test_a_failed_pass_spares_a_long_prompt_that_it_had_passed(tiny):
    engine = engine_for(tiny(), batch_tokens=512)

    def fail_on_few_tokens(_, inputs):
        if inputs[0].shape[1] in range(200, 260):
            raise ValueError

    hook = engine.passes._model.model.layers[0].register_forward_pre_hook(fail_on_few_tokens)
    long = asyncio.create_task(engine.read([Shard("word " * 3500, NOUL, 0)]))
    while engine._clock < 512:
        await asyncio.sleep(0)
    assert isinstance((await engine.read([Shard("other " * 200, NOUL, 0)]))[0], EngineError)
    hook.remove()
    assert isinstance((await long)[0], Reading)


async def test_a_model_that_does_not_answer_with_labels_is_refused(tiny):
    with pytest.raises(SetupError, match="min_answer_mass"):
        await engine_for(tiny()).start()


async def test_int8_is_close_does_not_depend_on_its_batch_and_has_its_own_profiles(tiny):
    folder = tiny()
    exact, rough = engine_for(folder), engine_for(folder, cpu_kernels="int8")
    together = await rough.read(SHARDS)
    assert 1e-4 < largest_gap(together, [reading.logprobs for reading in await exact.read(SHARDS)]) < 0.5
    assert np.allclose((await rough.read(SHARDS[5:6]))[0].logprobs, together[5].logprobs, atol=0.05)
    assert exact.card.identity != rough.card.identity


def test_new_weights_in_a_folder_are_a_new_revision(tiny):
    assert fetch(str(tiny(seed=1))).revision == fetch(str(tiny(seed=1))).revision != fetch(str(tiny(seed=2))).revision


async def test_a_full_read_of_banking20_computes_at_most_3300_tokens(tiny, shared, start_router):
    """The count depends on the tokenizer alone, so the weights are small ones."""
    task = shared / "data" / "banking20"
    model = {"model": str(tiny()), "engine": "torch", "min_answer_mass": 0, "replicas": 2}
    router = await start_router(model=model)
    state = json.loads((task / "test.jsonl").read_text().splitlines()[1])["state"]
    questions = json.loads((task / "questions.json").read_text())
    response = await router.decide_dict({"model": "jev-latest", "state": state, "questions": questions})
    assert response["answers"]["intent"]["x_anyjev"]["rotations_read"] == 20
    assert response["x_anyjev"]["computed_tokens"] <= 3300


async def test_twenty_questions_on_a_long_state_cost_less_than_two(tiny, start_router):
    router = await start_router(model={"model": str(tiny()), "engine": "torch", "min_answer_mass": 0, "replicas": 2})

    async def cost(questions):
        asked = {f"q{n}": {"type": "noul", "instructions": f"Does it mention topic {n}?"} for n in range(questions)}
        body = {"model": "jev-latest", "state": f"{questions}" + " word" * 2000, "questions": asked}
        return (await router.decide_dict(body))["x_anyjev"]["computed_tokens"]

    one = await cost(1)
    assert 2000 < one < await cost(20) <= 2 * one
