"""Real llama.cpp servers, on the test model."""

import asyncio
import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from huggingface_hub.constants import HF_HUB_CACHE
from support.gguf_file import write_gguf
from support.model_servers import SERVER_KEY, gap_from_the_torch_engine, llama_server, settings_for, started
from support.reference import NOUL, SHARDS
from support.servers import ROOT, SMALL_MODEL, Served

from anyjev_cluster import Client
from anyjev_core import Choice, Noul
from anyjev_core.errors import SetupError, TooManyTokensError, UnavailableError
from anyjev_deployments.shards import Reading, Shard

KIND = "llamacpp-server"
FLOAT32 = ("--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off")
SMALL = ("--threads", 1, "--ctx-size", 256)
DAMAGED = Noul(instructions="Is it damaged?")


@pytest.mark.slow
async def test_it_matches_the_torch_engine(small_gguf, small_model):
    with llama_server(small_gguf, *FLOAT32) as server:
        assert await gap_from_the_torch_engine(settings_for(KIND, SMALL_MODEL, server), small_model) < 1e-3


@pytest.mark.slow
async def test_killing_one_of_two_loses_no_request_and_service_resumes_after_both(small_gguf, start_router):
    async def caller():
        while len(answers) < 10 or first.process.poll() is None:
            answers.append(await router.ask(f"Parcel {next(numbers)} is crushed.", DAMAGED))
            if len(answers) >= 2 and pool._load[pool._servers[0]]:  # so that it dies with work in hand
                first.kill()

    answers, numbers = [], itertools.count()
    with llama_server(small_gguf, *SMALL) as first, llama_server(small_gguf, *SMALL) as second:
        router = await start_router(model=settings_for(KIND, SMALL_MODEL, first, second))
        (engine,) = router.reader.engines
        pool = engine._pool
        try:
            await asyncio.gather(*(caller() for _ in range(6)))
            second.kill()
            with pytest.raises(UnavailableError, match="no model server"):
                await router.ask("Anyone there?", DAMAGED, deadline_s=5)
            first.start(*SMALL)
            async with asyncio.timeout(60):
                while not isinstance((await engine.read(SHARDS[3:4]))[0], Reading):
                    await asyncio.sleep(0.1)
            again = await router.ask("Parcel 0 is crushed.", DAMAGED)
        finally:
            engine.close()
    assert min(abs(again["noul"] - answer["noul"]) for answer in answers) < 1e-2


@pytest.mark.slow
async def test_the_context_is_the_limit_and_a_quick_restart_on_other_weights_is_noticed(tiny, tmp_path):
    gguf = write_gguf(folder := tiny(seed=1), tmp_path / "tiny.gguf")
    with llama_server(gguf, *SMALL) as server:
        settings = settings_for(KIND, folder, server, min_answer_mass=0)
        async with started(settings) as engine:
            words = 255 - len(engine.prompts.build(Shard("a", NOUL, 0)))
            longest = [Shard(letter + " a" * words, NOUL, 0) for letter in "ab"]
            *fitting, over = await engine.read([*longest, Shard("a" + " a" * (words + 1), NOUL, 0)])
            assert ([each.prompt_tokens for each in fitting], type(over)) == ([255, 255], TooManyTokensError)

            server.kill()  # Nothing here lets the engine run, so it never sees the server down.
            write_gguf(tiny(seed=2), gguf)
            server.start(*SMALL)
            assert isinstance((await engine.read(longest[:1]))[0], UnavailableError)
        with pytest.raises(SetupError, match="weights_version"):
            async with started(settings):
                pass


@pytest.mark.long
def test_without_torch_it_serves_learns_a_certificate_and_passes_jevcompat(small_gguf, tmp_path):
    venv, uv = tmp_path / "venv", Path(sys.executable).with_name("uv")
    online = {name: value for name, value in os.environ.items() if name != "OUTSIDE_LOG"}
    subprocess.run([uv, "venv", "--quiet", "--python", sys.executable, venv], check=True)
    pip = [sys.executable, "-m", "pip", "--quiet", "--python", venv / "bin/python"]
    subprocess.run([*pip, "install", "-c", ROOT / "constraints/common.txt", f"{ROOT}[server]"], check=True, env=online)
    assert subprocess.run([venv / "bin/python", "-c", "import torch"], capture_output=True).returncode

    question = Choice(instructions="What is it about?", criteria=dict.fromkeys(["animals", "money", "weather"]))
    texts = ("My dog barks at {} cats.", "I paid {} dollars to the bank.", "It has rained for {} days.")
    states = [texts[number % 3].format(number) for number in range(900)]
    with llama_server(small_gguf) as server:
        flags = ("--engine", KIND, "--engine-url", server.url, "--model", SMALL_MODEL)
        env = {"ANYJEV_ENGINE_KEY": SERVER_KEY, "HF_HUB_CACHE": HF_HUB_CACHE}
        served = Served(tmp_path / "serve", {}, *flags, command=venv / "bin/anyjev-cluster", env=env)
        try:
            with Client(served.url) as client:
                answers = (client.decide(state, {"q": question}).choices["q"].x_anyjev for state in states)
                assert any(answer.rotations_read < answer.rotations_total for answer in answers)
            assert "certified" in httpx.get(f"{served.url}/v1/profiles").text
            words = ["test", served.url, "--timeout", "600", "--json", tmp_path / "report.json"]
            subprocess.run([Path(sys.executable).with_name("jevcompat"), *words], timeout=3000)
        finally:
            assert served.stop() == []
    summary = json.loads((tmp_path / "report.json").read_text())["summary"]
    assert all(summary[level]["passed"] == summary[level]["tested"] > 0 for level in ("MUST", "SHOULD")), summary
    assert SERVER_KEY not in served.log.read_text()
