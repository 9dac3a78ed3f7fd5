import asyncio
import json
import random
import time

import numpy as np
import pytest
import torch
from support.reference import (
    CHOICE,
    NOUL,
    SHARDS,
    STATE,
    conversation,
    largest_gap,
    plain_logprobs,
    tokens_beyond_each_turn,
    wide,
)
from support.servers import ROOT

from anyjev_cluster.launch.config import load_config
from anyjev_core.api.errors import DeadlineError, EngineError, SetupError, TooManyTokensError
from anyjev_deployments.engines.checkpoint import fetch
from anyjev_deployments.engines.priority import BATCH_PATIENCE_STEPS
from anyjev_deployments.engines.torch.cores import usable_cores
from anyjev_deployments.engines.torch.cpu_kernels import Int8Linear, OneDnnLinear, has_kernels
from anyjev_deployments.engines.torch.engine import TorchEngine
from anyjev_deployments.engines.torch.packed_attention import PACKABLE
from anyjev_deployments.engines.torch.passes import PackedPasses
from anyjev_deployments.prompts.builder import Prompt
from anyjev_deployments.settings import ModelSettings
from anyjev_deployments.shards import Reading, Scheduling, Shard, Wave


def engine_for(folder, max_prompt_tokens=None, **args):
    args = {"device": "cpu", **args}
    return TorchEngine(
        ModelSettings(model=str(folder), dtype="float32", max_prompt_tokens=max_prompt_tokens, engine_args=args)
    )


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


def test_the_default_model_is_the_local_configs_with_the_same_longest_prompt(tiny, monkeypatch):
    (local,), (bare,) = (load_config(path).app.args.models for path in (ROOT / "configs" / "local.yaml", None))
    folder = tiny(max_position_embeddings=131_072)
    assert (bare.model, engine_for(folder).card.max_prompt_tokens) == (local.model, 32_768)
    monkeypatch.setattr("anyjev_deployments.engines.torch.engine.DEFAULT_MODEL", str(folder))
    assert engine_for(folder).card.max_prompt_tokens == local.max_prompt_tokens
    assert engine_for(folder, 9000).card.max_prompt_tokens == 9000


@pytest.mark.parametrize(
    ("model_type", "changes", "packed"),
    [
        *((name, {}, True) for name in sorted(PACKABLE)),
        ("gpt2", {}, False),
        ("mamba", {}, False),  # It reads a linear layer's weight itself.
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


@pytest.mark.parametrize("layout", ["state-first", "question-first", "options-first"])
@pytest.mark.parametrize("as_json", [False, True])
async def test_a_turn_added_to_a_conversation_costs_that_turn_and_the_question(tiny, layout, as_json):
    engine, shards = engine_for(folder := tiny()), conversation(layout, as_json)
    prompts, readings = engine.prompts.build_all(shards), [(await engine.read([shard]))[0] for shard in shards]
    assert prompts[0].state_tokens > 900 and max(tokens_beyond_each_turn(prompts, readings)) <= 32
    engine.passes.clear_cache()
    together, expected = await engine.read(shards[::-1]), plain_logprobs(folder, prompts)
    assert largest_gap(readings + together[::-1], expected * 2) < 1e-3


async def test_prompts_that_part_anywhere_stay_exact_in_a_tiny_cache(tiny):
    folder, rng = tiny(), random.Random(0)
    engine, prompts, readings = engine_for(folder, max_prompt_tokens=200, cache_mib=0, batch_tokens=150), [], []

    def segment():
        return tuple(token for _ in range(rng.randint(1, 6)) for token in [rng.choice([7, 7, 7, 8])] * 8)

    for _ in range(40):
        call = [Prompt(tuple(segment() for _ in range(rng.randint(1, 4))), ((1,), (2,))) for _ in range(5)]
        prompts, readings = prompts + call, readings + await engine.score(call, "live")
    assert largest_gap(readings, plain_logprobs(folder, prompts)) < 1e-3
    engine.passes.clear_cache()
    assert sorted(engine.passes._tree._free) == list(range(200))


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


def filling_a_pass(name, count, scheduling):
    return [Shard(f"{name} {number} " + "word " * 200, NOUL, 0, scheduling=scheduling) for number in range(count)]


async def test_live_work_passes_batch_work_but_not_for_ever(tiny):
    engine, ended = engine_for(tiny(), batch_tokens=256), []

    async def read(shard):
        (reading,) = await engine.read([shard])
        ended.append((shard.scheduling.priority, reading.computed_tokens))

    async def keep_asking(caller):
        for shard in filling_a_pass(caller, 8, Scheduling("live")):
            await read(shard)

    await engine.read(filling_a_pass("first", 1, Scheduling()))  # From now on, shards are queued in the order given.
    await asyncio.gather(*map(read, filling_a_pass("file", 3, Scheduling("batch"))), *map(keep_asking, range(3)))
    order = [priority for priority, _ in ended]
    passed = order.index("batch")
    assert order[passed : passed + 3] == ["batch"] * 3
    assert 0 <= sum(tokens for _, tokens in ended[:passed]) / 256 - BATCH_PATIENCE_STEPS < 1


async def test_expired_work_is_dropped_and_the_rest_of_its_call_is_read(tiny):
    engine, computed = engine_for(tiny(), batch_tokens=256), []
    run, deadline = engine.passes.run, time.monotonic() + 0.3

    def outlast_the_deadline(jobs):
        time.sleep(max(0, deadline + 0.2 - time.monotonic()))
        run(jobs)
        computed.extend(job for job in jobs if job.reading)

    engine.passes.run = outlast_the_deadline
    late, expiring = (filling_a_pass(str(at), 20, Scheduling(deadline=at)) for at in (deadline - 1, deadline))
    outcomes = await engine.read([*late, *expiring, Shard("Fine.", NOUL, 0)])
    assert list(map(type, outcomes)) == [DeadlineError] * 40 + [Reading]
    assert len(computed) <= 2


async def test_a_hung_engine_is_noticed_when_every_call_meets_its_deadline(tiny, start_router):
    model = {"model": str(tiny()), "engine": "torch", "min_answer_mass": 0, "stall_timeout_s": 0.1}
    replica = (await start_router(model=model)).reader.by_name["0"]
    replica._engine.score = lambda *_: asyncio.Event().wait()
    with pytest.raises(EngineError, match="answered nothing"):
        for _ in range(100):
            await replica.read(Wave([Shard("x", NOUL, 0, scheduling=Scheduling(deadline=time.monotonic() + 0.01))]))
            await replica.check_health()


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
    while engine._computed_tokens < 512:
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


@pytest.mark.parametrize(("kind", "gap"), [(OneDnnLinear, 0), (Int8Linear, 0.001)])
def test_a_packed_layer_still_shows_its_weight_and_bias(kind, gap):
    plain = torch.nn.Linear(64, 48)
    packed = kind(plain)
    assert (packed.weight - plain.weight).abs().max() <= gap and packed.bias is plain.bias
    assert packed.weight is packed.weight


async def test_packed_bfloat16_weights_read_as_plain_ones_do(tiny):
    given = {"model": str(tiny()), "dtype": "bfloat16"}
    packed, plain = (
        TorchEngine(ModelSettings(**given, engine_args={"device": "cpu", "cpu_kernels": kernels}))
        for kernels in ("onednn", "plain")
    )
    assert any(isinstance(part, OneDnnLinear) for part in packed.model.modules()) == has_kernels(torch.bfloat16)
    assert largest_gap(await packed.read(SHARDS), [reading.logprobs for reading in await plain.read(SHARDS)]) < 0.1
    assert packed.card.identity == plain.card.identity


async def test_a_float32_head_is_not_rounded_and_has_its_own_profiles(tiny):
    settings = ModelSettings(model=str(tiny()), dtype="bfloat16", engine_args={"device": "cpu"})
    plain, fine = TorchEngine(settings), TorchEngine(settings.model_copy(update={"head_dtype": "float32"}))
    prompt = Prompt(((1, 2, 3),), tuple((token,) for token in range(2000)))
    (rounded,), (unrounded,) = await plain.score([prompt], "live"), await fine.score([prompt], "live")
    assert len(set(rounded.logprobs)) < 1500 < 1990 < len(set(unrounded.logprobs))
    assert largest_gap([rounded], [unrounded.logprobs]) < 0.05
    assert (plain.card.identity.quantization, fine.card.identity.quantization) == (None, "head_dtype=float32")


OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM
class OwnConfig(LlamaConfig):
    model_type = "own"
class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


async def test_a_models_own_code_runs_only_when_trusted_and_counts_towards_its_revision(tiny, monkeypatch):
    folder = tiny()
    expected = [reading.logprobs for reading in await engine_for(folder).read(SHARDS)]
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(folder / "modules"))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "own", "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "own.py").write_text(OWN_CODE)
    with pytest.raises(SetupError, match="trust_remote_code"):
        engine_for(folder)
    assert not (folder / "modules").exists()
    engine = engine_for(folder, trust_remote_code=True)
    assert largest_gap(await engine.read(SHARDS), expected) < 1e-3
    (folder / "own.py").write_text(OWN_CODE + "# changed")
    assert engine_for(folder, trust_remote_code=True).card.identity != engine.card.identity


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {"cpu.max": "400000 100000"}, 4),
        ("0::/pod/box", {"pod/cpu.max": "250000 100000", "pod/box/cpu.max": "max 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("3:cpu,cpuacct:/unseen", {"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"}, 3),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 32),
    ],
)
def test_threads_stay_within_the_containers_quota(tmp_path, monkeypatch, membership, files, cores):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 32)
    for name, text in {"proc/self/cgroup": membership, **{f"sys/fs/cgroup/{n}": t for n, t in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cores(tmp_path) == cores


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
