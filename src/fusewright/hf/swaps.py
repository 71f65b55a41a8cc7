"""Swaps a model's attention and its generate loop for ours, each only if the model then computes the same."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from transformers import PreTrainedModel

from fusewright.compat.transformers import attention_implementation, configs_of, use_attention
from fusewright.hf.compare import PREFIX, Probe, compare, prefix_probes, probes_for
from fusewright.models.modules import all_or_nothing
from fusewright.models.probe import can_generate, generate_options
from fusewright.models.record import Record
from fusewright.quant.layouts import expands_on_first_call
from fusewright.reporting.site import Code, Reason
from fusewright.runtime import attention
from fusewright.runtime.cache import UnsupportedCache, cache_layout
from fusewright.runtime.calls import ShapedForward
from fusewright.runtime.generate import generate_with
from fusewright.runtime.runner import ModelRunner
from fusewright.runtime.shapes import first_capacity

OWN_LOOP = "generate() uses Transformers' loop and cache, without CUDA graphs (slower)"
_WHOLE_PROMPTS = "prefill runs in one step, without CUDA graphs (slower)"
_PACKED = Reason(Code.UNCHECKED, "its library expands its weights at the first call")
# The check's cache outgrows each size in the configuration whose name has one of these words, up to a limit.
_LENGTHS = {"window": 2**16, "chunk": 2**16, "position": 2**13}


def swap_attention(model: PreTrainedModel, record: Record) -> None:
    """Also takes back an earlier swap that no longer passes."""
    if kept := attention.why_not_swapped(model):
        record.note(kept)
    elif record.weightless:
        _use_attention(model, record, None)
    else:
        _use_attention(
            model, record, _attention_fault(model, record, probes_for(model, record.example_inputs))
        )


def check_loop(model: PreTrainedModel, record: Record) -> None:
    """Our loop on a static cache, against Transformers' loop on the model's own cache."""
    if not can_generate(model):
        return
    record.verdicts.pop("prefill", None)
    fault = _unsupported_kind(model)
    if not (fault or record.weightless):
        fault = _loop_fault(model, record, [probe for probe in probes_for(model, None) if probe.generates])
    record.set_verdict("generate", fault, OWN_LOOP)


def check_again(model: PreTrainedModel, record: Record) -> None:
    """For a model that has other layers, or another attention, than when it was checked."""
    waits = (verdict := record.verdicts.get("attention")) and verdict.code == Code.UNCHECKED
    if attention_implementation(model) == attention.NAME or waits:
        swap_attention(model, record)
    check_loop(model, record)


def check_inputs(model: PreTrainedModel, record: Record, inputs: dict[str, Any]) -> bool:
    """For a `generate()` with inputs that no probe has, such as an image. False if the check cannot run."""
    probes = [
        Probe(f"a call with {', '.join(sorted(inputs))}", (), inputs | generate_options(2), generates=True)
    ]
    if attention_implementation(model) == attention.NAME and (
        fault := _attention_fault(model, record, probes)
    ):
        if fault.code == Code.UNCHECKED:
            return False
        _use_attention(model, record, fault)
    if "generate" not in record.verdicts and (fault := _loop_fault(model, record, probes)):
        if fault.code == Code.UNCHECKED:
            return False
        record.set_verdict("generate", fault, OWN_LOOP)
    return True


def _stock_attention(model: PreTrainedModel, record: Record) -> str:
    current = attention_implementation(model)
    return (record.replaced_attention if current == attention.NAME else current) or "eager"


def _use_attention(model: PreTrainedModel, record: Record, fault: Reason | None) -> None:
    record.replaced_attention = stock = _stock_attention(model, record)
    if (wanted := stock if fault else attention.NAME) != attention_implementation(model):
        with all_or_nothing(model):
            use_attention(model, wanted)
    record.set_verdict("attention", fault, f"attention stays with {stock}, and is not fused")


def _attention_fault(model: PreTrainedModel, record: Record, probes: Sequence[Probe]) -> Reason | None:
    def restore(clone: Any) -> None:
        if attention_implementation(clone) == attention.NAME:
            use_attention(clone, _stock_attention(model, record))

    def swap(clone: Any) -> Callable[[Probe], Any]:
        use_attention(clone, attention.NAME)
        _shape_calls(clone)
        return lambda probe: probe.run(clone)

    return _PACKED if expands_on_first_call(model) else compare(model, probes, restore, swap)


def _shape_calls(clone: Any) -> None:
    clone.forward = ShapedForward(clone, vars(clone).get("forward"))


def _unsupported_kind(model: PreTrainedModel) -> Reason | None:
    if model.config.is_encoder_decoder:
        return Reason(Code.UNSUPPORTED, "the model has an encoder")
    if missing := {"attention_mask", "input_ids"} - set(inspect.signature(model.forward).parameters):
        return Reason(Code.UNSUPPORTED, f"its forward takes no {min(missing)}")
    return _PACKED if expands_on_first_call(model) else None


def _loop_fault(model: PreTrainedModel, record: Record, probes: Sequence[Probe]) -> Reason | None:
    """A model that fails with its prompts padded and split may still pass with them whole."""
    fault = _runner_fault(model, [*prefix_probes(model), *probes], splits=True)
    whole = fault and _runner_fault(model, probes, splits=False)
    if fault and not whole:
        record.set_verdict("prefill", Reason(Code.UNSUPPORTED, fault.message), _WHOLE_PROMPTS)
    return whole


def _runner_fault(model: PreTrainedModel, probes: Sequence[Probe], *, splits: bool) -> Reason | None:
    """The last probe's cache is larger than any window, and that of the others has to grow."""

    def swap(clone: Any) -> Callable[[Probe], Any]:
        layout = cache_layout(clone, whole=False)
        _shape_calls(clone)

        def run(probe: Probe) -> Any:
            def capacity(batch: int, prompt_len: int, new_tokens: int) -> int:
                roomy = max(first_capacity(batch, prompt_len, new_tokens), _longest_length(clone) + 1)
                return roomy if probe is probes[-1] else prompt_len + 1

            if not probe.generates:
                return clone(**{name: item[:, :PREFIX] for name, item in probe.kwargs.items()})
            runner = ModelRunner(clone, layout, None, chunks=splits, pads=splits, capacity_for=capacity)
            return generate_with(clone.generate, dict(probe.kwargs), runner)

        return run

    try:
        return compare(model, probes, lambda _: None, swap)
    except UnsupportedCache as error:
        return Reason(Code.UNSUPPORTED, str(error))


def _longest_length(model: Any) -> int:
    settings = [item for config in configs_of(model) for item in vars(config).items() if type(item[1]) is int]
    sizes = (
        size for name, size in settings for word, most in _LENGTHS.items() if word in name and size <= most
    )
    return max(sizes, default=0)
