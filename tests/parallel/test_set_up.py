"""A group's set-up: its test, its agreement, its end, and ranks that fail."""

import gc
import itertools
import os
import socket
import uuid
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

import fusewright as fw
from fusewright.comm import memory
from fusewright.compat.distributed import symmetric_addresses, symmetric_bytes
from fusewright.ops.all_reduce import communicator
from fusewright.ops.all_reduce import validate as case
from fusewright.ops.all_reduce.peer import TritonComm, rate_of
from tests.support.environment import DEVICE
from tests.support.graphs import TRITON, assert_matches_eager, llama_norm
from tests.support.marks import slow
from tests.support.ranks import (
    PEER,
    Pool,
    disconnect,
    of_each_rank,
    on_ranks,
    own_rows,
    peer_launches,
    rows,
    with_inductor,
)


def block(x, residual, weight):
    dist.all_reduce(x := x * 2)
    return llama_norm(x + residual, weight)


def run_compiled(config=PEER):
    """How often the peer kernel ran, and the report."""
    backend, inputs = fw.Backend(config), (own_rows(2, 64), rows(2, 64), rows(64))
    with peer_launches() as launches:
        assert_matches_eager(torch.compile(block, backend=backend)(*inputs), block(*inputs))
    return len(launches), backend.report


@on_ranks(2)
def test_it_is_made_once_and_compiled_code_survives_its_end():
    disconnect()
    compiled, inputs = (
        torch.compile(block, backend=fw.Backend(PEER)),
        (own_rows(2, 64), rows(2, 64), rows(64)),
    )
    with fw.ops.connect(config=PEER) as first:
        if dist.get_rank() == 0:  # so it cannot have communicated
            assert fw.ops.connect(config=PEER) is first
        launches, report = run_compiled()
        assert launches == 1
        assert "passed its test on all ranks of group '0'" in report.notes[0].message
        expected = compiled(*inputs)
    first.close()
    with peer_launches() as launches:
        assert_matches_eager(compiled(*inputs), expected)
    assert launches == []
    assert "no peer kernel is set up" in run_compiled()[1].notes[0].message


def _no_memory(patch):
    def refuse(*_, **__):
        raise MemoryError("no room")

    patch.setattr(memory, "symmetric_bytes", refuse)
    patch.setattr(memory.Path, "write_bytes", refuse)


def _other_node(patch):
    patch.setattr(socket, "gethostname", lambda: "elsewhere")


def _wrong_in_two_shots(patch):
    run = TritonComm.run
    patch.setattr(TritonComm, "run", lambda *args, shots: [out * shots for out in run(*args, shots=shots)])


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (_no_memory, "on rank 1, no room"),
        (_other_node, "its ranks are on 2 nodes"),
        (_wrong_in_two_shots, "on rank 1, the kernel gave a wrong result"),
    ],
)
@on_ranks(2)
def test_a_fault_on_one_rank_makes_all_fall_back(fault, reason):
    disconnect()
    with pytest.MonkeyPatch.context() as patch, pytest.warns(fw.FusionWarning, match=reason):
        if dist.get_rank() == 1:
            fault(patch)
        refused = fw.ops.connect(config=PEER)
    with refused:
        launches, report = run_compiled()
        assert (launches, report.notes[0].code) == (0, "own_all_reduce")
        assert reason in report.notes[0].message
        with pytest.raises(fw.FusionError, match=reason):
            fw.ops.connect(config=replace(PEER, require="all_reduce"))


@on_ranks(2)
def test_the_limit_is_where_the_slowest_rank_stops_gaining():
    """The clock is scripted: rank 1's kernel loses from the second size on. A configuration overrides it."""
    times = iter([2, 1, 2, 1 + 2 * dist.get_rank()])
    disconnect()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(case, "_seconds", lambda *_, real=case._seconds: real(*_) * 0 + next(times))
        fw.ops.connect(config=TRITON)
    with peer_launches() as launches:
        for width, limit in ((4096, None), (4097, None), (64, 0), (4098, 10_000)):
            config = fw.Config(allreduce_max_bytes=limit)
            fw.ops.all_reduce_rms_norm(own_rows(1, width), config=config, provider="triton")
    assert launches == [(1, 4096), (1, 4098)]
    assert "more than 8,192 bytes (as measured)" in run_compiled(TRITON)[1].notes[0].message


@pytest.mark.parametrize("stalled", [(), *((call, call + 1) for call in range(12))], ids=str)
def test_a_stall_while_polls_are_timed_does_not_shorten_the_timeout(stalled):
    calls = itertools.count()
    rate = rate_of(lambda polls: 1e-4 + polls * 1e-6 + 0.1 * (next(calls) in stalled))
    assert rate == pytest.approx(1e6)


@on_ranks(2)
def test_ranks_that_disagree_get_an_error():
    with pytest.raises(fw.CollectiveError, match=r"rank 0 has .* 16, but rank 1 has .* 17"):
        fw.ops.connect(config=replace(PEER, allreduce_max_bytes=16 + dist.get_rank()))


@on_ranks(4)
def test_subgroups_beside_the_world():
    pairs = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])]
    pair, x = pairs[dist.get_rank() // 2], torch.full((1, 64), 2.0 ** dist.get_rank(), device=DEVICE)
    fw.ops.connect(config=PEER)
    with fw.ops.connect(pair, PEER), peer_launches() as launches:
        totals = [
            fw.ops.all_reduce_rms_norm(
                x, residual=x * 0, group=group, config=PEER, provider="triton"
            ).residual
            for group in (pair, None, pair)
        ]
    own = 3 if dist.get_rank() < 2 else 12
    assert ([total[0, 0].item() for total in totals], len(launches)) == ([own, 15, own], 3)


@pytest.mark.slow
@on_ranks(2)
def test_a_cache_hit_on_one_rank_only():
    fw.ops.connect(config=PEER)
    first = uuid.uuid4().hex
    for tag in (first, first if dist.get_rank() == 0 else uuid.uuid4().hex):
        torch.compiler.reset()
        with with_inductor(), torch.compiler.config.patch(cache_key_tag=tag):
            launches, report = run_compiled()
    assert of_each_rank(report.graphs[0].cached) == [True, False]
    assert (launches, report.sites[0].parts) == (1, ("all_reduce", "add", "rms_norm"))
    assert "passed its test" in report.notes[0].message


def _held():
    gc.collect()
    if DEVICE.type == "cuda":
        return torch.cuda.memory_allocated(), torch.cuda.mem_get_info()[0] // 2**26
    with open("/proc/self/maps") as maps:
        return maps.read().count("fusewright-"), len(os.listdir("/proc/self/fd"))


def _lost_by_torch():
    """Its symmetric memory never frees two small tables of addresses."""
    before = _held()[0]
    symmetric_addresses(symmetric_bytes(1024, DEVICE), dist.group.WORLD)
    return _held()[0] - before


@pytest.mark.parametrize("world", [2, *(pytest.param(world, marks=pytest.mark.gpu) for world in (4, 8))])
@on_ranks()
def test_set_ups_and_closes_leave_memory_flat(world):
    disconnect()
    held, lost = [], _lost_by_torch() if DEVICE.type == "cuda" else 0
    assert lost <= 1024
    for number in range(100 if DEVICE.type == "cuda" else 2):
        with pytest.MonkeyPatch.context() as patch:
            if world > 2:  # each call waits for every process's turn on the GPU
                patch.setitem(case._ROWS, "cuda", (300,))
            with fw.ops.connect(config=PEER) as made:
                assert made.has_peer_kernel
        if number in (0, 1, 99):
            dist.barrier()
            own, other = _held()
            held.append((own - number * lost, other))
            dist.barrier()
    assert held[-1] == held[-2], f"{held}; other processes on the GPU count too"
    assert not communicator._OPEN


IMPATIENT = replace(PEER, collective_timeout=1.0)


def _lose_a_rank():
    """Rank 1 comes too late, and must not read stale rows. Then it dies, and a set-up misses it."""

    def call(config=IMPATIENT):
        return fw.ops.all_reduce_rms_norm(own_rows(1, 64), config=config, provider="triton").out

    def assert_fails(made, calls):
        results = []
        with pytest.raises(fw.CollectiveError, match="did not reach an all-reduce"):
            for _ in range(calls):
                results.append(call())
            made.check()
        assert results[calls - 1].isnan().all()
        with pytest.raises(fw.CollectiveError, match="did not reach an all-reduce"):
            call()
        return results

    rank = dist.get_rank()
    with fw.ops.connect(config=PEER) as made:
        right = call(PEER)
        if rank != 1:
            assert_fails(made, 1)
        dist.barrier()
        if rank == 1:
            assert torch.equal(assert_fails(made, 2)[0], right)
    dist.barrier()
    with fw.ops.connect(config=PEER) as made:
        if rank == 1:
            os.kill(os.getpid(), 9)
        assert_fails(made, 1)
    with pytest.raises(fw.CollectiveError, match="has died, or did not join"):
        fw.ops.connect(config=IMPATIENT)
    return "errors"


def _never_arrive():
    if dist.get_rank() != 1:
        with pytest.raises(fw.CollectiveError, match="did not join its set-up within 1 s"):
            fw.ops.connect(config=IMPATIENT)
    return "errors" if dist.get_rank() != 1 else "it stayed away"


@pytest.mark.parametrize(
    ("work", "fate", "world"),
    [
        (_lose_a_rank, "it died", 2),
        (_never_arrive, "it stayed away", 2),
        slow(_lose_a_rank, "it died", 4),
        pytest.param(_lose_a_rank, "it died", 8, marks=pytest.mark.gpu),
    ],
)
def test_a_lost_rank_gives_the_others_an_error_and_no_numbers(work, fate, world):
    pool = Pool(world)
    try:
        assert pool.run(work, may_die=[1]) == [fate if rank == 1 else "errors" for rank in range(world)]
    finally:
        pool.close()
