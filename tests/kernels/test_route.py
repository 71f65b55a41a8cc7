import pytest
import torch
from transformers import AutoConfig
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3TopkRouter

import fusewright as fw
from tests.support.environment import DEVICE
from tests.support.numerics import randn

pytestmark = pytest.mark.parametrize("provider", ["triton", "reference"])


def after(logits, k):
    best, ids = logits.topk(k)
    return best.softmax(1), ids


def sigmoid(logits, k):
    best, ids = logits.topk(k)
    return best.sigmoid(), ids


@pytest.mark.parametrize(("experts", "k"), [(8, 2), (128, 8), (60, 1), (3, 3)])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, lambda logits, k: logits.softmax(1).topk(k)),
        ({"renormalize": True}, after),
        ({"scoring": "sigmoid"}, sigmoid),
    ],
)
def test_top_k(provider, experts, k, options, expected):
    logits = 3 * randn(70, experts + 5, dtype=torch.float32)[:, 5:]
    torch.testing.assert_close(
        fw.ops.route(logits, k, provider=provider, **options), tuple(expected(logits, k))
    )


@pytest.mark.parametrize(("experts", "groups", "top", "k"), [(256, 8, 4, 8), (60, 3, 2, 5)])
def test_grouped_sigmoid_with_a_bias(provider, experts, groups, top, k):
    sizes = {"n_routed_experts": experts, "n_group": groups, "topk_group": top, "num_experts_per_tok": k}
    router = DeepseekV3TopkRouter(AutoConfig.for_model("deepseek_v3", hidden_size=16, **sizes)).to(DEVICE)
    router.weight.normal_(std=0.3)
    bias = router.e_score_correction_bias.normal_(std=0.5).sub_(1)
    logits, weights, ids = router(randn(9, 16, dtype=torch.float32))
    settings = {"bias": bias, "groups": groups, "top_groups": top, "scale": 2.5, "provider": provider}
    ours, our_ids = fw.ops.route(logits, k, scoring="sigmoid", renormalize=True, **settings)
    zeros = torch.zeros_like(logits)
    torch.testing.assert_close(zeros.scatter(1, our_ids, ours), zeros.scatter(1, ids, weights))


@pytest.mark.parametrize("groups", [1, 2])
def test_ties_and_nan_still_give_distinct_experts(provider, groups):
    nan, inf = float("nan"), float("inf")
    logits = torch.tensor([[1.0, 1, 1, 1], [nan] * 4, [-inf] * 4, [nan, 0, 2, 2]], device=DEVICE).bfloat16()
    weights, ids = fw.ops.route(
        logits, 2, scoring="sigmoid", groups=groups, out_dtype=logits.dtype, provider=provider
    )
    assert ids.tolist() == [[0, 1], [0, 1], [0, 1], [2, 3]]
    assert weights.dtype == logits.dtype


def test_zero_tokens(provider):
    assert [tensor.shape for tensor in fw.ops.route(randn(0, 8), 2, provider=provider)] == [(0, 2)] * 2
