"""The peer kernel and its protocol. Without a GPU it is interpreted, over shared host memory."""

import itertools
import random
import time

import pytest
import torch
import torch.distributed as dist

import fusewright as fw
from fusewright.comm.rendezvous import Rendezvous
from fusewright.compat.capture import without_collecting
from fusewright.compiler.check.poison import PoisonedMemory
from fusewright.ops.all_reduce import kernel as jit
from fusewright.ops.all_reduce.peer import TritonComm
from fusewright.ops.all_reduce.spec import AllReduceSpec
from fusewright.ops.row.spec import Norm, RowSpec
from tests.support.environment import DEVICE
from tests.support.graphs import FP8, assert_matches_eager
from tests.support.marks import slow
from tests.support.ranks import (
    PEER,
    assert_same_bits_on_all_ranks,
    of_each_rank,
    on_ranks,
    own_rows,
    peer_launches,
    rows,
    summed_rows,
)

BF16 = torch.bfloat16
interpreted = pytest.mark.skipif(DEVICE.type != "cpu", reason="it changes the kernel as it is interpreted")


def fused(x, weight=None, config=PEER, **options):
    return fw.ops.all_reduce_rms_norm(x, weight, config=config, provider="triton", **options)


def new_comm():
    return TritonComm(Rendezvous(dist.group.WORLD, DEVICE, 60))


def wrong_calls(comm, shots, sizes, delay=0.0):
    """Back to back, with new data in each. Rank 1 comes late to every other call."""
    row = RowSpec(BF16, Norm(1e-6))
    spec, totals = AllReduceSpec(row, "any", dist.get_world_size(), total=True, timeout=60), []
    shares = [own_rows(*size, seed=seed) for seed, size in enumerate(sizes)]
    for number, x in enumerate(shares):
        time.sleep(delay * (dist.get_rank() == 1) * (number % 2))
        totals.append(comm.run(spec, x, *[None] * 6, shots=shots)[1])
    wrong = [not torch.equal(got, summed_rows(*got.shape, seed=seed)) for seed, got in enumerate(totals)]
    return sum(of_each_rank(sum(wrong)))


@interpreted
@pytest.mark.parametrize(
    ("world", "shots", "fault"),
    [
        (2, 1, None),
        (4, 2, None),
        slow(2, 2, None),
        slow(4, 1, None),
        (2, 1, "no first barrier"),
        (2, 2, "no first barrier"),
        (2, 2, "no second barrier"),
        (2, 1, "one buffer"),
    ],
)
@on_ranks()
def test_the_protocol_needs_each_of_its_parts(world, shots, fault):
    """Rank 1 also dawdles after each barrier, so that the others get as far ahead as they can."""
    comm, barrier, turns = new_comm(), jit._barrier, itertools.cycle(["first", "second"][:shots])

    def changed(counters, own, epoch, patience, peers):
        waits = fault != f"no {next(turns)} barrier"
        passed = barrier(counters, own, epoch, patience if waits else 0, peers)
        time.sleep((0.4 if fault else 0.15) * (dist.get_rank() == 1))
        return passed if waits else epoch + 1

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jit, "_barrier", changed)
        if fault == "one buffer":
            patch.setattr(jit, "_share_offset", lambda epoch, slab: jit.COUNTER_BYTES + 0 * epoch)
        wrong = wrong_calls(comm, shots, [(1, 64), (1, 64), (1, 64), (3, 100), (1, 40)], 0.15)
    assert (wrong > 0) == (fault is not None)


@pytest.mark.gpu
@pytest.mark.parametrize("world", [2, 4, 8])
@on_ranks()
def test_a_thousand_calls_back_to_back(world):
    comm, sizes = new_comm(), [(1, 7168), (5, 2048), (130, 512), (2, 2560)]
    assert [wrong_calls(comm, shots, sizes * 125, 0.001) for shots in (1, 2)] == [0, 0]


@pytest.mark.gpu
@pytest.mark.parametrize("world", [2, 4, 8])
@on_ranks()
def test_shuffled_replays_equal_eager_and_outlive_their_communicator(world):
    def three_sums(x, residual):
        for _ in range(3):
            residual = fused(x, residual=residual).residual
        return residual

    captures = {}
    with fw.ops.connect(config=PEER), peer_launches() as launches:
        for count in (1, 2, 4, 8):
            inputs, graph = (own_rows(count, 2048), rows(count, 2048)), torch.cuda.CUDAGraph()
            three_sums(*inputs)
            with without_collecting(), torch.cuda.graph(graph):
                captures[count] = graph, inputs, three_sums(*inputs)
        assert len(launches) == 24
        for seed, count in enumerate(random.Random(0).choices(list(captures), k=24)):
            graph, (x, residual), result = captures[count]
            x.copy_(own_rows(count, 2048, seed=seed))
            graph.replay()
            total = summed_rows(count, 2048, seed=seed)
            assert torch.equal(result, residual + total + total + total)
    graph.replay()
    assert result.isnan().all()


@pytest.mark.parametrize(
    ("dtype", "width", "options"),
    [
        (BF16, 2880, {"pad_to": 3072, "plain": True}),
        (BF16, 7168, {"quant": fw.ops.Quant("group", dtype=FP8, column_major_scales=True)}),
        (torch.float16, 257, {"quant": fw.ops.Quant(dtype=FP8), "weight_offset": 1.0}),
        (torch.float32, 1, {}),
    ],
)
@on_ranks(2)
def test_strided_operands_and_each_epilogue(dtype, width, options):
    fw.ops.connect(config=PEER)
    x, residual = own_rows(3, 2, width + 8, dtype=dtype)[:, 1, :width], rows(width, 3, dtype=dtype).T
    weight, bias = rows(width, dtype=torch.float32), rows(width, seed=1, dtype=dtype)
    with peer_launches() as launches, PoisonedMemory():
        actual = fused(x, weight, bias=bias, residual=residual, **options)
    total = summed_rows(3, 2, width + 8, dtype=dtype)[:, 1, :width] + bias
    expected = fw.ops.rms_norm(total, weight, residual=residual, provider="reference", **options)
    actual, expected = ([item for item in outputs if item is not None] for outputs in (actual, expected))
    assert launches == [(3, width)]
    assert_matches_eager(actual, expected)
    assert_same_bits_on_all_ranks(*actual)


@on_ranks(2)
def test_no_residual_a_rounded_sum_and_no_tokens():
    def filled(*by_rank, count=4):
        return torch.full((count, 512), by_rank[dist.get_rank()], dtype=BF16, device=DEVICE)

    fw.ops.connect(config=PEER)
    with peer_launches() as launches, PoisonedMemory():
        assert fused(filled(1.0, 2.0)).out.unique().tolist() == [1]
        assert fused(filled(1.0, 2**-8), residual=filled(2**-8, 2**-8)).residual.unique().tolist() == [1]
        assert fused(filled(1.0, 2.0, count=0)).out.shape == (0, 512)
    assert len(launches) == 3


@on_ranks(2)
def test_all_ranks_fall_back_together_at_the_limit_and_on_very_wide_rows():
    fw.ops.connect(config=PEER)
    calls = [(count, width, 3 * width * 2) for width in (2048, 2560) for count in (2, 3, 4)]
    with peer_launches() as launches:
        for count, width, limit in [*calls, (1, 16385, 2**30)]:
            actual = fused(own_rows(count, width), config=fw.Config(allreduce_max_bytes=limit)).out
            assert_matches_eager(actual, fw.ops.rms_norm(summed_rows(count, width), provider="reference").out)
    assert launches == [(2, 2048), (3, 2048), (2, 2560), (3, 2560)]


@on_ranks(2)
def test_bad_arguments_and_opcheck():
    x = own_rows(2, 64)
    for options, message in [
        ({"bias": rows(32)}, "bias has shape"),
        ({"bias": rows(64).float()}, "bias is torch.float32"),
        ({"residual": rows(3, 64)}, "residual has shape"),
        ({"group": "world"}, "group must be a process group"),
    ]:
        with pytest.raises(ValueError, match=message):
            fused(x, **options)
    spec = AllReduceSpec(RowSpec(BF16, Norm(1e-6)), "any", 2, total=True, rehearsal=1)
    for op in (torch.ops.fusewright.all_reduce_triton, torch.ops.fusewright.all_reduce_reference):
        assert set(torch.library.opcheck(op.default, (x, *[None] * 6, spec.encode())).values()) == {"SUCCESS"}


def test_without_a_process_group():
    with pytest.raises(ValueError, match="there is no process group"):
        fw.ops.connect()
