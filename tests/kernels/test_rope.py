import pytest
import torch
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek
from transformers.models.glm import modeling_glm as glm
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import fusewright as fw
from fusewright.ops.rotary.launch import run_rope
from fusewright.ops.rotary.spec import RopeSpec
from fusewright.ops.row.spec import Norm
from tests.support.environment import DEVICE
from tests.support.numerics import assert_outputs_match, randn


def projected(tokens, width, dtype=torch.bfloat16):
    """Slices of one merged projection, as the kernel meets them."""
    merged = randn(2, tokens, 15, width, dtype=dtype).transpose(1, 2)
    return merged.split([9, 3, 3], 1)


def test_the_definition_is_transformers():
    q, k, _ = projected(3, 16, torch.float32)
    cos, sin = randn(2, 3, 16, dtype=torch.float32), randn(2, 3, 16, dtype=torch.float32)
    actual = fw.ops.rope(q, k, cos[:, None], sin[:, None], provider="reference")
    torch.testing.assert_close(actual, apply_rotary_pos_emb(q, k, cos, sin))


@pytest.mark.parametrize(
    ("tokens", "width", "table"), [(0, 64, 64), (1, 128, 128), (17, 64, 32), (2, 80, 80), (2, 2, 1)]
)
@pytest.mark.parametrize("norm", [False, True])
@pytest.mark.parametrize("write", [False, True])
def test_against_the_definition(tokens, width, table, norm, write):
    q, k, v = projected(tokens, width)
    cos, sin, old = randn(1, 1, tokens, table), randn(1, 1, tokens, table), randn(2, 2, 3, 20, width)
    weights = (randn(width), randn(width)) if norm else None
    positions = torch.randperm(20, device=DEVICE)[:tokens]
    results = []
    for provider in ("triton", "reference"):
        caches = old.clone()
        options = {"norm_weights": weights, "write": (v, positions, *caches) if write else None}
        results.append((*fw.ops.rope(q, k, cos, sin, **options, provider=provider), caches))
    assert_outputs_match(*results)
    assert torch.equal(results[0][2], old) == (not write or tokens == 0)


@pytest.mark.parametrize(
    ("pairs", "theirs"),
    [("interleaved", glm.apply_rotary_pos_emb), ("unzipped", deepseek.apply_rotary_pos_emb_interleave)],
)
def test_the_definitions_of_neighboring_pairs_are_transformers(pairs, theirs):
    q, k, _ = projected(3, 16, torch.float32)
    cos, sin = randn(2, 3, 8, dtype=torch.float32), randn(2, 3, 8, dtype=torch.float32)
    actual = RopeSpec(pairs=pairs).reference(q, k, None, None, cos[:, None], sin[:, None])
    torch.testing.assert_close(actual, list(theirs(q, k, cos.tile(2), sin.tile(2))))


@pytest.mark.parametrize("pairs", ["halves", "interleaved", "unzipped"])
@pytest.mark.parametrize(("rotary_dim", "table"), [(None, 20), (24, 24), (16, 8)])
@pytest.mark.parametrize("only_q", [False, True])
def test_pairs_and_partial_heads(target, pairs, rotary_dim, table, only_q):
    spec, (q, k, _) = RopeSpec(Norm(1e-6, 1.0), pairs, rotary_dim, only_q), projected(3, 40)
    operands = (q, k, randn(40), randn(40), randn(2, 1, 3, table), randn(2, 1, 3, table))
    assert_outputs_match(run_rope(spec, target, *operands), spec.reference(*operands))
