"""`anyjev-cluster serve` on a Ray of its own, through faults at its start and in its replicas, to its end."""

import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
from support.callers import stop_under_load
from support.local import body, eventually
from support.planted import ENGINE
from support.servers import Served
from support.synthetic import choice

pytestmark = pytest.mark.own_ray
PLANTED = {"model": "planted", "engine": ENGINE, "gpus": 0}


@pytest.mark.slow
def test_a_model_serves_after_two_failed_starts_and_sigterm_cuts_off_no_request(tmp_path):
    (faults := tmp_path / "faults").write_text("RuntimeError death")
    served = Served(tmp_path, {"models": [PLANTED | {"engine_args": {"faults": str(faults), "delay_s": 0.3}}]})
    statuses = stop_under_load(served, lambda caller, turn: body(f"{caller} {turn}", choice(4)))
    assert {(*set(one[:-1]), one[-1]) for one in statuses} <= {(200, 503), (503,)}
    assert any(200 in one for one in statuses)
    assert faults.read_text() == ""
    assert "A start failed, and is tried again: RuntimeError: planted" in served.log.read_text()


@pytest.mark.long
def test_a_poisonous_state_fails_alone_two_revisions_serve_and_a_second_signal_stops_at_once(tmp_path):
    models = [
        PLANTED | {"revision": "old", "replicas": 2, "engine_args": {"delay_s": 0.02}},
        PLANTED | {"revision": "new", "aliases": ["next"]},
    ]
    served = Served(tmp_path, {"routers": 2, "models": models, "limits": {"queued_steps": 100}})
    client, deaths = httpx.Client(base_url=served.url, timeout=300), tmp_path / "deaths"
    try:
        for name, revision in [("planted", "old"), ("next", "new")]:
            trace = {"model": name, "states": ["x"], "question": choice(3).model_dump(mode="json")}
            assert client.post("/v1/traces", json=trace).json()["identity"]["revision"] == revision

        for declared in (1000, 1_000_000):  # One is read by the proxy, and the other by a router.
            with socket.create_connection(("127.0.0.1", httpx.URL(served.url).port)) as leaver:
                leaver.sendall(b"POST /v1/systemone HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n{" % declared)
                time.sleep(1)
        time.sleep(2)
        logs = Path(served.option("session_dir"), "logs")
        texts = {log.name: log.read_text() for log in [*logs.glob("worker-*.err"), *logs.glob("serve/*.log")]}
        assert texts
        assert {name: text for name, text in texts.items() if "Traceback" in text} == {}

        def status(state, model="planted"):
            return client.post("/v1/systemone", json=body(state, choice(3), model=model)).status_code

        assert status(f"poison {tmp_path / 'alone'}", "next") == 502  # It waits for the only replica's successor.

        states = [f"good {number}" for number in range(200)]
        states.insert(40, f"poison {deaths}")
        with ThreadPoolExecutor(32) as pool:
            assert list(pool.map(status, states)) == [502 if place == 40 else 200 for place in range(201)]
            assert len(deaths.read_text()) <= 3  # Its rotations may have gone to both replicas at first.
            eventually(lambda: client.get("/readyz").is_success, 120)
            stuck = pool.submit(status, "sleep 500")
            time.sleep(2)
            served.process.send_signal(signal.SIGTERM)
            eventually(lambda: client.get("/readyz").status_code == 503)
            assert (status("late"), stuck.done()) == (503, False)
            started = time.monotonic()
            assert (served.stop(), served.process.returncode) == ([], 0)
            print(f"{len(deaths.read_text())} deaths; the second signal took {time.monotonic() - started:.1f} s")
            assert isinstance(stuck.exception(), httpx.TransportError)
    finally:
        served.stop()
    assert "Traceback" not in served.log.read_text()
