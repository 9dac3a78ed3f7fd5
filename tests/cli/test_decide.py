"""`decide` on a file: its batches, its sample, and what an interruption leaves."""

import asyncio
import csv
import json
from contextlib import aclosing
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from support.local import replaying
from support.servers import COMMAND, ROOT
from support.stand_in import StandIn, echo
from support.synthetic import choice
from support.traffic import stream

from anyjev_cluster.clients import batcher
from anyjev_cluster.clients.admin import Admin
from anyjev_cluster.clients.http import HttpTransport
from anyjev_cluster.clients.transport import connect
from anyjev_core.api.errors import AuthenticationError, DeadlineError, EngineError, TooManyTokensError
from anyjev_core.eval.served import as_served
from anyjev_core.fit.from_file import calibrate
from anyjev_core.fit.goals import FitGoals

NUMBERS = list(map(str, range(3000)))
WORDS = ("decide", "--questions", "q.json", "in.csv", "-o", "out.csv")


@pytest.fixture
def decide(run, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    write(NUMBERS)
    return lambda url, *flags: asyncio.to_thread(run, *WORDS, "--url", url, *flags)


def write(states, question=None):
    Path("q.json").write_text(json.dumps({"q": (question or choice(2)).model_dump()}))
    Path("in.csv").write_text("state\n" + "".join(f"{state}\n" for state in states))


def column(name):
    with Path("out.csv").open(newline="") as file:
        return [row[name] for row in csv.DictReader(file)]


def test_a_real_models_answers_to_a_file_are_those_of_single_calls(cli, monkeypatch):
    tickets, request, paths = ROOT / "examples" / "tickets", HttpTransport.request, set()
    monkeypatch.setattr(HttpTransport, "request", lambda *args: paths.add(args[2]) or request(*args))
    result = cli("decide", "--questions", tickets / "questions.yaml", tickets / "tickets.csv", "--format", "jsonl")
    rows = list(map(json.loads, result.out.splitlines()))
    assert (len(rows), paths) == (6, {"/v1/batch"})
    for row in rows:
        single = cli("decide", "--questions", tickets / "questions.yaml", "--state", row["state"])
        expected = single.json()["answers"]["team"]["probabilities"]
        assert row["answers"]["team"]["probabilities"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("files", [1, pytest.param(40, marks=pytest.mark.long)])
async def test_a_file_sorted_by_class_keeps_the_bound_stops_early_and_leaves_a_fair_profile(
    decide, listen, massive, massive_path, monkeypatch, tmp_path, files
):
    shares = []
    for order in range(files):
        (folder := tmp_path / str(order)).mkdir()
        monkeypatch.chdir(folder)
        url = await listen(store={"data_dir": folder}, model=replaying(massive_path))
        shares.append(await disagreement_of_a_sorted_file(decide, url, massive, order))
    print(f"{np.sum(np.array(shares) > 0.01)} over 1%, worst {max(shares):.4f}, mean {np.mean(shares):.4f}")
    assert np.sum(np.array(shares) > 0.01) <= files // 20  # A certificate may be false in δ of the runs.


async def disagreement_of_a_sorted_file(decide, url, massive, order):
    """With the full read: the file's own, or that of the profile which it leaves, whichever is larger."""
    rows = stream(massive, order, "sorted")
    write([f"{row} again {n}" for n, row in enumerate(rows)] if order % 2 else rows, massive.question)
    assert (await decide(url)).status == 0
    served, rotations = np.array(column("q_answer")), np.array(column("q_rotations"), int)

    async def answers_to_the_trace(*flags):
        assert (await decide(url, *flags)).status == 0
        return np.array(column("q_answer"))

    write(range(len(massive)), massive.question)
    full = await answers_to_the_trace("--rotations", "all")
    async with aclosing(connect(url)) as transport:
        admin = Admin(transport)
        (entry,) = [entry async for entry in admin.entries()]
        left = as_served(massive, (await admin.entry(entry.key)).full_profile)
    fair = as_served(massive, calibrate(replace(massive, labels=np.full(len(massive), -1)), FitGoals()).profile)
    answered, reference = left.probabilities.argmax(axis=-1), left.reference.argmax(axis=-1)
    lost = np.mean(fair.reference.argmax(axis=-1) == massive.labels) - np.mean(reference == massive.labels)
    assert rotations.mean() < 7
    assert lost < 0.02
    return max(np.mean(served != full[rows]), np.mean(answered != reference))


@pytest.mark.parametrize(("stage", "after"), [("traffic", 400), ("covered", 1200)])
async def test_a_killed_run_keeps_its_sample_and_has_every_row_once(decide, pretend, stage, after):
    stuck = asyncio.Event()

    async def stall(states):
        if len(first.sent(stage)) >= after:
            stuck.set()
            await asyncio.Future()

    def certified_late(state):
        return echo(state, 0.01 if len(first.sent("traffic") + second.sent("traffic")) > 500 else None)

    first, second = StandIn(certified_late, stall), StandIn(certified_late)
    url = await pretend(second)
    process = await asyncio.create_subprocess_exec(COMMAND, *WORDS, "--url", await pretend(first))
    try:
        await asyncio.wait_for(stuck.wait(), 120)
        assert "another run is writing" in (await decide(url)).err
    finally:
        process.kill()
        await process.wait()
    for name in ("out.csv", "out.csv.resume-sample"):
        with Path(name).open("a") as file:
            file.write("\nhalf a ro")
    assert "Resuming after" in (await decide(url)).err
    assert column("q_answer") == NUMBERS
    again = set(first.sent("traffic")) & {state for states, _ in second.calls for state in states}
    assert len(again) <= (128 if stage == "traffic" else 0)
    assert second.sent("covered")
    assert not second.sent("stream")
    assert not list(Path().glob("out.csv.*"))


async def test_a_run_that_an_earlier_release_began_starts_again_says_why_and_loses_nothing(decide, pretend):
    stored = Path(__file__).parents[1] / "stored" / "decide-1"
    for path in stored.iterdir():
        Path(path.name).write_bytes(path.read_bytes())
    result = await decide(await pretend(StandIn()))
    assert (result.status, "from another release" in result.err, "kept as out.csv.bak" in result.err) == (0, True, True)
    assert (column("q_answer"), Path("out.csv.bak").read_bytes()) == (NUMBERS[:6], (stored / "out.csv").read_bytes())


async def test_a_row_that_the_cluster_cannot_read_fails_alone(decide, pretend):
    def answer(state):
        if error := {"7": TooManyTokensError, "9": EngineError}.get(state):
            raise error("planted")
        return echo(state)

    write(NUMBERS[:50])
    server = StandIn(answer)
    assert (await decide(await pretend(server), "--priority", "live")).status == 1
    assert list(filter(None, column("anyjev_error"))) == [
        "line 9 was refused: planted",
        "line 11 could not be read: planted",
    ]
    assert column("q_answer") == ["" if state in ("7", "9") else state for state in NUMBERS[:50]]
    assert {how["priority"] for _, how in server.calls} == {"live"}


async def test_an_engine_that_reads_nothing_stops_the_run_and_costs_no_row(decide, pretend):
    def answer(state):
        if broken and len(server.calls) > 5:
            raise EngineError("planted")
        return echo(state)

    write(NUMBERS[:200])
    url, broken = await pretend(server := StandIn(answer)), True
    assert "The same command goes on" in (await decide(url)).err
    broken = False
    assert (await decide(url)).status == 0
    assert column("q_answer") == NUMBERS[:200]


async def test_a_parquet_output_resumes_and_appears_only_when_it_is_whole(decide, pretend):
    def admit(states):
        if broken and len(server.calls) > 5:
            raise AuthenticationError("planted")

    write(NUMBERS[:200])
    url, broken = await pretend(server := StandIn(admit=admit)), True
    flags = ("-o", "out.parquet", "--rotations", 1)
    assert ((await decide(url, *flags)).status, Path("out.parquet").exists()) == (1, False)
    broken = False
    assert "Resuming after" in (await decide(url, *flags)).err
    assert pq.read_table("out.parquet")["q_answer"].to_pylist() == NUMBERS[:200]
    assert not list(Path().glob("out.parquet.*"))


@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
async def test_a_table_can_have_every_options_probability(decide, listen, name):
    questions = {
        "q": {"type": "choice", "criteria": dict.fromkeys(["cat", "dog", "mass"])},
        "q_probability": {"type": "noul", "instructions": "Is it?"},
        "size": {"type": "score", "criteria": ["small", "large"]},
    }
    write(["cat true", "dog 1"])
    Path("q.json").write_text(json.dumps(questions))
    url = await listen()
    for output in (name, "out.jsonl"):
        assert (await decide(url, "-o", output, "--probabilities")).status == 0
    table = pq.read_table(name) if "parquet" in name else pyarrow.csv.read_csv(name)
    # The option `mass` gives way to the other question's own column.
    assert [column.partition(" ")[0] for column in table.column_names[-8:]] == [
        *(f"q_probability_{option}" for option in ("cat", "dog", "mass")),
        *("q_probability_probability_no", "q_probability_probability_yes"),
        *("size_probability_small", "size_probability_large", "anyjev_error"),
    ]
    for row, line in zip(table.to_pylist(), Path("out.jsonl").read_text().splitlines(), strict=True):
        pet, noul, size = json.loads(line)["answers"].values()
        expected = [*pet["probabilities"].values(), 1 - noul["noul"], noul["noul"], *size["probabilities"].values()]
        assert list(row.values())[-8:-1] == pytest.approx(expected, abs=1e-6)


async def test_a_deadline_that_only_the_cluster_knows_is_learned(decide, pretend, monkeypatch):
    late, seconds = [], []
    monkeypatch.setattr(batcher, "time", SimpleNamespace(monotonic=lambda: sum(seconds)))

    def slow(states):
        seconds.append(min(0.4 * len(states), 1))
        if len(states) > 2:
            late.append(states)
            raise DeadlineError("planted")

    write(NUMBERS[:60])
    assert (await decide(await pretend(StandIn(admit=slow)), "--concurrency", 1)).status == 0
    assert column("q_answer") == NUMBERS[:60]
    assert len(late) == 1
