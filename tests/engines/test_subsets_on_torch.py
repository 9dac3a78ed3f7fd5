import pytest
from support.local import body
from support.planted import WordEncoder
from support.subsets import STATES, TOOLS, check_same_answers, check_the_state_is_computed_once


@pytest.fixture
async def router(tiny, start_router):
    """Counts depend on the tokenizer alone, and random weights make for close calls."""
    model = {"model": str(tiny()), "engine": "torch", "min_answer_mass": 0, "replicas": 2}
    return await start_router(model=model, encoder={"model": "planted"}, embeds=WordEncoder())


async def test_a_subset_has_one_answer_and_computes_its_state_once(router):
    for asked in ({}, {"runoff": 6}, {"shortlist": 6}):
        await check_same_answers(router.decide_dict, router.decide_batch_dict, **asked)
        await check_the_state_is_computed_once(router.decide_dict, **asked)


async def test_40_short_lived_options_cost_at_most_a_third_of_a_full_read(router, tiny, start_router):
    async def cost(router, number, **asked):
        question = {"type": "choice", "criteria": {f"{name}_{number}": text for name, text in TOOLS.items()}}
        return (await router.decide_dict(body(STATES[number], question, **asked)))["x_anyjev"]["computed_tokens"]

    model = {"model": str(tiny()), "engine": "torch", "min_answer_mass": 0, "prompt_version": 2}
    whole, usual = await cost(await start_router(model=model), 0), await cost(router, 1)
    assert await cost(router, 2, shortlist=6) < await cost(router, 0, runoff=6) <= whole / 3
    assert usual < 0.35 * whole  # These long options make a full read of only five rotations.
