"""Hard inputs for each kind of op."""

from collections.abc import Callable, Iterator

from fusewright.compiler.check.trials.all_reduce import all_reduce_trials
from fusewright.compiler.check.trials.base import Trial
from fusewright.compiler.check.trials.experts import moe_trials, route_trials
from fusewright.compiler.check.trials.heads import (
    attention_trials,
    paged_attention_trials,
    rope_attention_trials,
    rope_trials,
)
from fusewright.compiler.check.trials.linear import linear_trials, norm_linear_trials
from fusewright.compiler.check.trials.row import row_trials
from fusewright.compiler.plan.region import Region

TRIALS: dict[str, Callable[[Region], Iterator[Trial]]] = {
    "row": row_trials,
    "linear": linear_trials,
    "rope": rope_trials,
    "rope_cache": rope_trials,
    "attention": attention_trials,
    "norm_linear": norm_linear_trials,
    "rope_attention": rope_attention_trials,
    "paged_attention": paged_attention_trials,
    "route": route_trials,
    "moe": moe_trials,
    "all_reduce": all_reduce_trials,
}
