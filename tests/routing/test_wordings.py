"""Which version of the prompt a question is read in, on a model that has several."""

import asyncio
import json
from dataclasses import replace

import numpy as np
import pytest
from support.listening import listening
from support.local import body
from support.planted import PlantedEngine

from anyjev_cluster.workflows.journal import Journal
from anyjev_core.api.admin import PublishRequest, TraceRequest
from anyjev_core.api.errors import EngineError, InvalidRequestError
from anyjev_core.api.questions import Choice
from anyjev_core.api.requests import FeedbackRequest
from anyjev_core.fit.shortcut import fit
from anyjev_core.reading.trace import Trace


def choice(options, first="A"):
    """The versions differ for it, unless it is given another first option."""
    return Choice(criteria=dict.fromkeys([first, *(f"option {number}" for number in range(1, options))]))


@pytest.fixture
def upgrade(start_router, monkeypatch):
    """Starts a router on the same store, whose model has these later versions."""

    async def start(*later, **args):
        def init(self, settings, init=PlantedEngine.__init__):
            init(self, settings)
            identity = self.card.identity.model_copy(update={"prompt_version": 1})
            self.card = replace(self.card, identity=identity, later_wordings=later)

        with monkeypatch.context() as patch:
            patch.setattr(PlantedEngine, "__init__", init)
            return await start_router(**args)

    return start


async def versions_read(router, question):
    started = router.reader.engines[0].started
    started.clear()
    await router.ask("x", question)
    return {shard.wording for shards in started for shard in shards}


async def publish(router, question, version=None):
    read = await router.trace(TraceRequest(states=["x"], question=question, prompt_version=version))
    trace = Trace(read.identity, question, read.layout, np.array(read.logprobs), np.array([-1]), np.array(["x"]))
    profile = fit(trace, prior_strength=1.0)
    return await router.catalogue.publish(profile.key, PublishRequest(profile=profile))


async def test_a_question_with_a_profile_keeps_its_version_and_a_new_one_gets_the_newest(upgrade):
    before = await upgrade()
    entry = await publish(before, choice(3))
    after = await upgrade(2)
    assert await after.ask("y", choice(3)) == await before.ask("y", choice(3))
    assert (await versions_read(after, choice(3)), await versions_read(after, choice(4))) == ({1}, {2})
    assert (await after.trace(TraceRequest(states=[], question=choice(3)))).profile_key == entry.key
    assert (await after.catalogue.show(entry.key)).served

    await after.catalogue.reset(entry.key)
    assert await versions_read(after, choice(3)) == {2}


async def test_a_question_whose_versions_are_the_same_has_one_key_and_one_lookup(upgrade, monkeypatch):
    question, pinned, router = choice(3, "billing"), await upgrade(), await upgrade(2)
    entry, looked_up, lookup = await publish(pinned, question), [], router.profiles.lookup
    monkeypatch.setattr(router.profiles, "lookup", lambda keys: looked_up.extend(keys) or lookup(keys))
    assert (await router.ask("x", question))["x_anyjev"]["profile"] == entry.version
    assert looked_up == [entry.key]
    assert entry.served and (await router.catalogue.show(entry.key)).served


async def test_samples_without_a_profile_keep_their_version_too(upgrade):
    before = await upgrade()
    for state in "abcde":
        await before.ask(state, choice(3))
    await before.settled()
    assert await versions_read(await upgrade(2), choice(3)) == {1}


async def test_an_imported_older_profile_is_served_and_the_newer_one_is_shown_as_not(upgrade):
    router = await upgrade(2)
    newer = await publish(router, choice(3))
    assert (newer.served, newer.full_profile.identity.prompt_version) == (True, 2)
    older = await publish(router, choice(3), version=1)
    assert (older.served, (await router.catalogue.show(newer.key)).served) == (True, False)
    assert await versions_read(router, choice(3)) == {1}
    with pytest.raises(InvalidRequestError, match="prompt_version"):
        await publish(router, choice(3), version=3)


async def test_a_recording_and_a_profile_s_file_go_on_in_their_version(upgrade, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "q.json").write_text(f'{{"q": {choice(3).model_dump_json()}}}')
    (tmp_path / "s.csv").write_text("\n".join(["state", *map(str, range(20))]))

    async def versions_used(router, command, *more):
        (started := router.reader.engines[0].started).clear()
        async with listening(router) as url:
            result = await asyncio.to_thread(run, command, "--questions", "q.json", "s.csv", "--url", url, *more)
        assert result.status == 0, result.err
        return {shard.wording for shards in started for shard in shards}

    before, after = await upgrade(), await upgrade(2)
    await versions_used(before, "calibrate", "-o", "profile.json")
    assert await versions_used(after, "eval", "--profile", "profile.json") == {1}
    with monkeypatch.context() as patch:
        patch.setattr(Journal, "remove", lambda _: None)  # as if it were cut short
        await versions_used(before, "record", "-o", "old.npz", "--sample", 5)
    assert await versions_used(after, "record", "-o", "old.npz") == {1}
    assert await versions_used(after, "record", "-o", "new.npz") == {2}


def shown(router):
    return [len(shard.question.options) for call in router.reader.engines[0].started for shard in call]


async def test_past_26_options_a_new_question_is_a_runoff_and_a_stored_one_keeps_its_answers(upgrade):
    before = await upgrade(2)
    entry = await publish(before, choice(60))
    after = await upgrade(2, 3)
    assert await after.ask("y", choice(60)) == await before.ask("y", choice(60))
    assert (await after.catalogue.show(entry.key)).served and set(shown(after)) == {60}
    assert await versions_read(after, choice(26)) == {2}

    await after.catalogue.reset(entry.key)
    assert (await versions_read(after, choice(60)), shown(after)) == ({3}, [20, 20, 20, 10, 10, 10, 10])
    usual = await after.ask("option 7", choice(60))
    asked = await after.ask("option 7", choice(60), runoff=10, rotations=4)
    assert usual["probabilities"] == pytest.approx(asked["probabilities"], rel=1e-5)
    request = body("option 7", choice(60))
    replies = [await after.decide_dict(request | {"x_anyjev": how}) for how in ({}, {"runoff": 10})]
    assert replies[0]["usage"] == replies[1]["usage"]
    assert (usual["x_anyjev"]["stage"], usual["x_anyjev"]["answer_mass"]) == ("runoff", pytest.approx(0.9))


async def test_a_runoff_is_calibrated_evaluated_and_taught_as_a_full_read_is(upgrade, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    router, question = await upgrade(2, 3), choice(30, "billing")
    names = [f"option {10 + row % 20}" for row in range(300)]
    (tmp_path / "q.json").write_text(f'{{"q": {question.model_dump_json()}}}')
    (tmp_path / "s.csv").write_text("\n".join(["state,label", *(f"{n} row {r},{n}" for r, n in enumerate(names))]))
    async with listening(router) as url:
        given = ("--questions", "q.json", "s.csv", "--url", url)
        assert (await asyncio.to_thread(run, "calibrate", *given, "--max-error", 0.1)).status == 0
        evaluated = json.loads((await asyncio.to_thread(run, "eval", *given, "--sample", 20, "--json")).out)
    how = (await router.ask("option 12 again", question))["x_anyjev"]
    assert (evaluated["accuracy"] > 0.7, how["stage"], how["calibrated"], how["accept"]) == (True, "runoff", True, True)
    once = await router.ask("option 12 again", question, rotations=1)
    assert (once["choice"], once["x_anyjev"]["calibrated"], once["x_anyjev"]["accept"]) == ("option 12", False, None)
    request = FeedbackRequest(
        model="jev-latest", state="option 13 too", questions={"q": question}, labels={"q": "option 13"}
    )
    entry = await router.catalogue.show((await router.feedback.accept(request)).keys["q"])
    assert (entry.served, entry.labels, set(shown(router))) == (True, 301, {15, 6})


async def test_a_failed_heat_fails_its_state_alone_and_a_layout_applies_to_the_heats(upgrade):
    router, question = await upgrade(2, 3), choice(30)
    (engine,) = router.reader.engines
    await router.trace(TraceRequest(states=["x"], question=question, layout="options-first"))
    assert [shard.layout[0] for call in engine.started for shard in call] == list("oossss")
    reading = engine.reading
    engine.reading = lambda shard: EngineError("planted") if shard.state == "b" else reading(shard)
    results = (await router.decide_batch_dict(body(None, question) | {"states": list("abc")}))["results"]
    assert ["error" in result for result in results] == [False, True, False]
