"""A fresh report for one call, without generating code."""

from collections.abc import Callable
from typing import Any

import torch

from fusewright.compat.dynamo import private_caller
from fusewright.compiler.backend import Backend
from fusewright.config import ConfigLike, as_config
from fusewright.models.optimize import install, report
from fusewright.models.prepare import prepare
from fusewright.reporting.report import Report


def explain(fn: Callable[..., Any], *args: Any, config: ConfigLike = None, **kwargs: Any) -> Report:
    """What the backend would do with `fn(*args, **kwargs)`. The call itself runs once, unfused."""
    backend = Backend(config, generate_code=False)
    compiled = torch.compile(
        private_caller("explain"), backend=lambda module, inputs: backend.compile("graph", module, inputs, {})
    )
    compiled(fn, args, kwargs)
    backend.report.require(*backend.config.require)
    return backend.report


def explain_model(model: Any, config: ConfigLike = None, quantize: str | None = None) -> Report:
    """What `optimize` would do in prefill and decode. The model is prepared, and runs two steps unfused."""
    settings = as_config(config)
    install(prepare(model, settings, quantize), settings, generate_code=False)
    tokens = torch.ones(1, 5, dtype=torch.int64, device=model.device)
    model.generate(
        tokens,
        attention_mask=tokens,
        min_new_tokens=2,
        max_new_tokens=2,
        do_sample=False,
        num_beams=1,
        pad_token_id=0,
    )
    return report(model)
