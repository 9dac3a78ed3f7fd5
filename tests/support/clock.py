"""Time that passes only while the event loop waits, for tests whose result must not depend on the machine's speed."""

import asyncio
import time

import pytest

_TURN_S = 2e-5  # Code that spins until a moment comes must get there too.


@pytest.fixture
async def virtual_time(monkeypatch):
    """Computing, on the loop or in its threads, takes no time, and a wait ends at once. Not for use with sockets."""
    loop, now, in_threads = asyncio.get_running_loop(), time.monotonic(), set()
    select, run_in_executor = loop._selector.select, loop.run_in_executor

    def skip_the_wait(seconds):
        nonlocal now
        if in_threads or seconds is None:
            return select(0 if seconds == 0 else None)
        now += max(seconds, _TURN_S)
        return select(0)

    def run_in_no_time(*args):
        in_threads.add(future := run_in_executor(*args))
        future.add_done_callback(in_threads.remove)
        return future

    monkeypatch.setattr(time, "monotonic", lambda: now)
    monkeypatch.setattr(loop._selector, "select", skip_the_wait)
    monkeypatch.setattr(loop, "run_in_executor", run_in_no_time)
