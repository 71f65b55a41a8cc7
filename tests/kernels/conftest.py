import pytest
import torch

from fusewright.compiler.check.poison import PoisonedMemory
from tests.support.environment import DEVICE
from tests.support.targets import TARGETS


@pytest.fixture(autouse=True)
def poisoned():
    with PoisonedMemory():
        yield


@pytest.fixture
def huge_storage():
    """Room for more than 2^31 two-byte elements. On a CPU, untouched pages cost nothing."""
    storage = torch.UntypedStorage(2 * (2**31 + 2048), device=DEVICE)
    yield storage
    if DEVICE.type == "cuda":  # other workers share the GPU
        storage.resize_(0)
        torch.cuda.empty_cache()


@pytest.fixture(params=TARGETS, ids=lambda target: target.name)
def target(request):
    return request.param
