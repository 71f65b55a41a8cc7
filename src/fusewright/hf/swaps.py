"""Swaps a model's attention, recurrent layers and loop for ours, each only if it then computes the same."""

import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from transformers import PreTrainedModel

from fusewright.compat.transformers import Generation, attention_implementation, configs_of, use_attention
from fusewright.hf import latent, recurrent
from fusewright.hf.compare import PREFIX, Probe, draft_probes, has_windows, prefix_probes, probes_for
from fusewright.hf.verdicts import verdict
from fusewright.models.modules import all_or_nothing
from fusewright.models.probe import can_generate, generate_options
from fusewright.models.record import Record
from fusewright.ops.region import switched_off
from fusewright.quant.layouts import expands_on_first_call
from fusewright.reporting.site import Code, Reason
from fusewright.runtime import attention
from fusewright.runtime.cache import RunnerCache, UnsupportedCache, cache_layout
from fusewright.runtime.calls import ShapedForward
from fusewright.runtime.generate import generate_with
from fusewright.runtime.runner import ModelRunner
from fusewright.runtime.shapes import first_capacity
from fusewright.runtime.speculation.rehearsal import RehearsingRunner

OWN_LOOP = "generate() uses Transformers' loop and cache, without CUDA graphs (slower)"
_WHOLE_PROMPTS = "prefill runs in one step, without CUDA graphs (slower)"
_WHOLE_WINDOWS = "sliding layers cache all tokens, and not only their window"
_NO_SCAN = Reason(Code.UNSUPPORTED, "its recurrence has no op, so its graph would grow with the prompt")
_PACKED = Reason(Code.UNCHECKED, "its library expands its weights at the first call")
# The check's cache outgrows each size in the configuration whose name has one of these words, up to a limit.
_LENGTHS = {"window": 2**16, "chunk": 2**16, "position": 2**13}


def swap_attention(model: PreTrainedModel, record: Record) -> None:
    """Also takes back an earlier swap that no longer passes."""
    latent.expand(model)
    if kept := attention.why_not_swapped(model):
        record.note(kept)
    elif record.weightless:
        _use_attention(model, record, None)
    else:
        _use_attention(
            model, record, _attention_fault(model, record, probes_for(model, record.example_inputs))
        )
    if attention_implementation(model) == attention.NAME and latent.latent_layers(model):
        _swap_latent(model, record)


def _swap_latent(model: PreTrainedModel, record: Record) -> None:
    layers = latent.latent_layers(model)
    reasons = {path: latent.unsupported_reason(module) for path, module in layers.items()}
    paths = [path for path, reason in reasons.items() if reason is None]

    def swap(clone: Any) -> Callable[[Probe], Any]:
        latent.absorb(clone, paths)
        return lambda probe: probe.run(clone)

    for path in paths:
        latent.keep_inputs_wide(layers[path])
    fault = None
    if paths and not record.weightless:  # only a probe that generates has a step of one token
        probes = [probe for probe in probes_for(model, None) if probe.generates][-1:]
        fault = verdict(("latent", paths), model, probes, lambda _: None, swap)
    latent.absorb(model, () if fault else paths)
    for path, reason in reasons.items():
        record.enter("absorb", path, reason or fault)


def swap_recurrent(model: PreTrainedModel, record: Record) -> None:
    """Also takes back an earlier swap that no longer passes."""
    if not recurrent.recurrent_layers(model):
        return

    def swap(clone: Any) -> Callable[[Probe], Any]:
        recurrent.use_ops(clone)
        return lambda probe: probe.run(clone)

    fault = None
    if not record.config.enabled("fuse_recurrent"):
        fault = Reason(Code.UNSUPPORTED, switched_off("fuse_recurrent").message)
    elif expands_on_first_call(model):
        fault = _PACKED
    elif not record.weightless:
        probes = probes_for(model, record.example_inputs)
        fault = verdict("recurrent", model, probes, recurrent.use_own_code, swap)
    with all_or_nothing(model):
        recurrent.use_own_code(model)
        for (path, part), reason in ({} if fault else recurrent.use_ops(model)).items():
            record.enter(part, path, reason)
    record.set_verdict("recurrent", fault, "recurrent layers keep their own code, and are not fused")


def keeps_windows(model: PreTrainedModel, record: Record) -> bool:
    """Whether sliding layers may cache only their window."""
    return attention_implementation(model) == attention.NAME and "windows" not in record.verdicts


def check_loop(model: PreTrainedModel, record: Record) -> None:
    """Our loop on a static cache, against Transformers' loop on the model's own cache."""
    if not can_generate(model):
        return
    for swap in ("prefill", "windows", "scans", "drafts", "whole windows"):
        record.verdicts.pop(swap, None)
    fault = _unsupported_kind(model)
    if not (fault or record.weightless):
        if recurrent.has_other_scans(model):
            record.set_verdict("scans", _NO_SCAN, "prefill runs uncompiled (slower)")
        fault = _loop_fault(model, record, [probe for probe in probes_for(model, None) if probe.generates])
    record.set_verdict("generate", fault, OWN_LOOP)


def check_drafts(model: PreTrainedModel, record: Record, rings: bool) -> None:
    """Steps of several tokens, of which only some are kept, against the model's steps of just those."""
    fault = record.verdicts.get("scans") or record.verdicts.get("prefill")
    fault = fault or _runner_fault(
        model, draft_probes(model), splits=True, rings=rings, kind=RehearsingRunner
    )
    record.set_verdict("drafts", fault, "generate() decodes without drafts")


def check_whole_windows(model: PreTrainedModel, record: Record) -> None:
    """For a user's cache that keeps all tokens in its sliding layers too."""
    probes, splits = [probe for probe in probes_for(model, None) if probe.generates], can_split(record)
    fault = _runner_fault(model, probes, splits=splits, rings=False)
    record.set_verdict("whole windows", fault, f"on a cache without windows, {OWN_LOOP}")


def can_split(record: Record) -> bool:
    return record.verdicts.keys().isdisjoint(("prefill", "scans"))


def check_again(model: PreTrainedModel, record: Record) -> None:
    """For a model that has other layers, or another attention, than when it was checked."""
    waits = (fault := record.verdicts.get("attention")) and fault.code == Code.UNCHECKED
    if attention_implementation(model) == attention.NAME or waits:
        swap_attention(model, record)
    swap_recurrent(model, record)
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


def stock_attention(model: PreTrainedModel, record: Record) -> str:
    current = attention_implementation(model)
    return (record.replaced_attention if current == attention.NAME else current) or "eager"


def _use_attention(model: PreTrainedModel, record: Record, fault: Reason | None) -> None:
    record.replaced_attention = stock = stock_attention(model, record)
    if (wanted := stock if fault else attention.NAME) != attention_implementation(model):
        with all_or_nothing(model):
            use_attention(model, wanted)
    record.set_verdict("attention", fault, f"attention stays with {stock}, and is not fused")


def _attention_fault(model: PreTrainedModel, record: Record, probes: Sequence[Probe]) -> Reason | None:
    def restore(clone: Any) -> None:
        if attention_implementation(clone) == attention.NAME:
            use_attention(clone, stock_attention(model, record))

    def swap(clone: Any) -> Callable[[Probe], Any]:
        use_attention(clone, attention.NAME)
        _shape_calls(clone)
        return lambda probe: probe.run(clone)

    about = ("attention", stock_attention(model, record))
    return _PACKED if expands_on_first_call(model) else verdict(about, model, probes, restore, swap)


def _shape_calls(clone: Any) -> None:
    clone.forward = ShapedForward(clone, vars(clone).get("forward"))


def _unsupported_kind(model: PreTrainedModel) -> Reason | None:
    if why := Generation.unavailable(model):
        return Reason(Code.UNSUPPORTED, why)
    if model.config.is_encoder_decoder:
        return Reason(Code.UNSUPPORTED, "the model has an encoder")
    if missing := {"attention_mask", "input_ids"} - set(inspect.signature(model.forward).parameters):
        return Reason(Code.UNSUPPORTED, f"its forward takes no {min(missing)}")
    return _PACKED if expands_on_first_call(model) else None


def _loop_fault(model: PreTrainedModel, record: Record, probes: Sequence[Probe]) -> Reason | None:
    """A model that fails with its prompts padded and split, or its windows in rings, may pass without."""
    may_split, may_ring = "scans" not in record.verdicts, keeps_windows(model, record) and has_windows(model)
    faults: dict[tuple[bool, bool], Reason] = {}
    for splits, rings in itertools.product(
        dict.fromkeys((may_split, False)), dict.fromkeys((may_ring, False))
    ):
        own = [*prefix_probes(model), *probes] if splits else probes
        if fault := _runner_fault(model, own, splits=splits, rings=rings):
            faults[splits, rings] = fault
            continue
        for swap, cost, tried in (
            ("prefill", _WHOLE_PROMPTS, (True, rings)),
            ("windows", _WHOLE_WINDOWS, (splits, True)),
        ):
            if tried in faults:
                record.set_verdict(swap, Reason(Code.UNSUPPORTED, faults[tried].message), cost)
        return None
    return faults[False, False]


def _runner_fault(
    model: PreTrainedModel,
    probes: Sequence[Probe],
    *,
    splits: bool,
    rings: bool,
    kind: type[ModelRunner] = ModelRunner,
) -> Reason | None:
    """The last probe's cache is larger than any window, and that of the others has to grow."""

    def swap(clone: Any) -> Callable[[Probe], Any]:
        layout = cache_layout(clone, whole=False, rings=rings)
        if kind is RehearsingRunner and not RunnerCache(layout, clone.device).can_roll_back:
            raise UnsupportedCache("its cache compresses groups of tokens, and cannot be rolled back")
        _shape_calls(clone)

        def run(probe: Probe) -> Any:
            def capacity(batch: int, prompt_len: int, new_tokens: int) -> int:
                roomy = max(first_capacity(batch, prompt_len, new_tokens), _longest_length(clone) + 1)
                return roomy if probe is probes[-1] else prompt_len + 1

            if not probe.generates:
                return clone(**{name: item[:, :PREFIX] for name, item in probe.kwargs.items()})
            runner = kind(clone, layout, None, chunks=splits, pads=splits, capacity_for=capacity)
            return generate_with(clone.generate, dict(probe.kwargs), runner)

        return run

    try:
        return verdict((kind, splits, rings), model, probes, lambda _: None, swap)
    except UnsupportedCache as error:
        return Reason(Code.UNSUPPORTED, str(error))


def _longest_length(model: Any) -> int:
    settings = [item for config in configs_of(model) for item in vars(config).items() if type(item[1]) is int]
    sizes = (
        size for name, size in settings for word, most in _LENGTHS.items() if word in name and size <= most
    )
    return max(sizes, default=0)
