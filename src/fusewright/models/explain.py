"""A fresh report for one call, without generating code."""

from collections.abc import Callable
from typing import Any

import torch

from fusewright.compat.dynamo import private_caller
from fusewright.compiler.backend import Backend
from fusewright.config import ConfigLike
from fusewright.reporting.report import Report


def explain(fn: Callable[..., Any], *args: Any, config: ConfigLike = None, **kwargs: Any) -> Report:
    """What the backend would do with `fn(*args, **kwargs)`. The call itself runs once, unfused."""
    backend = Backend(config, generate_code=False)
    compiled = torch.compile(
        private_caller("explain"), backend=lambda module, inputs: backend.compile("graph", module, inputs, {})
    )
    compiled(fn, args, kwargs)
    report = backend.report
    report.require(*backend.config.require)
    return report
