import gc
import os
import uuid

if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
    os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
import torch

from tests.support.environment import DEVICE


def pytest_collection_finish():
    """Tracing makes many objects, and the collector would walk all of torch's again and again."""
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_unconfigure():
    gc.unfreeze()


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.keywords and DEVICE.type == "cpu":
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True, scope="session")
def cache_for_wider_fixtures(tmp_path_factory):
    os.environ["FUSEWRIGHT_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def fresh_cache(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("FUSEWRIGHT_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(autouse=True)
def fresh_inference_state(monkeypatch):
    monkeypatch.delenv("FUSEWRIGHT_TRACEBACK", raising=False)
    torch.manual_seed(0)
    torch.compiler.reset()
    # Inductor's cache outlives a run, and a hit skips the pass under test. Compiled C++ is still shared.
    with torch.no_grad(), torch.compiler.config.patch(cache_key_tag=uuid.uuid4().hex):
        yield


@pytest.fixture
def without_cpp(monkeypatch):
    """On a CPU, run rewritten graphs node by node. The kernels still run, with no C++ between them."""
    if DEVICE.type == "cpu":
        from tests.support.graphs import run_node_by_node

        monkeypatch.setattr("fusewright.compat.inductor.compile_graph", run_node_by_node)
        monkeypatch.setattr("fusewright.compat.inductor.prepare_cpp_compiler", lambda: None)
        monkeypatch.setattr("fusewright.hf.caller.store_for", lambda _: None)  # it takes Inductor's code only


@pytest.fixture
def graphs(monkeypatch):
    """How many CUDA graphs were captured, are alive, and were replayed. A CPU simulates them."""
    from tests.support.cuda_graphs import count_graphs

    return count_graphs(monkeypatch)
