import pytest

from fusewright.compiler.check.poison import PoisonedMemory
from fusewright.target import detect_target
from tests.support.aiter import StandIn, forget_installation
from tests.support.environment import DEVICE


@pytest.fixture(autouse=True)
def no_memory_of_an_installation():
    yield
    forget_installation()


@pytest.fixture
def aiter(request, monkeypatch, tmp_path_factory):
    """The stand-in, as an MI355X unless the test names another GPU."""
    stand_in = StandIn(monkeypatch, tmp_path_factory.mktemp("site"), getattr(request, "param", "mi355x"))
    if stand_in.target.fp8_dtype not in detect_target(DEVICE).fp8_casts:
        pytest.skip("this GPU lacks the other's FP8 type")
    return stand_in


@pytest.fixture
def poisoned():
    with PoisonedMemory():
        yield
