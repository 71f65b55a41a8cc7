"""vLLM's row-parallel layer and its all-reduce, on two ranks."""

import contextlib
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from fusewright.ops.all_reduce.communicator import communicators
from tests.support.aiter import StandIn, all_reduce, forget_installation
from tests.support.graphs import assert_matches_eager
from tests.support.ranks import (
    assert_same_bits_on_all_ranks,
    of_each_rank,
    on_ranks,
    own_rows,
    peer_launches,
    rows,
)
from tests.vllm_plugin.support.blocks import WIDTH, Block, expected_of_experts, experts, run_both_ways
from tests.vllm_plugin.support.engine import AITER, TRITON, engine, randomized

# isort: split
from vllm.distributed import get_tp_group
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import RowParallelLinear

ROW_BYTES = 2 * WIDTH


@contextlib.contextmanager
def connected(switch, **settings):
    with engine(switch, **settings) as vllm:
        try:
            yield vllm
        finally:
            for communicator in communicators([get_tp_group().device_group.group_name]):
                communicator.close()


def reduce_view_norm():
    def forward(self, x, residual):
        total, _ = self.projection(x)
        return self.norm(total.view(-1, 1, WIDTH), residual.view(-1, 1, WIDTH))

    return Block(forward, projection=RowParallelLinear(2 * WIDTH, WIDTH, bias=False), norm=RMSNorm(WIDTH))


def assert_fused(vllm, provider):
    assert_same_bits_on_all_ranks(*run_both_ways(vllm, reduce_view_norm(), inputs=own_rows))
    assert vllm.outcomes() == [("fused", "all_reduce+add+rms_norm", provider, "passed")], vllm.report
    assert not any(map(vllm.witness.count, ("vllm.all_reduce", "vllm_ir.", "_c10d")))


@on_ranks(2)
def test_all_reduce_view_and_norm():
    """Of the two calls, the one with 7 tokens is above the limit, and goes through vLLM's communicator."""
    with connected(TRITON | {"allreduce_max_bytes": 4 * ROW_BYTES}) as vllm, peer_launches() as launches:
        communicator = get_tp_group().device_communicator
        communicator.sums = 0
        assert_fused(vllm, "triton")
        assert launches == [(3, WIDTH)]
        assert communicator.sums == 2 + 1  # the uncompiled block makes two
        assert "peer kernel passed its test" in vllm.report.notes[0].message


@on_ranks(2)
def test_all_reduce_view_and_norm_through_aiter():
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
        StandIn(patch, Path(folder))
        patch.setattr(all_reduce, "STORES", (dist.FileStore,))
        patch.setattr(all_reduce.CustomAllreduce, "made", [])
        with connected(AITER | {"allreduce_max_bytes": 2**20}) as vllm:
            (reducer,) = all_reduce.CustomAllreduce.made
            reducer.stages.clear()
            get_tp_group().device_communicator.sums = 0
            assert_fused(vllm, "aiter")
            assert len(reducer.stages) == 2 + 2  # the test of this form, and the calls
            assert get_tp_group().device_communicator.sums == 2 + 1  # the uncompiled block, and that test
    forget_installation()


@pytest.mark.parametrize("settings", [{"level": 1}, {"pass_config": {"fuse_allreduce_rms": False}}])
@on_ranks(2)
def test_vllm_keeps_its_all_reduce_where_that_fusion_is_off(settings):
    with connected(TRITON, **settings) as vllm:
        run_both_ways(vllm, reduce_view_norm(), inputs=own_rows)
        (site,) = (site for site in vllm.report.sites if "rms_norm" in site.parts)
        assert [(lost.part, lost.reason.code) for lost in site.dropped_parts] == [("all_reduce", "disabled")]
        assert (vllm.witness.count("vllm.all_reduce"), vllm.witness.count("_c10d")) == (1, 0)
        assert communicators([get_tp_group().device_group.group_name]) == []


@pytest.mark.parametrize("expert_parallel", [False, True])
@on_ranks(2)
def test_sharded_experts(expert_parallel):
    switch = {"providers": "triton", "kernels": "moe"}
    with connected(switch, level=0, custom_ops=["none"], expert_parallel=expert_parallel) as vllm:
        layer, x, logits = randomized(experts(64, 64)), rows(5, 64), rows(5, 4, seed=1)
        own, copies = layer.routed_experts, {}
        for name in ("w13_weight", "w2_weight"):
            getattr(own, name).mul_(1 + dist.get_rank())
            copies[name] = of_each_rank(getattr(own, name).data)
        whole = {"activation": own.activation, "top_k": 2}
        if expert_parallel:
            shards = [SimpleNamespace(**whole, **{name: torch.cat(parts) for name, parts in copies.items()})]
        else:
            shards = [
                SimpleNamespace(**whole, w13_weight=a, w2_weight=b)
                for a, b in zip(*copies.values(), strict=True)
            ]
        assert_matches_eager(
            vllm.run(layer, x, logits), sum(expected_of_experts(s, x, logits) for s in shards)
        )
        assert vllm.outcomes() == [("fused", "moe", "triton", "passed")]
        assert (own.expert_map is not None) == expert_parallel
