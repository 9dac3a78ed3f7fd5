"""The class for Ray Data. `test_examples.py` runs it in a real job."""

import asyncio

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from ray.data.block import BlockAccessor
from support.stand_in import StandIn, echo
from support.synthetic import choice

from anyjev_cluster import Labeller
from anyjev_core import AuthenticationError, TooManyTokensError, UnavailableError

STATES = [*map(str, range(100)), None]


def answer(state):
    if state == "7":
        raise TooManyTokensError("planted")
    return echo(state)


@pytest.mark.parametrize("form", ["numpy", "pandas", "pyarrow"])
async def test_a_batch_gains_typed_columns_and_a_bad_row_its_error(pretend, form):
    faults = [UnavailableError]

    def admit(states):
        if faults:
            raise faults.pop()("planted")

    url = await pretend(server := StandIn(answer, admit))
    table = pa.table({"q_answer": np.arange(101), "request": [state and {"state": state} for state in STATES]})

    def label():
        with Labeller({"q": choice(2)}, url, state_column="request.state") as labeller:
            batches = [BlockAccessor.for_block(part).to_batch_format(form) for part in (table, table[:2])]
            return [BlockAccessor.for_block(BlockAccessor.batch_to_block(labeller(b))).to_arrow() for b in batches]

    found, faultless = await asyncio.to_thread(label)
    assert found["q_answer"].to_pylist() == [None if state == "7" else state for state in STATES]
    assert list(filter(None, found["anyjev_error"].to_pylist())) == ["planted", "the row has no 'request.state'"]
    assert found["input_q_answer"].to_pylist() == list(range(101))
    assert found.schema.types[2:] == faultless.schema.types[2:]
    assert {(how["priority"], how["source"]) for _, how in server.calls if "source" in how} == {("batch", "stream")}
    assert max(len(states) for states, _ in server.calls) > 4


async def test_a_wrong_key_fails_the_job_and_not_each_row(pretend):
    def admit(states):
        raise AuthenticationError("planted")

    with (
        Labeller({"q": choice(2)}, await pretend(StandIn(admit=admit))) as labeller,
        pytest.raises(AuthenticationError),
    ):
        await asyncio.to_thread(labeller, pd.DataFrame({"state": ["a"]}))


async def test_a_column_with_a_dot_in_its_name_comes_before_a_nested_field(pretend):
    url = await pretend(StandIn())

    def label():
        with Labeller({"q": choice(2)}, url, state_column="mail.body") as labeller:
            return labeller(pa.table({"mail": [7], "mail.body": ["text"]}))

    assert (await asyncio.to_thread(label))["q_answer"].to_pylist() == ["text"]
