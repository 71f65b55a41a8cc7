"""Whether a contender's logits are near enough to eager's for its time to count."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fusewright.dtypes import relative_error
from fusewright.errors import BenchmarkError
from fusewright.hf.experts.adapters import expert_modules
from fusewright.tools.bench.workloads import Runner, Workload

_SLACK = 0.02

_Routes = dict[str, list[tuple[Tensor, Tensor]]]  # each layer's ids and weights, for each token count


@dataclass(frozen=True)
class Truth:
    """The eager model's logits, and the experts that it chose."""

    logits: Tensor
    routes: _Routes

    @classmethod
    def of(cls, model: Any, work: Workload) -> "Truth":
        routes: _Routes = {}

        def record(path: str, ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
            routes.setdefault(path, []).append((ids.clone(), weights.clone()))
            return ids, weights

        with _rerouted(model, record):
            return cls(work.logits(model, Runner(graphs=False)), routes)

    def error(self, model: Any, work: Workload, runner: Runner, timed_logits: Tensor) -> float:
        """A model with experts runs again on eager's routes, since rounding flips some of its own."""
        if not self.routes:
            return relative_error(timed_logits, self.logits)

        def replay(path: str, ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
            fixed = [route for route in self.routes[path] if route[0].shape[0] == ids.shape[0]][-1]
            return fixed[0].to(ids.dtype), fixed[1].to(weights.dtype)

        with _rerouted(model, replay):
            error = relative_error(work.logits(model, runner), self.logits)
        return error if timed_logits.isfinite().all() else float("nan")

    def experts_hit(self, model: Any) -> dict[str, float]:
        """The share of each layer's experts that its last call chose."""
        counts = {path: len(module.down_proj) for path, *_, module in expert_modules(model)}
        return {path: len(calls[-1][0].unique()) / counts[path] for path, calls in self.routes.items()}


@contextlib.contextmanager
def _rerouted(model: Any, change: Callable[[str, Tensor, Tensor], tuple[Tensor, Tensor]]) -> Iterator[None]:
    """Experts that take no ids are left out."""

    def hook(path: str, _: Any, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return (args[0], *change(path, *args[1:])) if len(args) == 3 else args

    with contextlib.ExitStack() as hooks:
        for path, *_, module in expert_modules(model):
            hooks.enter_context(module.register_forward_pre_hook(functools.partial(hook, path)))
        yield


def require_close(ours: dict[str, Any], others: Sequence[dict[str, Any]]) -> None:
    if not ours["logit_error"] <= 2 * max(row["logit_error"] for row in others) + _SLACK:
        raise BenchmarkError(f"the optimized model's logits are off by {ours['logit_error']:.1%}")
