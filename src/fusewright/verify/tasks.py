"""Scores a model on lm-eval's tasks."""

import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fusewright.errors import ConfigError, unknown_name


@dataclass(frozen=True)
class TaskScore:
    value: float
    standard_error: float | None


class Tasks:
    def __init__(self, names: Sequence[str], limit: int | None = None, folder: Path | None = None) -> None:
        """`folder` holds further task definitions. A wrong name is refused before any model runs."""
        if importlib.util.find_spec("lm_eval") is None:
            raise ConfigError('--tasks needs lm-eval; in a clone, run pip install ".[eval]"')
        from lm_eval.tasks import TaskManager

        self._names, self._limit = list(names), limit
        self._manager = TaskManager(include_path=folder and str(folder))
        for name in names:
            if name not in self._manager.all_tasks:
                hint = str(unknown_name("task", name, self._manager.all_tasks)).partition("; choose from")[0]
                raise ConfigError(f"{hint} (`lm_eval ls tasks` lists them)")

    def score(self, model: Any, tokenizer: Any) -> dict[str, TaskScore]:
        """By task, metric and filter. Each call asks the same problems with the same examples."""
        from lm_eval import simple_evaluate
        from lm_eval.models.huggingface import HFLM

        results = simple_evaluate(
            HFLM(model, tokenizer=tokenizer, batch_size=1),
            tasks=self._names,
            limit=self._limit,
            task_manager=self._manager,
            log_samples=False,
        )
        scores = {}
        for task, metrics in results["results"].items():
            for key, value in metrics.items():
                metric, _, kind = key.partition(",")
                if kind and not metric.endswith("_stderr"):
                    error = metrics.get(f"{metric}_stderr,{kind}")
                    name = f"{task} {metric}" + f" ({kind})" * (kind != "none")
                    scores[name] = TaskScore(float(value), error if isinstance(error, float) else None)
        return scores


def side_by_side(columns: dict[str, dict[str, TaskScore]]) -> str:
    def cell(score: TaskScore) -> str:
        return f"{score.value:.4f} +- " + (
            "n/a" if score.standard_error is None else f"{score.standard_error:.4f}"
        )

    names = list(next(iter(columns.values())))
    width = max(map(len, names), default=0)
    rows = [("", list(columns)), *((name, [cell(own[name]) for own in columns.values()]) for name in names)]
    return "\n".join(f"{name:<{width}}" + "".join(f"{text:>20}" for text in cells) for name, cells in rows)
