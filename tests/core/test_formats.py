import json

import numpy as np
import pytest
from support.synthetic import saved, simulated_trace

from anyjev_core.calibration import Goals, calibrate
from anyjev_core.errors import FormatError
from anyjev_core.profile import Profile
from anyjev_core.trace import Trace

TRACE = simulated_trace(500, options=3)
PROFILE = calibrate(TRACE, Goals()).profile


def test_a_trace_comes_back_as_it_was_saved(tmp_path):
    loaded = Trace.load(saved(TRACE, tmp_path / "t.npz"))
    assert (loaded.key, loaded.question) == (TRACE.key, TRACE.question)
    for name in ("logprobs", "labels", "state_digests"):
        assert np.array_equal(getattr(loaded, name), getattr(TRACE, name))


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"meta": np.array('{"format": 2}')}, "format 2"),
        ({"rotations": np.array([0, 0, 1])}, "not a full read"),
        ({"options": np.array(["b", "a", "c"])}, "canonical order"),
        ({"labels": np.full(500, 3)}, "labels must"),
        ({"logprobs": np.full((500, 3, 3), np.nan)}, "NaN"),
        ({"logprobs": np.zeros((500, 3))}, "shape"),
        ({"labels": np.array([{}], dtype=object)}, "pickle"),
    ],
)
def test_a_bad_trace_is_refused_with_the_cause(tmp_path, changes, complaint):
    np.savez(tmp_path / "bad.npz", **dict(np.load(saved(TRACE, tmp_path / "t.npz"))) | changes)
    with pytest.raises(FormatError, match=complaint):
        Trace.load(tmp_path / "bad.npz")


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"format": 2}, "upgrade"),
        ({"certificate": None}, "come together"),
        ({"prior": [0.5, 0.5]}, "3 entries"),
        ({"key": "0" * 32}, "key does not match"),
        ({"alpha": 1.9}, "label_fit belongs to another"),
        ({"threshold": 0.5}, "label_fit belongs to another"),
        ({"layout": "options-first"}, "label_fit belongs to another"),
    ],
)
def test_a_bad_profile_is_refused_with_the_cause(changes, complaint):
    assert Profile.from_json(PROFILE.model_dump_json()) == PROFILE
    with pytest.raises(FormatError, match=complaint):
        Profile.from_json(json.dumps(PROFILE.model_dump(mode="json") | changes))


def test_a_profile_for_another_layout_or_question_is_refused():
    with pytest.raises(FormatError, match="layout"):
        TRACE.check_fits(PROFILE.model_copy(update={"layout": "options-first"}))
    with pytest.raises(FormatError, match="same question"):
        simulated_trace(5, options=4).check_fits(PROFILE)
