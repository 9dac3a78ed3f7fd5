"""Callers that keep a cluster busy while it stops."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import httpx

from support.local import eventually


def stop_under_load(served, body_of, callers=12):
    """SIGTERM while each caller waits for `body_of(caller, turn)`. The statuses from then on, up to a refusal."""
    statuses = [[] for _ in range(callers)]

    def call(caller):
        with httpx.Client(base_url=served.url, timeout=100) as client:
            for turn in range(1000):
                try:
                    status = client.post("/v1/systemone", json=body_of(caller, turn)).status_code
                except httpx.TransportError as error:
                    status = repr(error)
                statuses[caller].append(status)
                if status != 200:
                    return

    with ThreadPoolExecutor(callers) as pool:
        done = pool.map(call, range(callers))
        try:
            eventually(lambda: all(statuses), 100)
            time.sleep(0.2)
        finally:
            before = list(map(len, statuses))
            left = served.stop(signal.SIGTERM)
        list(done)
    assert (left, served.process.returncode) == ([], 0)
    assert "Traceback" not in served.log.read_text()
    return [after[count:] for after, count in zip(statuses, before, strict=True)]
