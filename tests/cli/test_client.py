import asyncio
import time

import pytest
from aiohttp import web
from support.servers import KEY, free_port

from anyjev_cluster import AsyncClient, Client
from anyjev_core import (
    AuthenticationError,
    Choice,
    DeadlineError,
    InvalidRequestError,
    Noul,
    OverloadedError,
    Score,
    UnknownModelError,
)

PET = Choice(criteria={"cat": None, "dog": None})
QUESTIONS = {"pet": PET, "yes": Noul(instructions="?"), "size": Score(criteria=["small", "large"])}
STATES = [f"{pet} {n}" for n in range(20) for pet in ("cat", "dog")]
EMPTY_REPLY = {"model": "m", "answers": {}, "usage": {"input_tokens": 0}, "x_anyjev": {"computed_tokens": 0}}


def test_the_blocking_client(cluster):
    with Client(cluster.url, api_key=KEY, model="planted") as client:
        response = client.decide("dog", QUESTIONS, rotations=1)
        assert (response.choices["pet"].choice, response.nouls["yes"].x_anyjev.rotations_read) == ("dog", 1)
        assert response.scores["size"].legend == {"0": "small", "1": "large"}
        assert [r.choices["pet"].choice for r in client.decide_many(STATES, QUESTIONS)] == ["cat", "dog"] * 20
        with pytest.raises(InvalidRequestError, match=r"questions\.q\.choice\.criteria"):
            client.decide("x", {"q": {"type": "choice"}})


async def test_the_asynchronous_client(cluster):
    async with AsyncClient(cluster.url, api_key=KEY, model="planted") as client:
        assert [r.choices["pet"].choice async for r in client.decide_many(STATES, QUESTIONS)] == ["cat", "dog"] * 20


@pytest.mark.parametrize(
    ("options", "error"),
    [({"api_key": "no"}, AuthenticationError), ({"model": "no"}, UnknownModelError), ({"timeout": 0.3}, DeadlineError)],
)
def test_errors_are_typed(cluster, options, error):
    with Client(cluster.url, **{"api_key": KEY, "model": "planted"} | options) as client, pytest.raises(error):
        client.decide("sleep 600", QUESTIONS)


@pytest.fixture
async def pretend():
    """Starts a stand-in server, whose handler plants the load."""
    runners = []

    async def start(handler):
        runners.append(web.ServerRunner(web.Server(handler)))
        await runners[-1].setup()
        await web.TCPSite(runners[-1], "127.0.0.1", port := free_port()).start()
        return f"http://127.0.0.1:{port}"

    yield start
    for runner in runners:
        await runner.cleanup()


async def test_a_retry_waits_as_long_as_it_is_asked_to(pretend):
    arrivals = []

    async def full_twice(request):
        arrivals.append(time.monotonic())
        if len(arrivals) > 3:
            return web.json_response(EMPTY_REPLY)
        detail = {"error_type": "overloaded_error", "message": "full"}
        return web.json_response({"detail": detail}, status=529, headers={"Retry-After": "1"})

    async with AsyncClient(await pretend(full_twice), retries=1) as client:
        with pytest.raises(OverloadedError):
            await client.decide("x", QUESTIONS)
        assert len([response async for response in client.decide_many(["x"], QUESTIONS)]) == 1
    assert arrivals[1] - arrivals[0] >= 1


async def test_decide_many_keeps_to_its_concurrency_and_reads_no_further_ahead(pretend):
    running, most, endless = set(), [], iter(range(10**9))

    async def slow(request):
        running.add(id(request))
        most.append(len(running))
        await asyncio.sleep(0.05)
        running.remove(id(request))
        return web.json_response(EMPTY_REPLY)

    async with AsyncClient(await pretend(slow)) as client:
        responses = client.decide_many(map(str, endless), QUESTIONS, concurrency=3)
        for _ in range(9):
            await anext(responses)
        await responses.aclose()
    assert 1 < max(most) <= 3
    assert next(endless) <= 12
