"""Holds a model to the fusions in a baseline file, as `fusewright check` does."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from fusewright.config import ConfigLike, as_config
from fusewright.errors import ConfigError, LostFusions
from fusewright.files import PathLike
from fusewright.reporting.baseline import describe, losses, read_baseline, write_baseline
from fusewright.reporting.report import Report

_REMEMBERED = {"quantize": str, "tp": int, "dtype": str, "all_layers": bool}


def assert_fusions(
    model: Any, against: PathLike, config: ConfigLike = None, *, update: bool = False, **options: Any
) -> Report:
    """Raise `AssertionError` if a site in the baseline has lost a part or its provider.

    `model` is a `Report`, or what `explain_model` takes. Its `options`, the configuration and the target
    are the baseline's unless they are given. `update` writes the baseline in place of checking it.
    """
    __tracebackhide__ = True
    baseline = _baseline(against, update)
    report = model if isinstance(model, Report) else _explained(model, baseline, config, options)
    if baseline is None or update:
        write_baseline(report, against)
    elif found := losses(baseline, report):
        raise LostFusions(describe(found, against))
    return report


def _baseline(path: PathLike, update: bool) -> Report | None:
    if update and not Path(path).expanduser().exists():
        return None
    try:
        return read_baseline(path)
    except ConfigError as error:
        raise (ConfigError(f"{error}; delete it to write a new one") if update else error) from None


def _explained(model: Any, baseline: Report | None, config: ConfigLike, options: dict[str, Any]) -> Report:
    from fusewright.tools.explain.explain import explain_model

    stored = baseline or Report("", {})
    settings = as_config(stored.config if config is None else config)
    target = options.pop("target", None) or settings.target or stored.target or None
    kept: dict[str, Any] = {
        name: item for name, item in stored.subject.items() if type(item) is _REMEMBERED.get(name)
    }
    settings = replace(settings, target=target, dump=options.pop("dump", settings.dump))
    return explain_model(model, settings, **kept | options)
