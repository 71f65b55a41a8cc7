"""Swaps a model's attention and its generate loop for ours, each only if the model then computes the same."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from transformers import PreTrainedModel

from fusewright.compat.modules import all_or_nothing
from fusewright.compat.quantised import expands_on_first_call
from fusewright.compat.transformers import attention_implementation, configs_of, use_attention
from fusewright.models.probe import can_generate
from fusewright.models.record import Record
from fusewright.models.running import attention
from fusewright.models.running.cache import GrowingCache, UnsupportedCache, layer_templates
from fusewright.models.running.calls import ShapedForward
from fusewright.models.running.compare import Probe, compare, probes_for
from fusewright.models.running.sampling import generate_with
from fusewright.reporting.site import Code, Reason

OWN_LOOP = "generate() uses Transformers' loop and cache, without CUDA graphs"
_PACKED = Reason(Code.UNCHECKED, "its library expands its weights at the first call")
# The check's cache outgrows each size in the configuration whose name has one of these words, up to a limit.
_LENGTHS = {"window": 2**16, "chunk": 2**16, "position": 2**13}


def swap_attention(model: PreTrainedModel, record: Record) -> None:
    """Also takes back an earlier swap that no longer passes."""
    if kept := attention.why_not_swapped(model):
        record.note(kept)
        return
    current = attention_implementation(model)
    stock = (record.replaced_attention if current == attention.NAME else current) or "eager"
    fault = None if record.weightless else _check_attention(model, stock, record.example_inputs)
    record.set_verdict("attention", fault, f"attention stays with {stock}, and is not fused")
    if (wanted := stock if fault else attention.NAME) != current:
        record.replaced_attention = stock
        with all_or_nothing(model):
            use_attention(model, wanted)


def _check_attention(
    model: PreTrainedModel, stock: str, example_inputs: Sequence[Any] | None
) -> Reason | None:
    def restore(twin: Any) -> None:
        if attention_implementation(twin) != stock:
            use_attention(twin, stock)

    def swap(twin: Any) -> Callable[[Probe], Any]:
        use_attention(twin, attention.NAME)
        _shape_calls(twin)
        return lambda probe: probe.run(twin)

    return (
        _PACKED
        if expands_on_first_call(model)
        else compare(model, probes_for(model, example_inputs), restore, swap)
    )


def _shape_calls(twin: Any) -> None:
    twin.forward = ShapedForward(twin, vars(twin).get("forward"))


def check_loop(model: PreTrainedModel, record: Record) -> None:
    """Our loop on a static cache, against Transformers' loop on the model's own cache."""
    if not can_generate(model):
        return
    fault = _unsupported_kind(model) or (None if record.weightless else _check_loop(model))
    record.set_verdict("generate", fault, OWN_LOOP)


def _unsupported_kind(model: PreTrainedModel) -> Reason | None:
    if model.config.is_encoder_decoder:
        return Reason(Code.UNSUPPORTED, "the model has an encoder")
    if missing := {"attention_mask", "input_ids"} - set(inspect.signature(model.forward).parameters):
        return Reason(Code.UNSUPPORTED, f"its forward takes no {min(missing)}")
    return _PACKED if expands_on_first_call(model) else None


def _check_loop(model: PreTrainedModel) -> Reason | None:
    probes = [probe for probe in probes_for(model, None) if probe.generates]
    unsupported: list[Reason] = []

    def swap(twin: Any) -> Callable[[Probe], Any]:
        try:
            templates = layer_templates(twin, whole=False)
        except UnsupportedCache as error:
            unsupported.append(Reason(Code.UNSUPPORTED, str(error)))
            raise
        _shape_calls(twin)

        def new_cache(probe: Probe, batch: int, capacity: int) -> GrowingCache:
            # The first cache grows during its run. The last is larger than any window.
            sizes = {
                0: probe.kwargs["input_ids"].shape[1] + 1,
                len(probes) - 1: max(capacity, _longest_length(twin) + 1),
            }
            return GrowingCache(
                templates, batch, sizes.get([own.name for own in probes].index(probe.name), capacity)
            )

        return lambda probe: generate_with(
            twin.generate, dict(probe.kwargs), functools.partial(new_cache, probe)
        )

    fault = compare(model, probes, lambda _: None, swap)
    return unsupported[0] if unsupported else fault


def _longest_length(model: Any) -> int:
    settings = [item for config in configs_of(model) for item in vars(config).items() if type(item[1]) is int]
    return max(
        (
            size
            for name, size in settings
            for word, limit in _LENGTHS.items()
            if word in name and size <= limit
        ),
        default=0,
    )


def check_again(model: PreTrainedModel, record: Record) -> None:
    """For a model that has other layers, or another attention, than when it was checked."""
    waits = (verdict := record.verdicts.get("attention")) and verdict.code == Code.UNCHECKED
    if attention_implementation(model) == attention.NAME or waits:
        swap_attention(model, record)
    check_loop(model, record)
