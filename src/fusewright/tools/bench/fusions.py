"""What each fusion contributes to a model, found by switching it off."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from fusewright.compiler.fusion_pass import switches_in_use
from fusewright.config import Config
from fusewright.hf.optimize import optimize
from fusewright.reporting.report import Report
from fusewright.tools.bench.agreement import Truth, require_close
from fusewright.tools.bench.model import measure
from fusewright.tools.bench.workloads import Runner, Workload


def run(
    build: Callable[[], Any], work: Workload, config: Config, quantize: str | None
) -> Iterator[dict[str, Any]]:
    """A row with `config` as it is, and then one without each switch that had a site."""
    with torch.no_grad():
        truth = Truth.of(build(), work)

        def without(switch: str | None) -> tuple[dict[str, Any], Report]:
            changes: dict[str, Any] = {switch: False} if switch else {}
            model = optimize(build(), replace(config, **changes), quantize)
            row = measure(switch or "none", model, work, Runner(), truth)
            return row, Report.from_dict(row.pop("report"))

        whole, found = without(None)
        yield whole | {"slowdown": 1.0}
        for switch in switches_in_use(found):
            row, _ = without(switch)
            require_close(row, [whole])
            yield row | {"slowdown": row["step_us"] / whole["step_us"]}
