"""Real processes on loopback, kept from test to test. With a GPU they all share it."""

import contextlib
import faulthandler
import functools
import gc
import importlib
import multiprocessing
import os
import tempfile
import time
import traceback
import uuid
from datetime import timedelta
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist

import fusewright as fw
from fusewright.compat import inductor
from fusewright.ops.all_reduce.communicator import communicators
from fusewright.ops.all_reduce.peer import TritonComm
from tests.support.environment import DEVICE
from tests.support.graphs import run_node_by_node

# Where the kernel is interpreted, or its ranks share a GPU, it would lose the timing at every size.
PEER = fw.Config(providers=("triton",), allreduce_max_bytes=2**30)
_LONGEST = 600
# Under the bare name, a device mesh would add NCCL, which refuses ranks that share a GPU.
_BACKEND = "gloo" if DEVICE.type == "cpu" else "cpu:gloo,cuda:gloo"
_PRELOADED = [
    "tests.support.graphs",
    "tests.support.models",
    "tests.support.ranks",
    "fusewright.hf.optimize",
]
_pools = {}
_compile_graph = inductor.compile_graph


def _rest_between_polls():
    """Or a waiting rank takes the core from the one that it waits for."""
    from triton.runtime.interpreter import InterpreterBuilder

    atomic = InterpreterBuilder.create_atomic_rmw

    def resting(self, operation, pointer, value, *others):
        time.sleep(0 if value.data.any() else 0.005)
        return atomic(self, operation, pointer, value, *others)

    InterpreterBuilder.create_atomic_rmw = resting


def _gather_on_the_host():
    """gloo crashes on a functional all-gather of GPU tensors (pytorch/pytorch#152645)."""
    collectives = torch.ops._c10d_functional

    def gather(x, *group):
        return collectives.wait_tensor(collectives.all_gather_into_tensor(x.cpu(), *group)).to(x.device)

    torch.library.impl("_c10d_functional::all_gather_into_tensor", "cuda", gather)


def _serve(rank, world, folder, pipe):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(world), LOCAL_RANK="0", GLOO_SOCKET_IFNAME="lo")
    os.environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
    faulthandler.enable()
    torch.set_num_threads(1)
    gc.set_threshold(20_000)
    store = dist.FileStore(f"{folder}/store", world)
    dist.init_process_group(
        _BACKEND, store=store, rank=rank, world_size=world, timeout=timedelta(seconds=_LONGEST)
    )
    if DEVICE.type == "cpu":
        inductor.compile_graph = run_node_by_node
        _rest_between_polls()
    else:
        _gather_on_the_host()
    while True:
        module, name, arguments = pipe.recv()
        function = getattr(importlib.import_module(module), name)
        gc.freeze()  # see `pytest_collection_finish`
        torch.manual_seed(0)
        torch.compiler.reset()
        try:
            with torch.no_grad(), torch.compiler.config.patch(cache_key_tag=uuid.uuid4().hex):
                pipe.send((True, getattr(function, "__wrapped__", function)(**arguments)))
        except BaseException:
            pipe.send((False, traceback.format_exc()))


class Pool:
    def __init__(self, world):
        context = multiprocessing.get_context("forkserver" if DEVICE.type == "cpu" else "spawn")
        context.set_forkserver_preload(_PRELOADED)
        self._folder = tempfile.TemporaryDirectory()
        self._pipes, self._processes = [], []
        for rank in range(world):
            ours, theirs = context.Pipe()
            self._pipes.append(ours)
            self._processes.append(
                context.Process(target=_serve, args=(rank, world, self._folder.name, theirs))
            )
            self._processes[-1].start()
            theirs.close()

    def run(self, function, *, may_die=(), **arguments):
        """Each rank's result. The first rank to fail fails the test."""
        for pipe in self._pipes:
            pipe.send((function.__module__, function.__name__, arguments))
        results, deadline = {}, time.monotonic() + _LONGEST
        while pending := [pipe for rank, pipe in enumerate(self._pipes) if rank not in results]:
            ready = wait(pending, deadline - time.monotonic())
            assert ready, f"only ranks {sorted(results)} have finished"
            rank = self._pipes.index(ready[0])
            try:
                passed, results[rank] = ready[0].recv()
            except EOFError:
                passed, results[rank] = rank in may_die, "it died"
            if not passed:
                pytest.fail(f"rank {rank}: {results[rank]}", pytrace=False)
        return [results[rank] for rank in sorted(results)]

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
        self._folder.cleanup()


def on_ranks(world=None):
    """Runs a test in every rank. Without `world`, the test's parameter of that name gives their number."""

    def decorate(test):
        @functools.wraps(test)
        def run(**arguments):
            count = world or arguments["world"]
            pool = _pools.pop(count, None) or Pool(count)
            try:
                pool.run(test, **arguments)
            except BaseException:  # the other ranks may be stuck in a collective
                pool.close()
                raise
            _pools[count] = pool

        return run

    return decorate


@contextlib.contextmanager
def with_inductor():
    """On a CPU, ranks otherwise run their rewritten graphs node by node."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(inductor, "compile_graph", _compile_graph)
        yield


def close_pools():
    while _pools:
        _pools.popitem()[1].close()


def disconnect():
    for communicator in communicators([dist.group.WORLD.group_name]):
        communicator.close()


@contextlib.contextmanager
def peer_launches():
    """The shapes on which the peer kernel really ran."""
    shapes, run = [], TritonComm.run

    def counted(comm, spec, x, *operands, **options):
        shapes.append(tuple(x.shape))
        return run(comm, spec, x, *operands, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TritonComm, "run", counted)
        yield shapes


def of_each_rank(item):
    items = [None] * dist.get_world_size()
    dist.all_gather_object(items, item)
    return items


def assert_same_bits_on_all_ranks(*tensors):
    found = of_each_rank(
        [tensor.contiguous().view(torch.uint8).cpu().numpy().tobytes() for tensor in tensors]
    )
    assert all(item == found[0] for item in found)


def rows(*shape, seed=0, rank=None, dtype=torch.bfloat16):
    """Random values: the same on all ranks, or `rank`'s own."""
    generator = torch.Generator().manual_seed(seed * 64 + (0 if rank is None else 1 + rank))
    return torch.randn(shape, generator=generator).to(DEVICE, dtype)


def own_rows(*shape, **options):
    return rows(*shape, rank=dist.get_rank(), **options)


def summed_rows(*shape, **options):
    """The sum of all ranks' `own_rows`, in rank order and rounded once."""
    shares = [rows(*shape, rank=rank, **options) for rank in range(dist.get_world_size())]
    return sum(share.float() for share in shares).to(shares[0].dtype)
