"""Judges one output. Both the original and the replacement are measured against an fp64 run."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fusewright.compiler.check.execute import WrongResult

# A GPU's fp32 exp, rsqrt and division are approximate, and sums run in any order.
FP32_NOISE = 1e-5
_FP8_STEP = 2**-3


def compare(
    name: str, actual: Tensor, original: Tensor, exact: Tensor, rows: int, noise: float, mixes: bool
) -> None:
    """Raise `WrongResult` if `actual` is clearly further from `exact` than `original` is.

    `noise` is the relative step of the coarsest rounding in the region, FP8 aside. `mixes` says that each
    value is a sum over a whole row. Its error is then a draw of chance, which may cancel in one value of the
    original, so each value is held to the original's worst in that row.
    """
    if (actual.shape, actual.dtype) != (original.shape, original.dtype):
        raise WrongResult(f"{name} differs in shape or dtype")
    if not actual.is_floating_point():
        _require((actual == original).reshape(rows, -1).all(1), f"{name} has a wrong value")
        return
    info = torch.finfo(actual.dtype)
    got, source, truth = (tensor.double().reshape(rows, -1) for tensor in (actual, original, exact))
    defined = source.isfinite() & truth.isfinite()
    if name == "scales":  # where the original has no floor, ours is positive and its codes are zero, not NaN
        defined &= (source != 0) | ~((got >= 0) & (got <= 2**-20))
    got, source, truth = (tensor.where(defined, 0.0) for tensor in (got, source, truth))
    _require(got.isfinite().all(1), f"{name} holds NaN or infinity")

    error, source_error = (got - truth).abs(), (source - truth).abs()
    size = truth.norm(dim=1)
    underflow = info.smallest_normal * info.eps
    slack = noise * (4 * truth.abs() + (size / truth.shape[1] ** 0.5)[:, None]) + underflow
    if info.bits == 8:
        bound = torch.maximum(source_error, truth.abs() * _FP8_STEP / 2) + slack
        _require((error <= bound).all(1), f"{name} has a wrong value")
        # FP8's own rounding hides an error of a few percent in each value, but not in their fitted gain.
        drift = ((got - source) * truth).sum(1).abs()
        flips = _FP8_STEP * truth.square().norm(dim=1) + underflow * truth.abs().sum(1)
        _require(drift <= 1.5 * noise * size.square() + flips, f"{name} is off by a common factor")
    else:
        comparable = source_error.amax(1, keepdim=True) if mixes else source_error
        _require((error <= 2 * comparable + slack).all(1), f"{name} has a wrong value")
        bound = 2 * source_error.norm(dim=1) + noise * size + underflow * truth.shape[1] ** 0.5
        _require(error.norm(dim=1) <= bound, f"{name} is less accurate than the original")


def excuse_idle_scales(names: Sequence[str], actual: list[Tensor], original: list[Tensor]) -> list[Tensor]:
    """Where a group's codes are all zero on both sides, any finite positive scale means the same.

    Libraries differ in the one they give, so there `actual` gets the original's.
    """
    if "codes" not in names:
        return actual
    got, source = (outputs[names.index("codes")].float() for outputs in (actual, original))

    def excused(scales: Tensor, wanted: Tensor) -> Tensor:
        if (got.shape, scales.shape, scales.dtype) != (source.shape, wanted.shape, wanted.dtype):
            return scales
        idle = ((got == 0) & (source == 0)).reshape(scales.numel(), -1).all(1).view(scales.shape)
        return _in_layout_of(scales, wanted.where(idle & (scales > 0) & scales.isfinite(), scales))

    return [
        excused(a, o) if name == "scales" else a for name, a, o in zip(names, actual, original, strict=True)
    ]


def excuse_boundary_scales(
    names: Sequence[str], actual: list[Tensor], original: list[Tensor]
) -> list[Tensor]:
    """A scale that is rounded up to a power of two doubles with the last bit of a group's largest value.

    Where one side's largest code is the limit and the other has twice its scale, `actual` is rescaled.
    """
    if not {"codes", "scales"} <= set(names):
        return actual
    (codes, scales), (their_codes, their_scales) = (
        (outputs[names.index("codes")], outputs[names.index("scales")]) for outputs in (actual, original)
    )
    if (codes.shape, scales.shape) != (
        their_codes.shape,
        their_scales.shape,
    ) or not codes.is_floating_point():
        return actual
    got, source = (own.float().reshape(scales.numel(), -1) for own in (codes, their_codes))
    ratio, limit = (scales / their_scales).reshape(-1, 1), torch.finfo(codes.dtype).max
    finer = torch.where(ratio > 1, source, got).abs().amax(1, keepdim=True)
    is_power = torch.frexp(their_scales.float()).mantissa.reshape(-1, 1) == 0.5
    flipped = is_power & ((ratio == 2) | (ratio == 0.5)) & (finer == limit)
    if not flipped.any():
        return actual
    rescaled = (got * ratio).where(flipped, got).view(codes.shape)

    def excused(name: str, own: Tensor, theirs: Tensor) -> Tensor:
        if name == "scales":
            return theirs.where(flipped.view(own.shape), own)
        return rescaled.view(own.shape) if name == "codes" else own

    return [_in_layout_of(own, excused(n, own, o)) for n, own, o in zip(names, actual, original, strict=True)]


def _in_layout_of(own: Tensor, values: Tensor) -> Tensor:
    """Unlike `clone`, this keeps the gaps between aligned columns."""
    return values if values is own else own.new_empty_strided(own.shape, own.stride()).copy_(values)


def compare_padding(name: str, actual: Tensor, original: Tensor, rows: int, width: int) -> None:
    got, source = (tensor.double().reshape(rows, -1)[:, width:] for tensor in (actual, original))
    _require(((got == source) | source.isnan()).all(1), f"the padding of {name} is wrong")


def _require(holds: Tensor, fault: str) -> None:
    if not holds.all():
        raise WrongResult(f"{fault} in row {int(holds.logical_not().nonzero()[0])}")
