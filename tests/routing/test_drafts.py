"""A cheaper model before the rotations, learned from traffic by the router's own code. The models are simulated."""

import asyncio
import random
from dataclasses import replace

import numpy as np
import pytest
from support.local import replaying
from support.synthetic import saved, simulated_trace
from support.traffic import only_entry, publish, recorded, send, stream

from anyjev_cluster.launch.config import load_config
from anyjev_core.api.errors import EngineError, SetupError
from anyjev_core.eval.evaluation import evaluate
from anyjev_core.fit.from_file import calibrate
from anyjev_core.fit.from_traffic import TrafficPolicy
from anyjev_core.fit.goals import FitGoals
from anyjev_core.reading.identity import ModelIdentity
from anyjev_core.stages.draft import unfitted_draft
from anyjev_deployments.learning import sample_buffer
from anyjev_deployments.settings import parse_settings
from anyjev_deployments.shards import ReplicaLostError

TRACE, COST = simulated_trace(6000, options=10, signal=4.0), 0.1
SMALL = ModelIdentity(model="small", dtype="float32")


def drafted(trace, seed=0, noise=0.6, sees=1.0):
    """A model that sees what the full read does, faintly, through noise and with a bias of its own."""
    rng = np.random.default_rng(seed)
    logits = sees * trace.logprobs.mean(axis=1) + noise * rng.normal(size=(len(trace), 10)) + np.linspace(0, 5, 10)
    logprobs = logits / 3 - np.logaddexp.reduce(logits / 3, axis=-1, keepdims=True)
    return replace(trace, identity=SMALL, logprobs=np.repeat(logprobs[:, None], 10, axis=1).astype(np.float32))


@pytest.fixture
def start(start_router, tmp_path):
    random.seed(0)

    def start(draft, **args):
        model = replaying(saved(TRACE, tmp_path / "main.npz"))
        if draft is None:
            return start_router(model=model, **args)
        other = replaying(saved(draft, tmp_path / "draft.npz")) | {"model": "small"}
        return start_router(model=model | {"draft": "small", "draft_cost": COST}, others=[other], **args)

    return start


def has_draft(profile):
    return profile.plans()[0].stages[0].kind == "draft"


async def served(router, rows):
    """The answers, their mean cost, and the share that claim the bound and differ from the reference."""
    answers = await send(router, TRACE.question, rows, 50)
    profile = (await only_entry(router)).full_profile
    reference = np.array(TRACE.options)[profile.full_read.fixed_plan().replay(TRACE)[0].argmax(axis=-1)[rows]]
    wrong = (answers.choice != reference) & answers.disagreement_bound.astype(bool)
    return answers, answers.rotations_read.mean() + COST * has_draft(profile), wrong.mean()


async def test_a_good_draft_halves_the_cost_and_the_rotations_stand_in_for_it(start, tmp_path):
    router = await start(drafted(TRACE))
    await send(router, TRACE.question, range(600), 50)
    answers, cost, wrong = await served(router, range(600, 2600))
    assert set(answers.stage) == {"draft", "rotations"} and set(answers.disagreement_bound) == {0.01} and wrong <= 0.01
    one = await router.decide_dict(
        {"model": "jev-latest", "state": "0", "questions": {"q": TRACE.question.model_dump()}}
    )
    assert one["answers"]["q"]["x_anyjev"]["stage"] == "draft" and one["usage"]["input_tokens"] > 0
    assert set((await send(router, TRACE.question, range(20), rotations="all")).stage) == {"rotations"}
    evaluation = evaluate(await recorded(router, TRACE, range(600, 900)), (await only_entry(router)).full_profile)
    assert evaluation.stages["draft"] == np.mean(answers.stage[:300] == "draft") and not evaluation.unread_stages
    assert evaluation.mean_rotations == answers.rotations_read[:300].mean()
    assert evaluate(TRACE.rows(np.arange(9)), (await only_entry(router)).full_profile).unread_stages == ["draft"]

    small = router.models.by_name["small"].dispatcher.reader
    small.engines[0]._reading = lambda shard: EngineError("planted")
    failed, _, _ = await served(router, range(300))
    assert (set(failed.rotations_read), set(failed.disagreement_bound)) == ({10}, {None})
    small.by_name = {}
    away, _, wrong = await served(router, range(600, 1600))
    assert router.models.ready() and set(away.stage) == {"rotations"} and set(away.disagreement_bound) == {0.01}
    assert wrong <= 0.01

    plain = await start(None, store={"data_dir": tmp_path / "plain"})
    await send(plain, TRACE.question, range(600), 50)
    assert cost <= (await served(plain, range(600, 1600)))[1] / 2


async def test_a_draft_is_learned_from_readings_that_come_after_their_request_s_report(start, monkeypatch):
    monkeypatch.setattr(sample_buffer, "_COUNTS_EVERY_S", 0)
    router = await start(drafted(TRACE), learning={"epsilon": 0.05})
    small = router.models.by_name["small"].dispatcher.reader
    read = small.read

    async def late(replica, wave):
        while router.sample_buffer._open:
            await asyncio.sleep(0.001)
        return await read(replica, wave)

    small.read = late
    await send(router, TRACE.question, range(500), 50)
    assert has_draft((await only_entry(router)).full_profile)


async def test_a_useless_draft_is_left_out_and_is_not_read(start):
    router = await start(drafted(TRACE, sees=0))
    await send(router, TRACE.question, range(600), 50)
    small = router.models.by_name["small"].dispatcher.reader
    before = await small.total("shards")
    answers, _, _ = await served(router, range(600, 1000))
    assert set(answers.stage) == {"rotations"} and set(answers.disagreement_bound) == {0.01}
    assert await small.total("shards") - before < 20, "only by audits"


async def test_a_draft_that_is_added_is_learned_and_one_that_drifts_is_suspended(start):
    await send(await start(None), TRACE.question, range(600), 50)
    good, bad = drafted(TRACE), drafted(TRACE.rows(np.arange(len(TRACE))[::-1]))
    drifting = replace(good, logprobs=np.concatenate([good.logprobs[:3000], bad.logprobs[3000:]]))
    router = await start(drifting, learning={"audit_rate": 0.2})
    await send(router, TRACE.question, range(800), 50)
    assert has_draft((await only_entry(router)).full_profile)
    await send(router, TRACE.question, range(3000, 3800), 50)
    assert any("audits show" in profile.change for profile in router.published.values())
    answers, _, wrong = await served(router, range(3800, 4300))
    assert set(answers.stage) == {"rotations"} and set(answers.disagreement_bound) == {0.01} and wrong <= 0.01


async def test_sorted_and_repeated_traffic_gets_no_false_claims_and_labels_end_the_draft(start):
    router = await start(drafted(TRACE))
    await send(router, TRACE.question, range(600), 50)
    learned = (await only_entry(router)).full_profile
    await publish(router, calibrate(TRACE.rows(np.arange(60)), FitGoals(), learned).profile)
    answers = await send(router, TRACE.question, range(100), 50)
    assert answers.calibrated.all() and set(answers.stage) == {"rotations"} and answers.disagreement_bound.all()
    await publish(router, learned)
    answers, _, wrong = await served(router, stream(TRACE.rows(np.arange(1000)), 0, "sorted", 1000))
    assert wrong <= 0.01 and "draft" in answers.stage and answers.disagreement_bound.astype(bool).mean() < 0.2


def blind(router, to):
    """Makes the draft fail on the rows for which `to` holds."""
    (engine,) = router.models.by_name["small"].dispatcher.reader.engines
    reading = engine._reading
    engine._reading = lambda shard: EngineError("planted") if to(int(shard.state)) else reading(shard)


async def test_a_draft_pays_for_the_full_reads_of_states_that_it_cannot_read(start):
    router = await start(drafted(TRACE), learning={"epsilon": 0.05})
    blind(router, lambda row: row % 3 == 0)
    await send(router, TRACE.question, range(600), 50)
    profile = (await only_entry(router)).full_profile
    assert profile.is_active and not has_draft(profile)


async def test_states_that_a_draft_cannot_read_are_in_the_next_certificate_s_sample(start):
    router = await start(drafted(TRACE), learning={"epsilon": 0.05, "audit_rate": 1})
    await send(router, TRACE.question, range(500), 50)
    blind(router, lambda row: row >= 525)
    answers = await send(router, TRACE.question, range(500, 600), 50)
    assert answers.disagreement_bound.astype(bool).sum() == 25 and (await only_entry(router)).samples == 100


@pytest.mark.usefixtures("virtual_time")
async def test_no_request_waits_for_a_lost_draft_s_successor(start):
    router = await start(drafted(TRACE), learning={"epsilon": 0.05})
    await send(router, TRACE.question, range(500), 50)
    small = router.models.by_name["small"].dispatcher.reader

    async def read(replica, wave):  # as Serve does: a call to no replica waits for one
        if not small.by_name:
            await asyncio.Future()
        small.by_name = {}
        raise ReplicaLostError("planted")

    small.read = read
    answers = await send(router, TRACE.question, range(500, 900), 400, deadline_s=60)
    assert (set(answers.rotations_read), set(answers.disagreement_bound)) == ({10}, {None})


def test_the_bound_holds_over_many_samples_whichever_way_wins():
    policy, broken, used = TrafficPolicy("shrinking", "auto", 0.05, 0.1, looks=1), 0, 0
    offer = unfitted_draft(SMALL, COST, 10)
    trace = TRACE.with_readings({offer.source: drafted(TRACE, noise=2.5).logprobs[:, :1]})
    for seed in range(40):
        order, profile = np.random.default_rng(seed).integers(len(trace), size=600), None
        while needed := policy.samples_needed(profile):
            profile = policy.advance(profile, trace.rows(order[:needed]), np.ones(needed, int), [offer])
        choices = [one.replay(trace)[0].argmax(axis=-1) for one in (*profile.whole_plans, *profile.shortcut_plans)]
        broken, used = broken + any((own != choices[0]).mean() > 0.05 for own in choices[1:]), used + has_draft(profile)
    assert 10 <= used < 40 and broken <= 4


def test_the_flag_serves_the_draft_and_a_bad_one_is_refused():
    main, draft = load_config(draft="short").app.args.models
    assert (main.draft, draft.model) == ("short", "short")
    for models, message in [
        ([{"model": "a", "draft": "a"}], "another of the models"),
        ([{"model": "a", "draft": "b"}], "another of the models"),
        ([{"model": "a", "draft": "b"}, {"model": "b", "autoscaling": {"min": 0, "max": 1}}], "at least 1"),
        ([{"model": "a", "draft": "b", "engine": "vllm-server"}, {"model": "b"}], "draft_cost is needed"),
    ]:
        with pytest.raises(SetupError, match=message):
            parse_settings({"models": models})
