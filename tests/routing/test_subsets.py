"""Reading only a choice's likely options, as a caller asks for it."""

import asyncio
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from support.local import body
from support.planted import PlantedEncoder, WordEncoder, merit
from support.synthetic import simulated_trace, with_embeddings
from support.traffic import publish

from anyjev_core.api.errors import InvalidRequestError, TooLargeError
from anyjev_core.api.questions import Choice, Noul
from anyjev_core.fit.head import fit_head
from anyjev_core.fit.shortcut import fit
from anyjev_core.reading.identity import ModelIdentity
from anyjev_core.reading.readout import probabilities
from anyjev_core.stages.head import HeadStage, Recipe
from anyjev_core.stages.subset import DROPPED, runoff

ENCODER = {"model": "planted"}


def choice(options):
    return Choice(instructions="Which?", criteria={f"topic{index:03}": None for index in range(options)})


def shown(router):
    return [shard.question.options for engine in router.reader.engines for call in engine.started for shard in call]


async def test_a_runoff_reads_its_best_options_again_and_the_others_keep_their_probabilities(start_router):
    router = await start_router()
    answer = await router.ask("topic007 please", choice(20), runoff=5)
    everything, finalists, again = shown(router)
    first = (await router.ask("topic007 please", choice(20), rotations=1))["probabilities"]
    assert (len(everything), set(finalists), again) == (20, set(sorted(first, key=first.get)[-5:]), finalists)
    for name, probability in answer["probabilities"].items():
        assert (probability == pytest.approx(first[name], rel=1e-5)) is (name not in finalists)
    how = answer["x_anyjev"]
    assert (answer["choice"], how["stage"], how["disagreement_bound"]) == ("topic007", "runoff", None)
    assert how["answer_mass"] == pytest.approx(0.9)


@pytest.mark.parametrize(("options", "keep", "finalists"), [(27, 4, 4), (77, 8, 8), (255, 2, 10)])
async def test_past_26_options_heats_send_their_best_on(start_router, options, keep, finalists):
    router = await start_router()
    answer = await router.ask("topic025 please", choice(options), runoff=keep, rotations="all")
    heats, final = shown(router)[:-finalists], shown(router)[-1]
    assert Counter(name for heat in heats for name in heat) == Counter(list(choice(options).criteria))
    assert len(final) == finalists and all(len(heat) <= 26 and set(heat) & set(final) for heat in heats)
    unbiased = probabilities(np.array([merit("topic025 please", name) for name in answer["probabilities"]]))
    assert answer["choice"] == "topic025"
    assert 0.5 < answer["probabilities"]["topic025"] / unbiased[25] < 2


def test_a_dropped_option_that_tied_in_its_heat_never_wins():
    stage, generator = runoff(52, 2), np.random.default_rng(0)
    for _ in range(40):
        values = np.full((stage.steps, 52), DROPPED)
        values[0] = -generator.uniform(1, 5, 52)
        values[0, [4, 6]] = -generator.uniform(0.7, 1)
        finalists = stage.finalists(values[0])
        values[1:, finalists] = -generator.uniform(0.7, 3, (2, 2))
        assert stage.scores(values[None])[0, -1].argmax() in finalists


async def test_a_shortlist_is_picked_by_likeness_and_gives_the_others_nothing(start_router):
    encoder = WordEncoder()
    router = await start_router(encoder=ENCODER, embeds=encoder)
    answer = await router.ask("topic031 or topic002 or topic017", choice(40), shortlist=3)
    assert shown(router) == [("topic002", "topic017", "topic031")] * 2
    assert {name for name, probability in answer["probabilities"].items() if probability} == set(shown(router)[0])
    how = answer["x_anyjev"]
    assert (answer["choice"], how["stage"], how["calibrated"]) == ("topic031", "shortlist", False)

    alone = await router.decide_dict(body("about topic040", choice(41), shortlist=1))
    assert (alone["answers"]["q"]["choice"], alone["answers"]["q"]["x_anyjev"]["stage"]) == ("topic040", "likeness")
    assert (len(shown(router)), alone["x_anyjev"]["computed_tokens"]) == (2, 0)
    assert encoder.texts[41:] == ["about topic040", "topic040"], "an option is embedded once, whichever list it is in"

    encoder.running = False
    how = (await router.ask("topic031", choice(40), shortlist=3))["x_anyjev"]
    assert (how["stage"], how["deferred"], how["degraded"]) == ("runoff", "encoder", True)


async def test_a_head_picks_the_shortlist_where_there_is_one(start_router):
    trace = with_embeddings(simulated_trace(200), signal=6)
    router = await start_router(encoder=ENCODER, embeds=PlantedEncoder(trace))
    trace = replace(trace, identity=ModelIdentity(model="planted", dtype="float32"))
    plain = fit(trace).without_shortcut()
    head = HeadStage(head=fit_head(trace, Recipe(encoder=True, rotations=0)))

    async def kept():
        answers = [await router.ask(str(row), trace.question, shortlist=2) for row in range(20)]
        right = [answer["probabilities"][trace.options[trace.labels[row]]] for row, answer in enumerate(answers)]
        return np.count_nonzero(right), answers[0]["x_anyjev"]["profile"]

    await publish(router, plain)
    by_likeness, unused = await kept()
    await publish(router, plain.but(stages=(head, plain.full_read), reference_stage="head"))
    assert (by_likeness < 12, unused, await kept()) == (True, None, (20, 2))


async def test_questions_with_nothing_to_drop_are_read_as_usual_and_a_subset_teaches_nothing(start_router):
    router = await start_router()
    questions = {"wide": choice(9), "narrow": choice(4), "noul": Noul(instructions="Is it?")}
    request = body(None, choice(2), runoff=4) | {"states": ["a", "b"]}
    request["questions"] = {name: question.model_dump() for name, question in questions.items()}
    answers = (await router.decide_batch_dict(request))["results"][0]["answers"]
    assert [answer["x_anyjev"]["stage"] for answer in answers.values()] == ["runoff", "rotations", "rotations"]
    await router.settled()
    known = (await router.catalogue.page("")).profiles
    assert all(entry.question != questions["wide"] for entry in known)


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"runoff": 1}, "from 2"),
        ({"runoff": True}, "from 2"),
        ({"shortlist": 0}, "from 1"),
        ({"runoff": 3, "shortlist": 3}, "give one"),
        ({"shortlist": 3}, "needs a cluster with an encoder"),
    ],
)
async def test_a_subset_that_cannot_be_read_is_refused(start_router, asked, message):
    with pytest.raises(InvalidRequestError, match=message):
        await (await start_router()).ask("a", choice(9), **asked)


async def test_heats_count_against_the_limit_on_work(start_router):
    with pytest.raises(TooLargeError):
        await (await start_router(limits={"work_tokens": 200})).ask("a", choice(77), runoff=8)


async def test_a_state_whose_final_fails_fails_alone(start_router):
    router = await start_router()
    (engine,) = router.reader.engines
    reading = engine.reading

    def spoilt(shard):
        fails = shard.state == "b" and len(shard.question.options) == 3
        return reading(shard).with_logprobs(np.full(3, np.nan)) if fails else reading(shard)

    engine.reading = spoilt
    results = (await router.decide_batch_dict(body(None, choice(30), runoff=3) | {"states": list("abc")}))["results"]
    assert ["error" in result for result in results] == [False, True, False]


async def test_finals_stay_on_the_replica_that_has_the_state(start_router):
    router = await start_router(model={"replicas": 3, "engine_args": {"delay_s": 0.002}})
    await asyncio.gather(*(router.ask(f"{n} " + "word " * 400, choice(60), runoff=6) for n in range(12)))
    held = [{shard.state for call in engine.started for shard in call} for engine in router.reader.engines]
    assert sum(map(len, held)) == 12 and all(held)
