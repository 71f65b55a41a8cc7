import pytest

import tests.vllm_plugin.support.environment  # noqa: F401
from tests.support.aiter import StandIn, forget_installation
from tests.support.ranks import close_pools


@pytest.fixture
def aiter(monkeypatch, tmp_path):
    """The stand-in, as an MI355X, whose FP8 type is the one that vLLM uses on a CPU."""
    yield StandIn(monkeypatch, tmp_path)
    forget_installation()


@pytest.fixture(scope="session", autouse=True)
def no_ranks_left():
    yield
    close_pools()
