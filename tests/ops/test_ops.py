import pytest
import torch

import fusewright as fw
import fusewright.providers.resolve  # registers the ops of each provider
from fusewright.ops import Quant
from fusewright.ops.attn.spec import AttentionSpec, RopeAttentionSpec
from fusewright.ops.experts.spec import MoeSpec
from fusewright.ops.gemm.spec import LinearSpec, NormLinearSpec
from fusewright.ops.packed.spec import PackedLinearSpec
from fusewright.ops.paged_attn.spec import PagedAttentionSpec
from fusewright.ops.rotary.spec import RopeCacheSpec, RopeSpec
from fusewright.ops.router.spec import RouteSpec
from fusewright.ops.row.spec import ActAndMul, Norm, RowSpec
from tests.support.environment import DEVICE
from tests.support.graphs import FP8
from tests.support.numerics import ones, randn, relative_error

BF16 = torch.bfloat16
ADD_NORM = Norm(1e-6, 0.0, BF16, BF16, BF16)


def heads():
    return randn(2, 4, 1, 16), randn(2, 2, 1, 16), None, None, randn(1, 1, 1, 16), randn(1, 1, 1, 16)


def writes():
    return randn(2, 2, 1, 16), torch.tensor([3], device=DEVICE)


def caches():
    return randn(2, 2, 8, 16), randn(2, 2, 8, 16)


CALLS = {
    "norm and pad": lambda: (
        RowSpec(BF16, ADD_NORM, padded=True, pad_to=160),
        randn(3, 128),
        randn(3, 128),
        randn(128),
        None,
        None,
    ),
    "gate and groups": lambda: (
        RowSpec(BF16, gate=ActAndMul(), quant=Quant("group", 64, FP8, column_major_scales=True)),
        *randn(3, 256).chunk(2, -1),
        *[None] * 3,
    ),
    "linear": lambda: (LinearSpec(BF16), randn(3, 32), None, [randn(16, 32), randn(8, 32)], [], []),
    "norm_linear": lambda: (
        NormLinearSpec(RowSpec(BF16, ADD_NORM), LinearSpec(BF16)),
        randn(1, 32),
        randn(1, 32),
        randn(32),
        [randn(8, 32)],
        [],
    ),
    "packed_linear": lambda: (
        PackedLinearSpec(BF16, "int4"),
        *(randn(3, 64), None, [ones(8, 32, dtype=torch.uint8)], [randn(8, 2)], [], [], []),
    ),
    "route": lambda: (RouteSpec(2), randn(3, 8), None),
    "moe": lambda: (
        MoeSpec(BF16, ActAndMul()),
        *(randn(3, 32), None, randn(3, 1), ones(3, 1, dtype=torch.int64), None, None),
        *(randn(2, 32, 32), None, None, None, None),
        *(randn(2, 32, 16), None, None, None, None),
    ),
    "rope": lambda: (RopeSpec(), *heads()),
    "rope_cache": lambda: (RopeCacheSpec(), *heads(), *writes(), None, None, *caches()),
    "attention": lambda: (AttentionSpec(0.25), heads()[0], *caches(), *[None] * 4),
    "paged_attention": lambda: (
        PagedAttentionSpec(0.25),
        *(randn(1, 2, 1, 16) for _ in "qkv"),
        *(randn(4, 2, 16) for _ in "kv"),
        *(torch.tensor(own, device=DEVICE) for own in ([0, 1], [0, 3], [2, 0, 1])),
        None,
    ),
    "rope_attention": lambda: (
        RopeAttentionSpec(RopeCacheSpec(), AttentionSpec(0.25)),
        *heads(),
        *writes(),
        *[None] * 4,
        *caches(),
    ),
}


@pytest.mark.parametrize("provider", ["triton", "reference"])
@pytest.mark.parametrize("name", CALLS)
def test_opcheck(provider, name):
    spec, *operands = CALLS[name]()
    results = torch.library.opcheck(
        getattr(torch.ops.fusewright, f"{spec.op}_{provider}").default, (*operands, spec.encode())
    )
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("name", [name for name in CALLS if name in fw.ops.OPS and fw.ops.OPS[name].traced])
def test_a_traced_node_stands_for_its_call(name):
    spec, *operands = CALLS[name]()
    traced = fw.ops.OPS[name].traced
    arguments = (*operands, *traced.options(spec))
    assert traced.as_call(*arguments)[0] == spec
    assert set(torch.library.opcheck(traced.op, arguments).values()) == {"SUCCESS"}


def layer(x, weight, matrix):
    normalized = fw.ops.rms_norm(x, weight, residual=x, quant=Quant(dtype=FP8))
    y = fw.ops.linear(normalized.codes, matrix, x_scale=normalized.scales, weight_scale=weight[:1].abs())
    heads = fw.ops.swiglu(y).out.view(1, 1, 3, 32)
    return fw.ops.attention(*fw.ops.rope(heads, heads, heads.cos(), heads.sin()), heads, causal=True)


@pytest.mark.parametrize("backend", ["aot_eager", "eager"])
def test_ops_trace_whole_under_any_backend(backend):
    operands = randn(3, 64), randn(64) / 8, randn(64, 64).to(FP8)
    assert (
        relative_error(torch.compile(layer, backend=backend, fullgraph=True)(*operands), layer(*operands))
        < 0.05
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fw.ops.rms_norm(ones(2, 8), ones(7)), r"weight has shape \[7\], but x is 8 wide"),
        (lambda: fw.ops.rms_norm(ones(2, 8), residual=ones(3, 8)), r"residual has shape \[3, 8\]"),
        (lambda: fw.ops.rms_norm(ones(2, 8, dtype=torch.int32)), "x must be bfloat16"),
        (lambda: fw.ops.rms_norm(ones(2, 8), torch.ones(8, device="meta")), "weight is on meta"),
        (lambda: fw.ops.rms_norm(ones(2, 8), pad_to=4), "already 8 wide"),
        (lambda: fw.ops.rms_norm(ones(2, 8), eps=-1), "eps"),
        (lambda: fw.ops.rms_norm(ones(2, 8), provider="tritn"), "did you mean 'triton'"),
        (lambda: fw.ops.route(ones(2, 8), 9), "k is 9"),
        (lambda: fw.ops.route(ones(2, 8), 2, groups=3), "of 3 equal groups"),
        (lambda: fw.ops.swiglu(ones(2, 7)), "even width"),
        (lambda: fw.ops.quantize(ones(2, 100), Quant("group")), "128 does not divide 100"),
        (lambda: fw.ops.quantize(ones(2, 8), Quant("static")), "scale must be given"),
        (lambda: fw.ops.linear(ones(2, 8), ones(4, 9)), r"weight has shape \[4, 9\]"),
        (lambda: fw.ops.linear(ones(2, 8), ones(4, 8).half()), "weight is torch.float16"),
        (lambda: fw.ops.linear(ones(2, 8).to(FP8), ones(4, 8).to(FP8)), "x_scale and weight_scale"),
        (
            lambda: fw.ops.linear(
                ones(2, 8).to(FP8), ones(4, 8).to(FP8), x_scale=ones(3), weight_scale=ones(1)
            ),
            "x_scale has shape",
        ),
        (lambda: fw.ops.attention(ones(1, 3, 1, 8), ones(1, 2, 5, 8), ones(1, 2, 5, 8)), "but k has"),
        (lambda: fw.ops.attention(*[ones(1, 2, 5, 8)] * 3, ones(1, 1, 5, 4).bool()), "mask has shape"),
        (lambda: fw.ops.rope(*[ones(1, 2, 5, 8)] * 2, *[ones(1, 1, 4, 8)] * 2), "cos and sin"),
    ],
)
def test_bad_operands_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def fp8(*shape):
    return ones(*shape).to(FP8)


QUANTIZED = {
    "w_gate_up": fp8(4, 64, 128),
    "w_down": fp8(4, 128, 32),
    "gate_up_scale": ones(4),
    "down_scale": ones(4),
}
PACKED = {
    name: ones(4, *shape, dtype=torch.uint8)
    for name, shape in (("w_gate_up", (64, 64)), ("w_down", (128, 16)))
}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": ones(1, 3, 128)}, "x must be"),
        ({"x": ones(3, 128).half()}, "w_gate_up is torch.bfloat16, but x"),
        ({"w_gate_up": ones(4, 128, 64)}, r"w_gate_up has shape \[4, 128, 64\]"),
        ({"w_down": ones(3, 128, 32)}, r"w_down has shape \[3, 128, 32\], but \[4, 128, 32\]"),
        ({"topk_ids": ones(3, 2)}, "topk_ids is torch.bfloat16"),
        ({"topk_weights": ones(3, 1)}, "topk_weights must"),
        ({"expert_map": ones(8)}, "expert_map must"),
        ({"global_num_experts": 8}, "global_num_experts is 8, but w_gate_up"),
        ({"activation": "relu"}, "activation must"),
        ({"down_bias": ones(4, 32)}, "down_bias is"),
        ({"down_scale": ones(4)}, "down_scale must be given exactly"),
        ({"x_scale": ones(1)}, "x_scale .* needs weight_format 'w8a8'"),
        (QUANTIZED | {"down_scale": None}, "down_scale must be given exactly"),
        (QUANTIZED | {"gate_up_scale": ones(4, 128)}, r"gate_up_scale has shape \[4, 128, 1\]"),
        (QUANTIZED | {"hidden_scale": ones(4)}, r"hidden_scale has shape \[4\]"),
        (QUANTIZED | {"down_zero_point": ones(4)}, "down_zero_point needs"),
        (PACKED, "weight_format must be one of"),
        (QUANTIZED | PACKED | {"weight_format": "mxfp4"}, "gate_up_scale is torch.bfloat16"),
        (
            QUANTIZED
            | PACKED
            | {"weight_format": "int4", "down_scale": ones(4, 128, 2), "provider": "triton"},
            "down_scale has groups of 16",
        ),
    ],
)
def test_bad_operands_of_the_experts_are_named(changes, message):
    weights = {"w_gate_up": ones(4, 64, 128), "w_down": ones(4, 128, 32)}
    routing = {"topk_weights": ones(3, 2), "topk_ids": ones(3, 2, dtype=torch.int32)}
    with pytest.raises(ValueError, match=message):
        fw.ops.moe(**{"x": ones(3, 128)} | weights | routing | changes)


def test_gradients_flow_through_the_definition():
    x = randn(2, 8, dtype=torch.float32).requires_grad_()
    with torch.enable_grad():
        with pytest.raises(ValueError, match="no_grad"):
            fw.ops.rms_norm(x, provider="triton")
        (actual,) = torch.autograd.grad(fw.ops.rms_norm(x).out[:, 0].sum(), x)
        (expected,) = torch.autograd.grad(torch.nn.functional.rms_norm(x, (8,), eps=1e-6)[:, 0].sum(), x)
    torch.testing.assert_close(actual, expected)
