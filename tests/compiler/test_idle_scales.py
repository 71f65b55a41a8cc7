"""A scale may differ from the original's only where it multiplies nothing but zeros."""

import math

import pytest
import torch

from fusewright.compiler.check.compare import excuse_boundary_scales, excuse_idle_scales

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


def test_a_doubled_scale_is_excused_only_at_the_boundary_of_a_power_of_two():
    def outputs(codes, scales):
        return [torch.tensor(codes).to(torch.float8_e4m3fn), torch.tensor(scales)[:, None]]

    original = outputs([[448.0, 3], [384, 3], [448, 3], [448, 3], [224, 3]], [0.5, 0.5, 0.75, 0.5, 1.0])
    actual = outputs([[224.0, 1.5], [192, 1.5], [224, 1.5], [448, 3], [448, 6]], [1.0, 1.0, 1.5, 1.0, 0.5])
    codes, scales = excuse_boundary_scales(["codes", "scales"], actual, original)
    same = (codes.float() == original[0].float()).all(1) & (scales == original[1]).all(1)
    assert same.tolist() == [True, False, False, False, True]
