"""Keeps long cases out of the default run, where a shorter one of their kind stays."""

import pytest

from tests.support.environment import DEVICE


def slow(*values):
    """It is the interpreter that makes them long, so on a GPU they all run."""
    return pytest.param(*values, marks=[pytest.mark.slow] if DEVICE.type == "cpu" else [])
