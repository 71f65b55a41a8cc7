"""`scan`: a recurrent layer's state and output."""

import functools
from typing import Any

from torch import Tensor

from fusewright.ops.op import Op
from fusewright.ops.scan import inputs
from fusewright.ops.scan.match import SCAN, plan
from fusewright.ops.scan.spec import ScanSpec
from fusewright.target import Target

_WIDEST_HEAD = 256


def _unsupported(spec: ScanSpec, _: Target, q: Tensor, k: Tensor, v: Tensor, *__: Any) -> str | None:
    widest = max(k.shape[3], v.shape[3] if spec.norm else 0)
    return f"a head is wider than {_WIDEST_HEAD}" if widest > _WIDEST_HEAD else None


RECURRENCE = Op(
    ScanSpec,
    "run_scan",
    inputs.scan_inputs,
    inputs.examples,
    _unsupported,
    lambda config, _: {20: functools.partial(plan, config)},
    SCAN,
)
