"""AITER's norms and gates, against the stand-in."""

import pytest
import torch
import torch.nn.functional as F

import fusewright as fw
from fusewright.ops import Quant
from tests.support.aiter import StandIn
from tests.support.graphs import assert_matches_eager, llama_norm, rewrite
from tests.support.numerics import ones, randn

both_gpus = pytest.mark.parametrize("aiter", ["mi300x", "mi355x"], indirect=True)
STATIC, GROUP = "fused_rms_fp8_per_tensor_static_quant", "fused_rms_fp8_group_quant"
# The epilogue, and the entry point that serves it without and with a residual.
NORMS = {
    "plain": ({}, "rms_norm", "rmsnorm2d_fwd_with_add"),
    "pad": ({"pad_to": 300}, None, "fused_add_rmsnorm_pad"),
    "pad and plain": ({"pad_to": 1024, "plain": True}, None, "fused_add_rmsnorm_pad"),
    "token": (
        {"quant": ("token",)},
        "rmsnorm2d_fwd_with_dynamicquant",
        "rmsnorm2d_fwd_with_add_dynamicquant",
    ),
    "static": ({"quant": ("static",), "plain": True}, STATIC, STATIC),
    "group": ({"quant": ("group", 64), "plain": True}, GROUP, GROUP),
    "group, column-major": ({"quant": ("group", 64, True)}, GROUP, GROUP),
}


def epilogue(aiter, quant=None, **options):
    if quant is None:
        return options
    scheme, size, column_major = (*quant, *(128, False)[len(quant) - 1 :])
    scale = ones(1, dtype=torch.float32) / 99 if scheme == "static" else None
    return options | {
        "quant": Quant(scheme, size, aiter.fp8, column_major_scales=column_major),
        "scale": scale,
    }


def assert_right(op, *args, **kwargs):
    ours, defined = (op(*args, **kwargs, provider=name) for name in ("aiter", "reference"))
    assert [out is None for out in ours] == [out is None for out in defined]
    pairs = [pair for pair in zip(ours, defined, strict=True) if pair[0] is not None]
    assert [got.stride() for got, _ in pairs] == [wanted.stride() for _, wanted in pairs]
    assert_matches_eager(*zip(*pairs, strict=True))


@both_gpus
@pytest.mark.parametrize(
    ("name", "adds"), [(n, adds) for n in NORMS for adds in (0, 1) if NORMS[n][1 + adds]]
)
def test_norms(aiter, poisoned, name, adds):
    options, *entries = NORMS[name]
    for x in (randn(2, 3, 256), randn(1, 256), randn(5, 300)[:, 4:260], randn(256, 3).T, randn(0, 256)):
        residual = torch.randn_like(x) if adds else None
        assert_right(fw.ops.rms_norm, x, randn(512)[::2], residual=residual, **epilogue(aiter, **options))
    assert aiter.calls == {entries[adds]: 4}


def test_codes_need_no_rounding_before_them(aiter):
    assert_right(fw.ops.rms_norm, randn(3, 256), randn(256), out_dtype=torch.float32, quant=Quant())


def test_gemma_s_weight_and_a_wide_row(aiter):
    x, residual = randn(2, 3, 16384, dtype=torch.float16)
    assert_right(fw.ops.rms_norm, x, randn(16384, dtype=torch.float16), residual=residual, weight_offset=1.0)


def test_the_release_that_drops_gemma_s_offset_in_wide_rows_gets_only_narrow_ones(monkeypatch, tmp_path):
    aiter = StandIn(monkeypatch, tmp_path, version="0.1.17")
    norm(8192, residual=randn(2, 8192), weight_offset=1.0)
    with pytest.raises(ValueError, match=r"needs 0\.1\.18"):
        norm(8196, residual=randn(2, 8196), weight_offset=1.0)
    assert aiter.calls == {"rmsnorm2d_fwd_with_add": 1}


@both_gpus
@pytest.mark.parametrize(
    ("op", "quant"),
    [(fw.ops.swiglu, ("static",)), (fw.ops.swiglu, ("group", 64, True)), (fw.ops.geglu, ("group",))],
)
def test_gates(aiter, poisoned, op, quant):
    merged, options = randn(2, 3, 512), epilogue(aiter, quant)
    for operands in ([merged], [merged[0, 0]], merged.chunk(2, -1)[::-1], [randn(3, 256), randn(3, 256)]):
        assert_right(op, *operands, **options)
    assert_right(op, merged, interleaved=True, **options)


def test_rows_beyond_32_bit_offsets_go_in_pieces(aiter, monkeypatch):
    monkeypatch.setattr("tests.support.aiter.rows.MOST_OFFSET", 1025)
    monkeypatch.setattr("fusewright.providers.aiter.rows._MOST_ELEMENTS", 1024)
    assert_right(fw.ops.rms_norm, randn(5, 256), randn(256), **epilogue(aiter, ("group", 64, True)))
    assert aiter.calls == {GROUP: 3}


def norm(width=256, dtype=torch.bfloat16, weight=torch.bfloat16, **options):
    return fw.ops.rms_norm(
        randn(2, width, dtype=dtype), randn(width, dtype=weight), provider="aiter", **options
    )


def gate(op=fw.ops.swiglu, **options):
    return op(randn(2, 512), provider="aiter", **options)


REFUSALS = {
    "not float32": lambda: norm(dtype=torch.float32),
    "not bfloat16 and float32": lambda: norm(residual=randn(2, 256, dtype=torch.float32)),
    "need a weight of bfloat16": lambda: norm(weight=torch.float32),
    "no multiple of 4": lambda: norm(257),
    "takes at most 8192": lambda: norm(16384, quant=Quant()),
    "at most 65536": lambda: norm(65540),
    "offsets the weight only": lambda: norm(weight_offset=1.0),
    "only with a residual": lambda: norm(pad_to=512),
    "no plain output": lambda: norm(quant=Quant(), plain=True),
    "both pad and quantize": lambda: norm(quant=Quant(), pad_to=512),
    "on mi355x AITER has float8_e4m3fn": lambda: norm(quant=Quant(dtype=torch.float8_e4m3fnuz)),
    "limited to 224": lambda: norm(quant=Quant(limit=224.0)),
    "bounded or rounded": lambda: norm(quant=Quant(scale_min=1 / (448 * 512))),
    "which AITER's are not": lambda: norm(quant=Quant("group", power_of_two_scales=True)),
    "does not align": lambda: norm(quant=Quant("group", column_major_scales=True, aligned_scales=True)),
    "quantizes per token": lambda: gate(quant=Quant()),
    "no limit": lambda: gate(quant=Quant("group"), limit=7.0),
    "codes are its one result": gate,
    "SiLU only": lambda: gate(fw.ops.geglu, quant=Quant("static"), scale=ones(1)),
    "quantizer alone": lambda: fw.ops.quantize(randn(2, 256), provider="aiter"),
    "not used for linear": lambda: fw.ops.linear(randn(2, 64), randn(64, 64), provider="aiter"),
}


@pytest.mark.parametrize("reason", REFUSALS)
def test_what_it_cannot_honor_is_declined_with_the_reason(aiter, reason):
    with pytest.raises(ValueError, match=reason):
        REFUSALS[reason]()
    assert not aiter.calls


def padded(x, residual, weight):
    return F.pad(llama_norm(total := x + residual, weight), (0, 192)), total


@pytest.mark.parametrize("aiter", ["mi300x"], indirect=True)
def test_it_is_first_by_default_passes_the_check_and_leaves_the_rest_to_triton(aiter):
    def layer(x, residual, weight, scale):
        quants = [Quant(scheme, dtype=aiter.fp8) for scheme in ("token", "group", "static")]
        results = [
            fw.ops.rms_norm(x + n, weight, residual=residual, quant=quant, scale=scale if n == 2 else None)
            for n, quant in enumerate(quants)
        ]
        results += [fw.ops.swiglu(x + n, residual, quant=quants[n]) for n in (1, 0)]
        return [out for result in results for out in result if out is not None]

    operands = randn(4, 256), randn(4, 256), randn(256), ones(1, dtype=torch.float32) / 50
    *taken, left = rewrite(layer, *operands, config=aiter.config).sites
    assert [(site.provider, site.check, site.parts[-1]) for site in taken] == [
        ("aiter", "passed", "quant")
    ] * 4
    assert (left.provider, left.check, left.parts) == ("triton", "passed", ("swiglu", "quant"))
    assert [(item.provider, item.reason.code) for item in left.rejected_providers] == [
        ("aiter", "unsupported")
    ]


def test_swapped_results_are_caught_and_triton_takes_the_site(aiter):
    aiter.spoil("fused_add_rmsnorm_pad", lambda results: results[::-1])
    with pytest.warns(fw.FusionWarning, match="not using provider 'aiter'"):
        (site,) = rewrite(padded, randn(4, 320), randn(4, 320), randn(320), config=aiter.config).sites
    assert (site.provider, site.check, site.parts) == ("triton", "passed", ("add", "rms_norm", "pad"))
    assert [(item.provider, item.reason.code) for item in site.rejected_providers] == [
        ("aiter", "check_failed")
    ]
