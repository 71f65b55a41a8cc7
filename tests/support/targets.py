"""Targets whose tiles the kernels are tested with."""

from dataclasses import replace

from fusewright.target import detect_target, named_target
from tests.support.environment import DEVICE

if DEVICE.type == "cpu":  # the interpreter has no overlapped launch, which an older architecture leaves out
    TARGETS = [named_target("mi300x"), replace(named_target("h100"), arch="sm_89")]
else:
    TARGETS = [detect_target(DEVICE)]
