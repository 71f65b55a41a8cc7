"""AITER's fused all-reduce, on two ranks with the stand-in."""

import contextlib
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

import fusewright as fw
from fusewright.compat.tensor_parallel import distributed_config
from fusewright.compiler.check.poison import PoisonedMemory
from fusewright.compiler.fingerprint import fingerprint
from fusewright.ops.all_reduce.communicator import fallback_notes
from fusewright.ops.all_reduce.spec import AllReduceSpec
from fusewright.ops.row.quant import Quant
from fusewright.ops.row.spec import Norm, RowSpec
from fusewright.ops.spec import Call
from fusewright.providers.aiter import AiterProvider
from fusewright.target import named_target
from tests.support.aiter import StandIn, all_reduce, forget_installation
from tests.support.aiter.all_reduce import CustomAllreduce
from tests.support.graphs import assert_matches_eager, llama_norm, rewrite
from tests.support.models import sites_with, tiny_model
from tests.support.numerics import ones
from tests.support.ranks import disconnect, on_ranks, own_rows, peer_launches, rows

BF16 = torch.bfloat16
BOTH = fw.Config(target="mi355x", providers=("aiter", "triton"), allreduce_max_bytes=2**30)
ALONE = fw.Config(providers=("aiter",), allreduce_max_bytes=2**30)


@contextlib.contextmanager
def stand_in(spoil=None, stores=(dist.FileStore,), spoil_experts=lambda out: out):
    """Yields the communicators that are made. The tests' ranks meet through a file."""
    disconnect()
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
        aiter = StandIn(patch, Path(folder))
        aiter.spoil("fused_moe", spoil_experts)
        patch.setattr(all_reduce, "STORES", stores)
        patch.setattr(CustomAllreduce, "made", [])
        if spoil:
            right = CustomAllreduce.custom_fused_ar_rms
            patch.setattr(CustomAllreduce, "custom_fused_ar_rms", lambda *a, **k: spoil(right(*a, **k)))
        try:
            yield CustomAllreduce.made
        finally:
            disconnect()
            forget_installation()


def layer(x, residual, weight):
    total = collectives.wait_tensor(collectives.all_reduce(x, "sum", dist.group.WORLD)) + residual
    normed = llama_norm(total, weight)
    return normed, F.pad(normed, (0, 128)), total


def operands(width=640):
    return own_rows(3, width), rows(3, width, seed=1), rows(width, seed=2)


def assert_right(x, weight, **options):
    ours, defined = (
        [
            out
            for out in fw.ops.all_reduce_rms_norm(x, weight, config=ALONE, provider=name, **options)
            if out is not None
        ]
        for name in ("aiter", "reference")
    )
    assert_matches_eager(ours, defined)


@on_ranks(2)
def test_its_communicator_is_made_once_tested_used_and_closed():
    with stand_in() as made:
        for _ in range(2):
            communicator = fw.ops.connect(config=ALONE)
        (reducer,) = made
        assert set(reducer.stages) == {1, 2}
        assert reducer.max_size <= 2**26
        (site,) = rewrite(layer, *operands(), config=BOTH).sites
        assert (site.provider, site.parts) == ("aiter", ("all_reduce", "add", "rms_norm", "pad"))

        x, residual, weight = operands()
        assert_right(x, weight, residual=residual, weight_offset=1.0)
        reducer.stages.clear()
        assert_right(x, weight, residual=residual, weight_offset=1.0)
        assert reducer.stages == [1]
        with PoisonedMemory():  # AITER always adds a residual
            assert_right(ones(4, 512) * (1 + dist.get_rank()), ones(512))

        communicator.close()
        assert reducer.closed
        assert_right(x, weight, residual=residual)


@on_ranks(2)
def test_the_swapped_results_of_older_releases_are_caught_and_the_site_goes_to_triton():
    with stand_in(spoil=lambda results: results[::-1]) as made:
        before = fingerprint(BOTH)
        with pytest.warns(fw.FusionWarning, match="not aiter's peer kernel.*wrong result"):
            fw.ops.connect(config=BOTH)
        assert made[0].closed
        assert fingerprint(BOTH) != before
        with peer_launches() as launches:
            (site,) = rewrite(layer, *operands(), config=BOTH).sites
        assert (site.provider, site.check, site.parts[0], len(launches)) == (
            "triton",
            "passed",
            "all_reduce",
            1,
        )
        assert "wrong result" in site.rejected_providers[0].reason.message


@on_ranks(2)
def test_a_form_that_is_wrong_on_one_rank_is_dropped_by_all():
    def spoil(results):
        out, total = results
        return (out * 1.1 if out.shape[1] == 1024 and dist.get_rank() == 1 else out), total

    with stand_in(spoil) as made:
        fw.ops.connect(config=ALONE)
        x, residual, weight = operands(1024)
        with pytest.warns(fw.FusionWarning, match="at width 1024 uses the group's own.*rank 1"):
            assert_right(x, weight, residual=residual)
        made[0].stages.clear()
        assert_right(x, weight, residual=residual)
        assert made[0].stages == []
        assert "at width 1024, which failed its test" in fallback_notes("0", None)[0].message


@on_ranks(2)
def test_a_set_up_that_aiter_refuses_leaves_the_group_s_own():
    with stand_in(stores=(dist.TCPStore,)), pytest.warns(fw.FusionWarning, match="no TCPStore"):
        assert not fw.ops.connect(config=ALONE).has_peer_kernel


@pytest.mark.parametrize("wrong_rank", [None, 1])
@on_ranks(2)
def test_ranks_shuffle_their_shards_together_or_not_at_all(wrong_rank, tmp_path):
    whole = tiny_model("qwen3_moe", num_hidden_layers=1, hidden_size=128, moe_intermediate_size=128)
    whole.save_pretrained(tmp_path)  # which only rank 0 writes
    dist.barrier()
    model = AutoModelForCausalLM.from_pretrained(
        tmp_path, distributed_config=distributed_config(whole.config, 2)
    )
    with stand_in(spoil_experts=lambda out: -out if dist.get_rank() == wrong_rank else out):
        fw.prepare(
            model, fw.Config(target="mi355x", providers=("aiter", "reference"), merge_projections=False)
        )
    (site,) = sites_with(fw.report(model), "shuffle")
    assert site.status == ("fused" if wrong_rank is None else "declined")
    name = "model.layers.0.mlp.experts.down_proj"
    assert torch.equal(model.state_dict()[name].full_tensor(), whole.state_dict()[name])


@pytest.mark.parametrize(
    ("reason", "ranks", "width", "options"),
    [
        ("6 ranks", 6, 4096, {}),
        ("width is 256", 2, 256, {}),
        ("width is 1028", 4, 1028, {}),
        ("width is 32768", 8, 32768, {}),
        ("width is 1028", 2, 1024, {"padded": True, "pad_to": 1028}),
        ("no quantizer", 2, 1024, {"quant": Quant()}),
    ],
)
def test_what_it_cannot_honor_is_declined_with_the_reason(reason, ranks, width, options):
    spec = AllReduceSpec(RowSpec(BF16, Norm(1e-6, sum_rounding=BF16), **options), "0", ranks)
    given = (ones(2, width), None, None, ones(2, width), ones(width), None, None)
    assert reason in AiterProvider().declines(Call(spec, given, named_target("mi300x"))).message
