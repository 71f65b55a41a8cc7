"""Checked, explained kernel fusion for unmodified PyTorch language models."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from fusewright import ops as ops
    from fusewright.compiler.backend import Backend as Backend
    from fusewright.compiler.fusion_pass import FusionPass as FusionPass
    from fusewright.config import Config as Config
    from fusewright.errors import CollectiveError as CollectiveError
    from fusewright.errors import FusionError as FusionError
    from fusewright.errors import FusionWarning as FusionWarning
    from fusewright.hf.optimize import from_pretrained as from_pretrained
    from fusewright.hf.optimize import optimize as optimize
    from fusewright.hf.optimize import report as report
    from fusewright.hf.prepare import prepare as prepare
    from fusewright.providers.base import Provider as Provider
    from fusewright.reporting.report import Report as Report
    from fusewright.tools.explain.explain import explain as explain
    from fusewright.tools.explain.explain import explain_model as explain_model
    from fusewright.tools.explain.gate import assert_fusions as assert_fusions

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
    "from_pretrained": "hf.optimize",
    "optimize": "hf.optimize",
    "prepare": "hf.prepare",
    "report": "hf.optimize",
}
__all__ = [*_HOMES, "ops"]


def __getattr__(name: str) -> Any:
    if name == "ops":
        return importlib.import_module("fusewright.ops")
    if name in _HOMES:
        return getattr(importlib.import_module(f"fusewright.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'fusewright' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
