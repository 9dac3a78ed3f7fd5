import asyncio
import json
from pathlib import Path

import pytest
from support.listening import listening

from anyjev_cluster.files.states import Dialect, open_states


@pytest.fixture
def rows(tmp_path):
    def read(data, name="states.csv", column="state", **dialect):
        (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        return list(open_states(tmp_path / name, Dialect(column, **dialect)))

    return read


@pytest.fixture
async def command(run, start_router, monkeypatch, tmp_path):
    """Runs a command on the question in `q.json`, against a router with the planted engine."""
    monkeypatch.chdir(tmp_path)
    Path("q.json").write_text(json.dumps({"q": {"type": "choice", "criteria": {"cat": None, "dog": None}}}))

    def command(name, *words):
        return asyncio.to_thread(run, name, "--questions", "q.json", "--url", url, *words)

    command.router = await start_router()
    async with listening(command.router) as url:
        yield command
