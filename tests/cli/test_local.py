"""`Local` and `--local`: the cluster's service, in the caller's process."""

import asyncio
import csv
import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from support.local import eventually
from support.planted import ENGINE
from support.servers import COMMAND

from anyjev_cluster import Local
from anyjev_core import Choice, InvalidRequestError
from anyjev_core.api.errors import SetupError

PETS = ["cat", "dog", "fish"]
QUESTIONS = {"pet": Choice(criteria=dict.fromkeys(PETS))}
LOCAL = ("--local", "--config", "local.yaml", "--data-dir", "data")
ASKED = ("--questions", "q.json", "in.csv")


def write(rows, **engine_args):
    models = [{"model": name, "engine": ENGINE, "engine_args": engine_args} for name in ("planted", "second")]
    Path("local.yaml").write_text(yaml.safe_dump({"applications": [{"args": {"models": models}}]}))
    Path("in.csv").write_text("state,label\n" + "".join(f"{PETS[n % 3]} {n},{PETS[n % 3]}\n" for n in range(rows)))


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    Path("q.json").write_text(json.dumps({"pet": QUESTIONS["pet"].model_dump()}))
    write(150)


def column(name):
    with Path("out.csv").open(newline="") as file:
        return [row[name] for row in csv.DictReader(file)]


async def test_it_works_in_a_running_event_loop_and_sees_what_another_process_publishes(run):
    with Local(config="local.yaml", data_dir="data") as local:
        assert [response.choices["pet"].choice for response in local.decide_many(PETS, QUESTIONS)] == PETS
        with pytest.raises(InvalidRequestError, match="must be one of"):
            local.feedback("cat", QUESTIONS, {"pet": "bird"})
        assert (await asyncio.to_thread(run, "calibrate", *LOCAL, *ASKED, "--max-error", 0.1)).status == 0
        assert eventually(lambda: local.decide("cat 1", QUESTIONS).choices["pet"].x_anyjev.accept, 20)


def test_every_command_works_on_the_data_folder(run):
    assert run("record", *LOCAL, *ASKED, "-o", "t.npz").status == 0
    assert run("calibrate", *LOCAL, "--trace", "t.npz", "--max-error", 0.1).status == 0
    assert run("decide", *LOCAL, *ASKED, "-o", "out.csv").status == 0
    assert (column("pet_answer"), "" in column("pet_accept")) == (column("label"), False)
    assert run("eval", *LOCAL, *ASKED, "--sample", 20, "--json").json()["accuracy"] == 1
    before, after = (
        run("profiles", *words).json() for words in ((*LOCAL, "list", "--json"), ("list", "--json", *LOCAL))
    )
    assert [entry["labels"] for entry in (*before, *after)] == [150, 150]
    assert "no keys begin" in run("profiles", "show", "zzz", *LOCAL).err
    assert run("decide", *LOCAL, *ASKED[:2], "--state", "cat", "--model", "second").json()["model"] == "second"


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [("--local --url http://127.0.0.1:9", "leave out --url"), ("--data-dir data", "need --local")],
)
def test_a_flag_that_would_be_ignored_is_refused(run, flags, complaint):
    result = run("decide", *ASKED, *flags.split())
    assert (result.status, complaint in result.err) == (2, True)


def test_a_model_that_cannot_be_had_is_an_error_at_once():
    Path("empty").mkdir()
    with pytest.raises(SetupError, match="the folder empty lacks"):
        Local(Path("empty"), data_dir="data")


def test_a_decision_imports_neither_ray_nor_what_only_a_server_needs():
    words = ["decide", *LOCAL, *ASKED[:2], "--state", "cat"]
    code = f"import sys, anyjev_cluster.cli as cli; assert cli.main({words}) == 0; print(*sys.modules, file=sys.stderr)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stderr.split()
    assert "anyjev_deployments.service" in modules
    assert {"ray", "torch", "fastapi", "aiohttp", "redis", "scipy", "pyarrow"}.isdisjoint(modules)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_file_job_resumes_and_has_every_row_once(run, how):
    write(1500, delay_s=0.5)  # However fast the machine, the job outlasts its first checkpoint.
    words, saved = ("decide", *LOCAL, *ASKED, "-o", "out.csv", "--rotations", "all"), Path("out.csv.resume")
    with subprocess.Popen([COMMAND, *words], stderr=subprocess.PIPE, text=True) as process:
        eventually(lambda: saved.exists() and saved.read_text().count("\n") > 1, pause=0.01)
        process.send_signal(how)
        assert "Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode in (130, -signal.SIGKILL)
    write(1500)
    result = run(*words)
    assert (result.status, "Resuming after" in result.err, "Resuming after 0 " in result.err) == (0, True, False)
    assert column("state") == [f"{PETS[n % 3]} {n}" for n in range(1500)]
    assert column("pet_answer") == column("label")
