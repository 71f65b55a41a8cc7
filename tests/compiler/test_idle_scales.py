"""A scale may differ from the original's only where it multiplies nothing but zeros."""

import math

import pytest
import torch

from fusewright.compiler.check.compare import excuse_idle_scales

CODES = torch.tensor([[0.0, 0, 0, 0], [0, 0, 0, 2**-9]]).to(torch.float8_e4m3fn)
SCALES = torch.full([2, 2], 2.0**-24)


def excused(codes, scale):
    actual = [codes, torch.full([2, 2], scale)]
    return (excuse_idle_scales(["codes", "scales"], actual, [CODES, SCALES])[1] == SCALES).tolist()


def test_a_faint_group_keeps_its_wrong_scale():
    assert excused(CODES, 1e-10 / 448) == [[True, True], [True, False]]


def test_the_codes_must_be_zero_on_both_sides():
    assert excused(CODES.float().flip(0).to(CODES.dtype), 1.0) == [[True, False], [True, False]]


@pytest.mark.parametrize("scale", [0.0, -1.0, math.inf, math.nan])
def test_the_scale_must_be_finite_and_positive(scale):
    assert excused(CODES, scale) == [[False, False], [False, False]]
