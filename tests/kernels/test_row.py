"""The row kernel against its definition, and the faults that other fusion systems shipped."""

import pytest
import torch

import fusewright as fw
from fusewright.ops import Quant
from tests.support.environment import DEVICE
from tests.support.marks import slow
from tests.support.numerics import FP8_TYPES, assert_outputs_match, ones, randn
from tests.support.targets import TARGETS

FP8 = FP8_TYPES[-1]
EPILOGUES = {
    "plain": {},
    "pad": {"pad_to": 1536},
    "pad and plain": {"pad_to": 1281, "plain": True},
    "token": {"quant": Quant("token", dtype=FP8), "plain": True},
    "static": {"quant": Quant("static", dtype=FP8), "scale": torch.tensor([0.004], device=DEVICE)},
    "group 64": {"quant": Quant("group", 64, FP8, column_major_scales=True)},
    "group 128 padded": {"quant": Quant("group", 128, FP8), "pad_to": 2304},
    "group for TMA": {"quant": Quant("group", 128, FP8, column_major_scales=True, aligned_scales=True)},
    "scale bounds": {
        "quant": Quant(
            "token", dtype=FP8, limit=224.0, amax_min=0.5, amax_max=3.0, scale_rounding=torch.bfloat16
        )
    },
}
both_providers = pytest.mark.parametrize("provider", ["triton", "reference"])


@pytest.fixture(autouse=True)
def with_the_tiles_of_a_gpu(monkeypatch):
    monkeypatch.setattr("fusewright.providers.triton.detect_target", lambda device: TARGETS[-1])


def assert_kernel_matches(op, *args, **kwargs):
    assert_outputs_match(op(*args, **kwargs, provider="triton"), op(*args, **kwargs, provider="reference"))


@pytest.mark.parametrize("epilogue", EPILOGUES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_add_norm(epilogue, dtype):
    x, residual, weight = randn(3, 1280, dtype=dtype), randn(3, 1280, dtype=dtype), randn(1280, dtype=dtype)
    assert_kernel_matches(
        fw.ops.rms_norm, x, weight, residual=residual, round_before_weight=True, **EPILOGUES[epilogue]
    )


@pytest.mark.parametrize("epilogue", EPILOGUES)
@pytest.mark.parametrize(
    ("op", "options"),
    [
        (fw.ops.swiglu, {}),
        (fw.ops.swiglu, {"interleaved": True, "alpha": 1.702, "limit": 1.5, "up_offset": 1.0}),
        (fw.ops.geglu, {}),
        (fw.ops.geglu, {"approximate": "tanh"}),
    ],
)
def test_gates(epilogue, op, options):
    assert_kernel_matches(op, randn(2, 2560), **options, **EPILOGUES[epilogue])


@pytest.mark.parametrize("dtype", FP8_TYPES)
@pytest.mark.parametrize("scheme", ["token", "group"])
@pytest.mark.parametrize("width", [128, 2176])
def test_quantize_alone(dtype, scheme, width):
    assert_kernel_matches(fw.ops.quantize, randn(2, 5, width), Quant(scheme, dtype=dtype))


@pytest.mark.parametrize("options", [{"weight_offset": 1.0}, {"eps": 0.5}, {"out_dtype": torch.float32}])
@pytest.mark.parametrize("weight_dtype", [None, torch.bfloat16, torch.float32])
def test_weights(options, weight_dtype):
    assert_kernel_matches(
        fw.ops.rms_norm, randn(5, 96), weight_dtype and randn(96, dtype=weight_dtype), **options
    )


@pytest.mark.parametrize("epilogue", ["plain", "token", "group 64"])
def test_rows_wider_than_the_registers(epilogue):
    width = 40_064
    assert_kernel_matches(
        fw.ops.rms_norm, randn(2, width), randn(width), residual=randn(2, width), **EPILOGUES[epilogue]
    )


@both_providers
def test_the_norm_reads_the_rounded_sum(provider):
    result = fw.ops.rms_norm(
        ones(1, 64), eps=1.0, residual=ones(1, 64) * 2**-8, out_dtype=torch.float32, provider=provider
    )
    assert (result.residual == 1).all()
    torch.testing.assert_close(result.out, torch.full_like(result.out, 0.5**0.5))


@both_providers
@pytest.mark.parametrize("residual", [False, True])
def test_an_fp32_weight_keeps_its_low_bits(provider, residual):
    weight = ones(512, dtype=torch.float32) + 2**-9
    options = {
        "residual": ones(4, 512) if residual else None,
        "out_dtype": torch.float32,
        "provider": provider,
    }
    scales = fw.ops.rms_norm(ones(4, 512), weight, quant=Quant(dtype=FP8), **options).scales
    torch.testing.assert_close(
        scales, torch.full_like(scales, (1 + 2**-9) / torch.finfo(FP8).max), rtol=1e-5, atol=0
    )


@pytest.mark.parametrize(
    ("shape", "cut"),
    [
        ((5, 2112), lambda t: t[:, :1536]),
        ((64, 64), lambda t: t.T),
        ((5, 768), lambda t: t[:, 128:640].unflatten(-1, (4, 128))),
        ((2, 3, 2, 3, 70), lambda t: t.permute(3, 1, 0, 2, 4)[..., 1:65]),
        ((1, 64), lambda t: t.expand(3, 64)),
        ((128,), lambda t: t[::2]),
    ],
)
def test_strided_inputs(shape, cut):
    base = randn(*shape)
    before, x = base.clone(), cut(base)
    dense, weight = randn(*x.shape), randn(2 * x.shape[-1])[::2]
    for first, second in ((x, dense), (dense, x)):
        strided = fw.ops.rms_norm(first, weight, residual=second, provider="triton")
        copied = fw.ops.rms_norm(
            first.contiguous(), weight.clone(), residual=second.contiguous(), provider="triton"
        )
        assert_outputs_match(strided, copied)
    assert torch.equal(base, before)


@pytest.mark.parametrize("width", [1, 64, 257, 2880, 5120, 7168, 16384])
def test_odd_widths(width):
    result = fw.ops.rms_norm(ones(3, width), ones(width), pad_to=width + 192, plain=True, provider="triton")
    assert (result.out == 1).all()
    assert (result.padded[:, :width] == 1).all()
    assert (result.padded[:, width:] == 0).all()


@both_providers
@pytest.mark.parametrize("epilogue", ["plain", "token", "static", "group 64"])
def test_zero_tokens(provider, epilogue, monkeypatch):
    monkeypatch.setattr("fusewright.ops.row.launch.row_kernel", None)
    empty, options = randn(0, 4096), {"provider": provider, **EPILOGUES[epilogue]}
    norm = fw.ops.rms_norm(empty, ones(4096), residual=empty, **options)
    for result in (norm, fw.ops.swiglu(empty, empty, **options), fw.ops.geglu(empty, empty, **options)):
        written = result.out if epilogue == "plain" else result.codes
        assert (written.shape, written.dtype) == ((0, 4096), torch.bfloat16 if epilogue == "plain" else FP8)
    assert norm.residual.shape == (0, 4096)


@both_providers
@pytest.mark.parametrize("scheme", ["token", "group"])
def test_zero_rows_get_zero_codes_and_a_positive_scale(provider, scheme):
    x = randn(3, 256)
    x[0], x[1, :128] = 0, 0
    result = fw.ops.quantize(x, Quant(scheme, dtype=FP8), provider=provider)
    assert (result.codes.float()[x == 0] == 0).all()
    assert (result.scales.isfinite() & (result.scales > 0)).all()


@both_providers
@pytest.mark.parametrize("dtype", FP8_TYPES)
def test_each_format_has_its_own_limit(provider, dtype):
    limit = {torch.float8_e4m3fn: 448, torch.float8_e4m3fnuz: 240}[dtype]
    tiny = torch.tensor(0.001, device=DEVICE)
    saturated = fw.ops.quantize(ones(3, 256), Quant("static", dtype=dtype), scale=tiny, provider=provider)
    assert (saturated.codes.float() == limit).all()
    scales = fw.ops.quantize(ones(1, 256), Quant(dtype=dtype), provider=provider).scales
    assert scales.item() == pytest.approx(1 / limit)


@both_providers
@pytest.mark.parametrize(("column_major", "strides"), [(False, (4, 1)), (True, (1, 3))])
def test_scale_layouts(provider, column_major, strides):
    maxima = torch.arange(1.0, 13, device=DEVICE).view(3, 4)
    quant = Quant("group", dtype=FP8, column_major_scales=column_major)
    scales = fw.ops.quantize(maxima.repeat_interleave(128, 1).bfloat16(), quant, provider=provider).scales
    torch.testing.assert_close(scales, maxima / torch.finfo(FP8).max)
    assert scales.stride() == strides


def test_a_nan_stays_visible_and_in_its_row():
    x = randn(2, 100)
    x[0, 3] = float("nan")
    codes = fw.ops.rms_norm(x, quant=Quant(dtype=FP8), pad_to=128, provider="triton").codes.float()
    assert codes[0, :100].isnan().all()
    assert codes[1].isfinite().all()


@pytest.mark.parametrize("width", [128, slow(4096)])
def test_a_row_has_the_same_bits_in_any_batch(width):
    row, weight = randn(1, width, dtype=torch.float32), randn(width, dtype=torch.float32)
    results = [
        fw.ops.rms_norm(row.repeat(count, 1), weight, provider="triton").out for count in (1, 255, 256, 257)
    ]
    assert all((result == results[0]).all() for result in results)


@pytest.mark.parametrize("strides", [(2**30, 1), (1, 2**25)])
def test_offsets_past_int32(strides, huge_storage):
    rows = randn(3, 65)
    far_apart = (
        torch.tensor([], dtype=torch.bfloat16, device=DEVICE)
        .set_(huge_storage, 0, rows.shape, strides)
        .copy_(rows)
    )
    assert_outputs_match(
        fw.ops.rms_norm(far_apart, provider="triton"), fw.ops.rms_norm(rows, provider="triton")
    )


@pytest.mark.gpu
def test_outputs_past_int32():
    x = randn(1, 8192).expand(262_145, 8192)
    out = fw.ops.rms_norm(x, provider="triton").out
    assert torch.equal(out[-1], out[0])


@both_providers
def test_power_of_two_scales_round_up_but_not_past_a_power(provider):
    limit = torch.finfo(FP8).max
    largest = torch.tensor([limit / 4, limit / 4 * 1.01, limit / 7, 0.0], device=DEVICE)
    quant = Quant("group", 32, FP8, column_major_scales=True, aligned_scales=True, power_of_two_scales=True)
    result = fw.ops.quantize(largest.repeat_interleave(32).repeat(5, 1), quant, provider=provider)
    assert result.scales.tolist() == [[0.25, 0.5, 0.25, quant.zero_scale]] * 5
    assert result.scales.stride() == (1, 8)
