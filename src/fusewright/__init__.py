"""Checked, explained kernel fusion for unmodified PyTorch language models."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from fusewright import ops
    from fusewright.compiler.backend import Backend
    from fusewright.compiler.fusion_pass import FusionPass
    from fusewright.config import Config
    from fusewright.errors import CollectiveError, FusionError, FusionWarning
    from fusewright.hf.optimize import optimize, report
    from fusewright.hf.prepare import prepare
    from fusewright.providers.base import Provider
    from fusewright.reporting.report import Report
    from fusewright.tools.explain.explain import explain, explain_model
    from fusewright.tools.explain.gate import assert_fusions

__all__ = [
    "Backend",
    "CollectiveError",
    "Config",
    "FusionError",
    "FusionPass",
    "FusionWarning",
    "Provider",
    "Report",
    "assert_fusions",
    "explain",
    "explain_model",
    "ops",
    "optimize",
    "prepare",
    "report",
]

# Loaded on first use, so that reading a report or asking for `--help` does not import torch.
_HOMES = {
    "Backend": "compiler.backend",
    "CollectiveError": "errors",
    "Config": "config",
    "FusionError": "errors",
    "FusionPass": "compiler.fusion_pass",
    "FusionWarning": "errors",
    "Provider": "providers.base",
    "Report": "reporting.report",
    "assert_fusions": "tools.explain.gate",
    "explain": "tools.explain.explain",
    "explain_model": "tools.explain.explain",
    "optimize": "hf.optimize",
    "prepare": "hf.prepare",
    "report": "hf.optimize",
}


def __getattr__(name: str) -> Any:
    if name == "ops":
        return importlib.import_module("fusewright.ops")
    if name in _HOMES:
        return getattr(importlib.import_module(f"fusewright.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'fusewright' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
