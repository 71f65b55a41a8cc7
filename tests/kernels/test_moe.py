import pytest
import torch
import torch.nn.functional as F

import fusewright as fw
from fusewright.compat.capture import without_collecting
from fusewright.ops.experts import launch as launcher
from fusewright.ops.experts.library import grouped_moe
from fusewright.ops.experts.spec import MoeOperands, MoeSpec
from fusewright.ops.row.spec import ActAndMul
from fusewright.ops.weight import QuantWeight
from tests.support.environment import DEVICE
from tests.support.experts import FORMATS, W8A8, WEIGHT_ONLY, Layer
from tests.support.kernels import launched_kernels
from tests.support.marks import slow
from tests.support.numerics import randn
from tests.support.targets import TARGETS


@pytest.fixture(autouse=True)
def tiles_of_each_target(target, monkeypatch):
    monkeypatch.setattr("fusewright.providers.triton.detect_target", lambda device: target)


def run(layer, x, shares, ids, provider="triton", **options):
    return fw.ops.moe(x, *layer.weights, shares, ids, provider=provider, **layer.options | options)


def worst_row(actual, expected):
    """A row that should be zero must be exactly so."""
    errors = (actual.double() - expected.double()).norm(dim=1) / (expected.double().norm(dim=1) + 1e-30)
    return errors.max().item()


def assert_right(layer, inputs, exact=None, quantized=False, **options):
    """A quantized input costs a few percent, so the kernel is also held to the definition's rounding."""
    exact = layer.exact(*inputs) if exact is None else exact
    ours, defined = (run(layer, *inputs, provider, **options) for provider in ("triton", "reference"))
    rounding = max(2 * torch.finfo(layer.dtype).eps, 1e-5)
    assert (ours.dtype, ours.shape) == (layer.dtype, exact.shape)
    assert max(worst_row(ours, exact), worst_row(defined, exact)) <= (0.12 if quantized else rounding)
    assert worst_row(ours, defined) <= (0.03 if quantized else rounding)


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("tokens", [1, 5])
def test_formats(kind, tokens):
    sizes = (384, 256) if "block" in kind else (160, 96)
    layer = Layer(kind, 3, *sizes, bias=tokens == 1)
    assert_right(layer, layer.inputs(tokens), quantized=kind in W8A8)


@pytest.mark.parametrize(
    ("kind", "dtype"), [("float", "float16"), ("float", "float32"), ("mxfp4", "float16")]
)
@pytest.mark.parametrize("tokens", [1, 5])
def test_dtypes(kind, dtype, tokens):
    layer = Layer(kind, 3, 64, 32, getattr(torch, dtype))
    x, shares, ids = layer.inputs(tokens)
    assert_right(layer, (x, shares.to(x.dtype), ids.int()))


@pytest.mark.parametrize("tokens", [1, 5])
@pytest.mark.parametrize("kind", ["fp8 tensor", "w8a8 channel", "fp8 block", "last-fp8 tensor"])
def test_static_scales(kind, tokens):
    layer, step = Layer(kind, 3, 256, 128), 0.01 if "fp8" in kind else 0.04
    step *= 2 if layer.weights[0].dtype == torch.float8_e4m3fnuz else 1  # it has half the range
    scales = {
        "x_scale": torch.tensor(step, device=DEVICE),
        "hidden_scale": torch.tensor([8 * step], device=DEVICE),
    }
    assert_right(layer, layer.inputs(tokens), quantized=True, **scales)


@pytest.mark.parametrize("tokens", [1, 5])
def test_an_input_that_comes_with_a_scale_for_each_block(tokens, target):
    layer = Layer("fp8 block", 3, 384, 256)
    x, shares, ids = layer.inputs(tokens)
    uneven = x * torch.tensor([1, 8, 0.25], dtype=x.dtype, device=DEVICE).repeat_interleave(128)
    blocks = uneven.float().view(tokens, 3, 128)
    scales = blocks.abs().amax(2) / 200
    codes = (blocks / scales[:, :, None]).view_as(x).to(layer.weights[0].dtype)
    gate_up, down = (
        QuantWeight(weight, layer.options[f"{name}_scale"], None, None, "w8a8")
        for name, weight in zip(("gate_up", "down"), layer.weights, strict=True)
    )
    spec = MoeSpec(x.dtype, ActAndMul(), "w8a8")
    given = MoeOperands(codes, scales.T.contiguous().T, shares, ids, None, None, gate_up, down).flat()
    (ours,) = launcher.run_moe(spec, target, *given)
    assert worst_row(ours, layer.exact(uneven, shares, ids)) <= 0.12
    assert worst_row(ours, spec.reference(*given)[0]) <= 0.03


@pytest.mark.parametrize("size", [1e-9, 1e6])
def test_one_mxfp4_token_of_any_size_and_weights_of_any_alignment(size):
    layer = Layer("mxfp4", 3, 64, 32)
    x, shares, ids = layer.inputs(1)
    for offset in (0, 1):
        layer.weights = [
            F.pad(weight.flatten(), (offset, 0))[offset:].view(weight.shape) for weight in layer.weights
        ]
        assert_right(layer, (x * size, shares, ids))


@pytest.mark.parametrize("kind", ["int4 group zero", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("tokens", [1, 5, 70])
def test_4_bit_weights_in_planes(kind, tokens):
    layer = Layer(kind, 3, 320, 192, bias=True)
    inputs = layer.inputs(tokens)
    assert_right(layer, inputs, layer.exact(*inputs, interleaved=tokens == 70), interleaved=tokens == 70)


@pytest.mark.skipif(DEVICE.type != "cpu" and TARGETS[0].arch != "sm_90", reason="it is for sm_90")
@pytest.mark.parametrize(("on_input", "interleaved"), [slow(False, False), (True, False), slow(True, True)])
def test_the_wide_kernel(on_input, interleaved, monkeypatch):
    monkeypatch.setattr(launcher, "goes_wide", lambda *_: True)
    layer = Layer("float", 3, 256, 768, bias=on_input)
    x, shares, ids = layer.inputs(140)
    ids[0] = -1
    exact = layer.exact(x, shares, ids, interleaved=interleaved, on_input=on_input)
    options = {"apply_router_weight_on_input": on_input, "interleaved": interleaved}
    with launched_kernels() as names:
        assert_right(layer, (x, shares, ids), exact, **options)
    assert names == {"group_kernel", "wide_kernel", "sum_kernel"}


@pytest.mark.parametrize("kind", [kind if kind == "mxfp4" else slow(kind) for kind in WEIGHT_ONLY])
def test_experts_that_are_unpacked_first(kind, monkeypatch):
    monkeypatch.setattr(launcher, "unpacks_first", lambda *_: True)
    layer = Layer(kind, 3, 256, 128, bias=True)
    with launched_kernels() as names:
        assert_right(layer, layer.inputs(5))
    assert "dequantize_kernel" in names


@pytest.mark.gpu
def test_a_long_prefill_of_mxfp4_experts():
    layer = Layer("mxfp4", 4, 2880, 2880, bias=True)
    inputs = layer.inputs(2048)
    assert_right(layer, inputs, layer.exact(*inputs, interleaved=True), interleaved=True)


def clamped(gate, up):
    gate, up = gate.clamp_max(7), up.clamp(-7, 7)
    return (up + 1) * gate * torch.sigmoid(1.702 * gate)


@pytest.mark.parametrize("tokens", [1, 5])
@pytest.mark.parametrize(
    ("activation", "gate", "interleaved", "on_input"),
    [
        ("gelu", lambda gate, up: F.gelu(gate) * up, False, True),
        ("gelu_tanh", lambda gate, up: F.gelu(gate, approximate="tanh") * up, True, True),
        ("swigluoai", clamped, True, False),
    ],
)
def test_options_on_transposed_weights_of_odd_sizes(tokens, activation, gate, interleaved, on_input):
    layer = Layer("float", 3, 72, 21, torch.float32, bias=True)
    x, shares, ids = layer.inputs(tokens, 3)
    inputs = (3 * randn(72, tokens, dtype=x.dtype).T, shares, ids)
    layer.weights = [weight.mT.contiguous() for weight in layer.weights]
    options = {"interleaved": interleaved, "apply_router_weight_on_input": on_input, "transposed": True}
    assert_right(
        layer, inputs, layer.exact(*inputs, gate, interleaved, on_input), activation=activation, **options
    )


@pytest.mark.parametrize("kind", ["float", "fp8 channel"])
@pytest.mark.parametrize("alone", [False, True])
def test_sentinel_and_out_of_range_ids_add_nothing(kind, alone):
    layer = Layer(kind, 2, bias=True)
    x, shares, _ = layer.inputs(5)
    ids = torch.tensor([[2, -1], [-1, -1], [0, 3], [4, 2], [2**32 + 2, -2]], device=DEVICE)
    local = torch.tensor([[0, -1], [-1, -1], [-1, 1], [-1, 0], [-1, -1]], device=DEVICE)
    table = {"expert_map": torch.tensor([-1, -1, 0, 1], device=DEVICE), "global_num_experts": 4}
    for own in [slice(row, row + 1) for row in range(5)] if alone else [slice(None)]:
        exact = layer.exact(x[own], shares[own], local[own])
        assert_right(layer, (x[own], shares[own], ids[own]), exact, kind != "float", **table)
    assert not run(layer, x, shares, torch.full_like(ids, -1)).any()
    assert not run(layer, x, shares, torch.full_like(ids, 2)).any()


@pytest.mark.parametrize("provider", ["triton", "reference"])
def test_two_ranks_add_up_to_one(provider):
    layer = Layer("float", 8, 64, 32, torch.float32)
    x, shares, ids = layer.inputs(6, 3)
    parts = []
    for rank in range(2):
        table = torch.full((8,), -1, dtype=torch.int32, device=DEVICE)
        table[rank::2] = torch.arange(4)
        weights = [weight[rank::2] for weight in layer.weights]
        parts.append(fw.ops.moe(x, *weights, shares, ids, expert_map=table, provider=provider))
    assert worst_row(sum(parts), layer.exact(x, shares, ids)) < 1e-5


@pytest.mark.parametrize("tokens", [8, 30, 70, 600])
def test_all_tokens_on_one_expert(tokens):
    layer = Layer("float", 4, 64, 32)
    x, shares, ids = layer.inputs(tokens)
    assert_right(layer, (x, shares, torch.full_like(ids, 2)))


@pytest.mark.parametrize("kind", ["float", "fp8 channel"])
def test_many_experts_and_few_tokens(kind):
    layer = Layer(kind, 70, 32, 128)
    for tokens in (2, 9):
        assert_right(layer, layer.inputs(tokens, 3), quantized=kind != "float")


@pytest.mark.parametrize("kind", ["float", "fp8 channel"])
def test_zero_tokens(kind):
    layer = Layer(kind)
    assert run(layer, *layer.inputs(0)).shape == (0, 128)


@pytest.mark.parametrize("kind", ["float", "fp8 channel"])
def test_chunks_bound_the_scratch_memory(kind, monkeypatch):
    layer, launches, launch = Layer(kind, 2, 64, 32), [], launcher._Launch.run
    inputs = layer.inputs(11)
    whole = run(layer, *inputs)
    monkeypatch.setattr(launcher, "MOST_SCRATCH", 4 * 2 * 96 * (2 if kind == "float" else 3))
    monkeypatch.setattr(
        launcher._Launch, "run", lambda self, out: launches.append(len(out)) or launch(self, out)
    )
    assert torch.equal(run(layer, *inputs), whole)
    assert launches == [3, 4, 4]


@pytest.mark.parametrize("tokens", [1, 3])
def test_offsets_past_int32(tokens, huge_storage):
    layer = Layer("float", 3, 32, 16)
    x, shares, ids = layer.inputs(tokens)
    layer.weights = [
        x.new_empty(0).set_(huge_storage, start, weight.shape, (2**30, weight.shape[2], 1)).copy_(weight)
        for start, weight in zip((0, 1024), layer.weights, strict=True)
    ]
    assert_right(layer, (x, shares, torch.full_like(ids, 2)))


@pytest.mark.parametrize("on_input", [False, True])
def test_the_library_form(on_input, monkeypatch):
    def through_library(spec, operands, provider):
        return [grouped_moe(spec, spec.unpack(*operands)).unflatten(0, (9, 2)).sum(1)]

    monkeypatch.setattr("fusewright.ops.traced.dispatch", through_library)
    layer = Layer(bias=True)
    x, shares, ids = layer.inputs(9)
    ids[0], ids[1, 0] = -1, 4
    actual = run(layer, x, shares, ids, apply_router_weight_on_input=on_input)
    assert worst_row(actual, layer.exact(x, shares, ids, on_input=on_input)) < 2**-6


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["float", "fp8 channel", "mxfp4"])
@pytest.mark.parametrize("tokens", [1, 32, 1024])
def test_replays_give_the_same_bits_and_follow_new_routes(kind, tokens):
    layer = Layer(kind, 16, 1024, 768)
    inputs = layer.inputs(tokens, 4)
    assert_right(layer, inputs, quantized=kind in W8A8)
    graph = torch.cuda.CUDAGraph()
    with without_collecting(), torch.cuda.graph(graph):
        out = run(layer, *inputs)
    for _ in range(20):
        torch._foreach_copy_(inputs, layer.inputs(tokens, 4))
        graph.replay()
        assert torch.equal(out, run(layer, *inputs))
