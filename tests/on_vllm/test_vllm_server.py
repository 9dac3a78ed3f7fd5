"""A real vLLM server."""

import pytest
from support.model_servers import gap_from_the_torch_engine, settings_for, vllm_server
from support.servers import SMALL_MODEL

pytestmark = [pytest.mark.vllm, pytest.mark.long]


async def test_it_matches_the_torch_engine(small_model, tmp_path, cache_home):
    with vllm_server(small_model, tmp_path / "vllm.log") as server:
        assert await gap_from_the_torch_engine(settings_for("vllm-server", SMALL_MODEL, server), small_model) < 1e-3
