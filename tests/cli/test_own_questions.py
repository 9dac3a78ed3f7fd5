"""`eval` on a file in which each row has its own question, and the benchmarks that write such files."""

import asyncio
import json

import pandas as pd
import pytest
from support.listening import listening

from benchmarks import published

PETS = {"type": "choice", "criteria": {"dog": None, "cat": None}}
LEVELS = {"type": "score", "instructions": "How many?", "criteria": ["1", "2", "3"]}
# The planted engine picks the option that a state begins with.
ROWS = [
    {"state": "dog here", "question": PETS, "label": "dog"},
    {"state": "cat here", "question": PETS, "label": "dog"},
    {"state": "red", "question": {"type": "choice", "criteria": dict.fromkeys(["red", "tan", "blue"])}, "label": "Red"},
    {"state": "true", "question": {"type": "noul", "instructions": "Is it?"}, "label": "yes"},
    {"state": "logprobs [-9, -9, -1]", "question": LEVELS, "label": 3},
]


@pytest.fixture
async def served(start_router, monkeypatch, tmp_path, cache_home):
    monkeypatch.chdir(tmp_path)
    router = await start_router(limits={"work_tokens": 2000})
    async with listening(router) as url:
        monkeypatch.setenv("ANYJEV_URL", url)
        yield router


def write(name, rows):
    with open(name, "w") as file:  # noqa: PTH123
        file.writelines(f"{json.dumps(row)}\n" for row in rows)


async def test_each_row_is_scored_on_its_own_question_and_a_refused_one_is_wrong(served, run):
    write("rows.jsonl", [*ROWS, ROWS[0] | {"state": "dog " * 9000}])
    result = await asyncio.to_thread(run, "eval", "rows.jsonl", "--json")
    figures = result.json()
    assert (figures["rows"], figures["refused"], figures["accuracy"]) == (6, 1, pytest.approx(4 / 6))
    assert {kind: one["accuracy"] for kind, one in figures["types"].items()} == {"choice": 0.5, "noul": 1, "score": 1}
    assert "Line 6 is refused" in result.err
    await served.settled()
    assert not (await served.catalogue.page("")).profiles

    pd.DataFrame([row | {"question": json.dumps(row["question"])} for row in ROWS]).to_csv("rows.csv", index=False)
    assert (await asyncio.to_thread(run, "eval", "rows.csv", "--json")).json()["accuracy"] == 0.8
    pd.DataFrame(ROWS[:3]).to_parquet("rows.parquet")
    assert "as JSON text" in (await asyncio.to_thread(run, "eval", "rows.parquet")).err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"question": None}, "has no 'question'"),
        ({"question": "Which pet?"}, "--questions"),
        ({"question": PETS | {"instruction": "x"}}, "instruction"),
        ({"question": {"type": "choice"}}, "criteria"),
        ({"label": "bird"}, "'bird'"),
        ({"label": None}, "has no 'label'"),
    ],
)
async def test_a_bad_row_is_named_before_any_reading(served, run, change, message):
    write("rows.jsonl", [ROWS[0], ROWS[0] | change])
    result = await asyncio.to_thread(run, "eval", "rows.jsonl")
    assert (result.status, "line 2" in result.err, message in result.err) == (1, True, True), result.err
    assert not served.reader.engines[0].started


SCORED = "logprobs [-9, -1, -9]"
POST = " is what this post is about, at some length."
SOURCES = {  # Made up, in each publisher's format. Of two rows that count, the planted engine gets one right.
    "jevbench": [
        {"state": SCORED, "question": LEVELS, "expected": 1},
        {"state": "true", "question": {"type": "noul", "instructions": "Is it?"}, "expected": "no"},
        {"state": "dog", "question": PETS, "expected": None},
    ],
    "bev": [
        {"state": SCORED, "questions_json": json.dumps({"a": LEVELS | {"label": 1}, "b": LEVELS | {"label": 2}})},
    ],
    "newsgroups": [
        {"text": "sci.med" + POST * 400, "label_text": "sci.med"},
        {"text": "sci.med" + POST, "label_text": "rec.autos"},
        {"text": "short", "label_text": "rec.autos"},
    ],
    "injection": [{"text": "true", "label": 1}, {"text": "false", "label": 1}],
}


@pytest.mark.parametrize("task", published.BENCHMARKS)
async def test_a_benchmark_is_fetched_converted_and_scored(served, task, tmp_path, monkeypatch, capfd):
    (source := tmp_path / "source").mkdir()
    benchmark = published.BENCHMARKS[task]
    path = source / benchmark.urls[0].rpartition("/")[2]
    pd.DataFrame(SOURCES[task]).to_parquet(path) if path.suffix == ".parquet" else write(path, SOURCES[task])
    monkeypatch.setitem(published.BENCHMARKS, task, benchmark._replace(urls=[path.as_uri()]))
    await asyncio.to_thread(published.main, [task, "data"])
    lines = [line.split() for line in capfd.readouterr().out.splitlines()]
    assert [(words[1], words[2], words[4]) for words in lines if words[:1] == ["all"]] == [("2", "0", "0.500")]
    assert lines[-1] == list(benchmark.published[-1])
