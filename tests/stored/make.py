"""Has the release on PYTHONPATH write the files of one folder here. README.md has the command."""

import asyncio
import gzip
import io
import json
import os
import random
import sys
import tempfile
from contextlib import asynccontextmanager, redirect_stdout
from itertools import count
from pathlib import Path
from typing import Any
from unittest.mock import patch

from listening import listening
from noisy import NOISY
from support.local import LocalRouter
from support.servers import Redis

from anyjev_cluster.cli import main
from anyjev_cluster.clients.admin import Admin
from anyjev_cluster.clients.caller import Caller
from anyjev_deployments.store import redis_store

PETS = ["mouse", "cat", "fish", "dog"]
LABELS = {"choice": PETS, "noul": ["false", "true"], "score": ["0", "1", "2"]}
CRITERIA = {"choice": dict.fromkeys(PETS), "noul": None, "score": ["low", "middle", "high"]}
WIDE = dict.fromkeys([*PETS, "newt", "owl", "goat", "hen"])  # Traffic corrects a prior only from 8 options.
LEARNED = {"sampling": 40, "fitted": 150, "certified": 600, "learned-revoked": 600}
CALIBRATED = {
    "choice": "--max-error 0.15",
    "noul": "--max-error 0.1 --max-miss 0.2",
    "score": "--max-error 0.15",
    "frozen": "--rule paper --layout question-first --prior-strength 0.5 --epsilon 0.05",
    "revoked": "--max-error 0.15",
    "relearned": "--max-error 0.15",
}
OVERRIDES = [{}, {"rotations": "all"}, {"rotations": 1}, {"prior_strength": 0.3}]


def question(case: str) -> dict[str, Any]:
    kind = case if case in LABELS else "choice"
    return {"type": kind, "instructions": case, "criteria": WIDE if case in ("fitted", "relearned") else CRITERIA[kind]}


def examples(case: str, rows: int, seed: int) -> list[tuple[str, str]]:
    """States and labels. The engine has to guess at a fifth of them, and a few labels are wrong."""
    rng, labels = random.Random(seed), LABELS.get(case) or list(question(case)["criteria"])
    found = []
    for row, label in enumerate(rng.choices(labels, range(2, 2 + len(labels)), k=rows)):
        state = f"{label if rng.random() < 0.8 else 'unclear'} {seed} {rng.getrandbits(32):x} {row}"
        found.append((state, label if rng.random() < 0.95 else rng.choice(labels)))
    return found


def write_table(path: Path, rows: list[tuple[str, str]]) -> Path:
    path.write_text("state,label\n" + "".join(f"{state},{label}\n" for state, label in rows))
    return path


async def command(*words: object, status: int = 0) -> str:
    with redirect_stdout(io.StringIO()) as out:
        assert await asyncio.to_thread(main, list(map(str, words))) == status
    return out.getvalue()


@asynccontextmanager
async def routing(store: dict[str, Any], audit_rate: float):
    router = await LocalRouter.start(store, NOISY, learning={"audit_rate": audit_rate, "expire_days": 36_500})
    async with listening(router) as os.environ["ANYJEV_URL"]:
        yield router
    await router.close()


async def send(router: LocalRouter, case: str, rows: int, seed: int) -> None:
    for state, _ in examples(case, rows, seed):
        await router.ask(state, question(case))
    await router.settled()


async def revoke(router: LocalRouter, case: str) -> None:
    assert (await router.ask("fickle", question(case)))["x_anyjev"]["disagreement_bound"], f"{case} is not certified"
    for _ in range(200):
        await router.settled()
        if (await router.ask("fickle", question(case)))["x_anyjev"]["disagreement_bound"] is None:
            return await router.settled()
    raise AssertionError(f"{case} was not revoked")


async def fill(store: dict[str, Any], scratch: Path) -> dict[str, Any]:
    """Bring each case about, and return what the release then lists and serves."""
    async with routing(store, audit_rate=0) as router:
        for case, rows in LEARNED.items():
            await send(router, case, rows + 1, seed=1)  # The first sight of a question teaches nothing.
        for case, flags in CALIBRATED.items():
            table = write_table(
                scratch / "labelled.csv", examples(case, 1200 if "--max-error" in flags else 300, seed=2)
            )
            words = ["calibrate", "--questions", "questions.json", "--question", case, table, *flags.split()]
            await command(*words)
            if case in LABELS:
                await command(*words, "-o", f"{case}.json")
    async with routing(store, audit_rate=1) as router:
        for case in ("certified", "choice"):
            await send(router, case, 10, seed=3)
        for case in ("learned-revoked", "revoked", "relearned"):
            await revoke(router, case)
        await send(router, "relearned", 110, seed=4)
    cases = {}
    async with routing(store, audit_rate=0) as router:
        router.learner.observe = lambda *_: None  # so that these answers leave the store as it is
        for entry in json.loads(await command("profiles", "list", "--json")):
            case = entry["question"]["instructions"]
            if case == "frozen":
                await command("profiles", "freeze", entry["key"])
            listed = json.loads(await command("profiles", "show", entry["key"]))
            cases[case] = {name: listed[name] for name in ("key", "stage", "version", "frozen", "samples", "activity")}
            cases[case]["answers"] = [
                {"state": state, "overrides": how, "answer": await router.ask(state, question(case), **how)}
                for index, (state, _) in enumerate(examples(case, 40, seed=5)[:8])
                for how in (OVERRIDES if index < 2 else OVERRIDES[:1])
            ]
        await command("profiles", "export", "-o", "export.jsonl")
    return cases


def cut_short(owner: type, name: str, calls: int) -> Any:
    real, made = getattr(owner, name), count()

    async def failing(*args: Any) -> Any:
        if next(made) >= calls:
            raise OSError("the connection dropped")
        return await real(*args)

    return patch.object(owner, name, failing)


async def run_jobs(store: dict[str, Any]) -> None:
    evaluations = {}
    async with routing(store, audit_rate=0) as router:
        router.learner.observe = lambda *_: None
        for case in LABELS:
            table = write_table(Path(f"{case}.csv"), examples(case, 40, seed=5))
            flips = ["--flips"] if case == "choice" else []
            await command(
                "record", "--questions", "questions.json", "--question", case, table, "-o", f"{case}.npz", *flips
            )
            report = await command("eval", "--trace", f"{case}.npz", "--profile", f"{case}.json", "--json")
            evaluations[case] = {name: value for name, value in json.loads(report).items() if type(value) is float}
        Path("pet.json").write_text(json.dumps({"pet": question("choice")}) + "\n")
        job = ["--questions", "pet.json", "choice.csv", "-o"]
        await command("decide", *job, "answers.csv")
        with cut_short(Admin, "trace", 8):
            await command("record", *job, "cut-short.npz", status=1)
        with cut_short(Caller, "decide", 15):
            await command("decide", *job, "cut-short.csv", "--concurrency", 1, status=1)
    write_by_line("evaluations.json", evaluations)


def write_by_line(name: str, values: dict[str, Any]) -> None:
    Path(name).write_text("{\n" + ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in values.items()) + "\n}\n")


def dump(server: Redis) -> bytes:
    """As commands, one on each line, since an older Redis refuses a newer one's own files."""
    client, lines = server.client, []
    for key in sorted(client.scan_iter()):
        match client.type(key):
            case b"string":
                words = [b"SET", key, client.get(key)]
            case b"hash":
                words = [b"HSET", key, *(part for pair in client.hgetall(key).items() for part in pair)]
            case b"list":
                words = [b"RPUSH", key, *client.lrange(key, 0, -1)]
            case b"set":
                words = [b"SADD", key, *client.smembers(key)]
            case _:
                members = client.zrange(key, 0, -1, withscores=True)
                words = [b"ZADD", key, *(part for member, score in members for part in (b"%r" % score, member))]
        if client.ttl(key) == -1:  # The rest are leases.
            lines.append(json.dumps([word.decode("latin-1") for word in words]) + "\n")
    return "".join(lines).encode()


async def make(scratch: Path) -> None:
    write_by_line("questions.json", {case: question(case) for case in LEARNED | CALIBRATED})
    server = Redis(scratch)
    try:
        cases = await fill({"redis_url": server.url}, scratch)
        Path("redis.jsonl.gz").write_bytes(gzip.compress(dump(server), mtime=0))
    finally:
        server.kill()
    assert await fill({"data_dir": scratch}, scratch) == cases
    await run_jobs({"data_dir": scratch})
    Path("store.sqlite3.gz").write_bytes(gzip.compress((scratch / "store.sqlite3").read_bytes(), mtime=0))
    write_by_line("served.json", cases)
    store = redis_store.RedisStore(server.url, None)
    scripts = ("read", "publish", "delete", "freeze", "note", "sweep")
    write_by_line("redis-scripts.json", {name: getattr(store, f"_{name}").script for name in scripts})


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir()
    os.chdir(sys.argv[1])
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(make(Path(folder)))
