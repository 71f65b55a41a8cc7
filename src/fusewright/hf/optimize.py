"""Prepare and compile a model in place, and report on it."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from fusewright.compat.distributed import named_group
from fusewright.config import Config, ConfigLike, as_config
from fusewright.hf.forward import CompiledForward
from fusewright.hf.generate import FastGenerate
from fusewright.hf.loading import load_model
from fusewright.hf.prepare import Model, check_quantize, prepare, target_of, unwrapped
from fusewright.hf.swaps import check_loop
from fusewright.models.record import record_of
from fusewright.models.shards import summing_groups
from fusewright.ops.all_reduce.op import connect
from fusewright.reporting.report import Report


def optimize(
    model: Model,
    config: ConfigLike = None,
    quantize: str | None = None,
    *,
    example_inputs: Sequence[Any] | None = None,
) -> Model:
    """`prepare` the model, and compile `forward()` and `generate()` at their first calls. In place.

    For a sharded model this also sets up its process group, so call it on all ranks.
    """
    settings = as_config(config)
    prepare(model, settings, quantize, example_inputs=example_inputs)
    inner = unwrapped(model)
    for group in summing_groups(inner) if settings.enabled("fuse_allreduce_rms") else ():
        connect(named_group(group), settings, next(inner.parameters()).device)
    install(inner, settings)
    return model


def from_pretrained(
    name: str | os.PathLike[str], config: ConfigLike = None, quantize: str | None = None, **options: Any
) -> Any:
    """Load a checkpoint or a PEFT adapter with its weights packed as they are stored, and `optimize` it.

    `options` go to Transformers' `from_pretrained`. Without a `device_map`, it goes to the current GPU.
    """
    settings = as_config(config)
    check_quantize(quantize)
    return optimize(load_model(os.fspath(name), **options), settings, quantize)


def install(model: nn.Module, config: Config, *, generate_code: bool = True) -> None:
    """Optimizing again replaces what the last call installed."""
    own = vars(model)
    forward, generate = own.get("forward"), own.get("generate")
    forward = forward.replaced if isinstance(forward, CompiledForward) else forward
    own["forward"] = CompiledForward(model, forward, config, generate_code)
    if isinstance(model, PreTrainedModel) and model.can_generate():
        own["generate"] = FastGenerate(
            model, generate.replaced if isinstance(generate, FastGenerate) else generate
        )
    own["forward"].refresh(check_loop)


def report(model: nn.Module) -> Report:
    """All that has been prepared and compiled for this model so far."""
    inner = unwrapped(model)
    record = record_of(inner)
    if record is None:
        raise ValueError("this model has not been through fusewright.optimize or fusewright.prepare")
    compiled = Report(target_of(inner, record.config).name, record.config.to_dict())
    if isinstance(inner.forward, CompiledForward):
        compiled = replace(inner.forward.backend.report, target=compiled.target)
    return replace(
        compiled,
        sites=[*record.sites.values(), *compiled.sites],
        notes=[*record.notes, *record.verdicts.values(), *compiled.notes],
    )
