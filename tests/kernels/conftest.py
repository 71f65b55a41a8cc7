import pytest

from fusewright.compiler.check.poison import PoisonedMemory
from tests.support.targets import TARGETS


@pytest.fixture(autouse=True)
def poisoned():
    with PoisonedMemory():
        yield


@pytest.fixture(params=TARGETS, ids=lambda target: target.name)
def target(request):
    return request.param
