"""What earlier releases stored. These files never change; a new format adds files beside them."""

import json
import shutil
from pathlib import Path

import pytest
from support.local import replaying
from support.synthetic import saved, simulated_trace

from anyjev_core.evaluation import as_served
from anyjev_core.profile import Profile
from anyjev_core.trace import Trace

HERE = Path(__file__).parent
KEY = "ed37fc235aa4ab71038ee0e73d0a3607"


def test_a_format_1_profile_and_trace_give_the_same_answers():
    trace, profile = Trace.load(HERE / "trace-1.npz"), Profile.from_json((HERE / "profile-1.json").read_bytes())
    answers = as_served(trace, profile)
    assert (trace.key, profile.key, profile.certificate.epsilon, profile.label_fit.error_gate.max_error) == (
        KEY,
        KEY,
        0.2,
        0.3,
    )
    assert answers.probabilities[0] == pytest.approx([0.00346959, 0.30628172, 0.69024869], rel=1e-6)
    assert answers.used[:3].tolist() == [2, 1, 1]


async def test_a_format_1_store_goes_on_learning(request, store_settings, start_router, tmp_path):
    if "redis_url" in store_settings:
        for line in (HERE / "redis-1.jsonl").read_text().splitlines():
            words = [word.encode("latin-1") for word in json.loads(line)]
            request.getfixturevalue("redis_server").client.execute_command(words[0].decode(), *words[1:])
    else:
        shutil.copy(HERE / "store-1.sqlite3", tmp_path / "store.sqlite3")
    trace = simulated_trace(640, options=3)
    router = await start_router(store_settings, model=replaying(saved(trace, tmp_path / "t.npz")))
    entry = await router.catalogue.freeze(KEY, False)  # which also renews an expiry that has long passed
    assert (entry.stage, entry.version, entry.samples, entry.activity.decisions) == ("fitted", 1, 104, 104)
    for row in range(100, 601):
        await router.ask(str(row), trace.question)
    await router.settled()
    entry = await router.catalogue.show(KEY)
    assert (entry.stage, entry.version, entry.samples) == ("certified", 2, 600)
