import pytest
from support.gguf_file import write_gguf


@pytest.fixture(autouse=True)
def own_memory_of_servers(small_model, cache_home):
    """In this order, so that the hub's client has found its cache before that is moved."""


@pytest.fixture(scope="session")
def small_gguf(small_model, tmp_path_factory):
    path = write_gguf(small_model, tmp_path_factory.mktemp("gguf") / "small.gguf")
    yield path
    path.unlink()
