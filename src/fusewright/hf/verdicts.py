"""Keeps the verdicts of the check of a model, for the next process that has the same model."""

import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from fusewright.compat.transformers import attention_implementation
from fusewright.compiler.stored import remembered
from fusewright.hf.compare import Probe, compare
from fusewright.models.modules import foreign_code, is_users_hook
from fusewright.models.record import Record, record_of
from fusewright.models.shards import summing_groups
from fusewright.portable import Describer, NotPortable
from fusewright.reporting.site import Reason

_SAMPLES = 8  # of a tensor's values, along each dimension


def verdict(
    swap: object,
    model: nn.Module,
    probes: Sequence[Probe],
    restore: Callable[[Any], None],
    change: Callable[[Any], Callable[[Probe], Any]],
) -> Reason | None:
    """That of `compare`. `swap` holds all that `restore` and `change` depend on, beside the model."""
    record = record_of(model)
    if record is None or summing_groups(model):  # ranks check together, so none may skip it
        return compare(model, probes, restore, change)
    return remembered(
        record.config,
        lambda: _subject(model, record, (swap, probes)),
        lambda: compare(model, probes, restore, change),
    )


def _subject(model: Any, record: Record, more: object) -> object:
    modules = dict(model.named_modules())
    kinds: dict[Any, None] = dict.fromkeys(map(type, modules.values()))
    names = {record.replaced_attention, attention_implementation(model)}
    tables = (AttentionInterface(), AttentionMaskInterface())
    code = [*kinds, *(table.get(name) for name in sorted(filter(None, names)) for table in tables)]
    if name := foreign_code(filter(None, [*code, *(kind.forward for kind in kinds)])):
        raise NotPortable(f"what {name} calls is not known")
    for home in dict.fromkeys(kind.__module__ for kind in kinds):
        code += filter(inspect.isfunction, vars(sys.modules[home]).values())
    states = [_state(module, record, is_root=not name) for name, module in modules.items()]
    return Describer(_sampled)([code, states, more])


def _state(module: nn.Module, record: Record, *, is_root: bool) -> dict[str, Any]:
    """As the check's replica has it."""
    state = {}
    for name, item in vars(module).items():
        if name.endswith(("_hooks", "_hooks_with_kwargs", "_hooks_always_called")):
            item = [hook for hook in item.values() if not is_users_hook(hook)]
        elif name == "generation_config":
            item = item and (item.bos_token_id, item.decoder_start_token_id)
        elif is_root and (item is record or callable(item)):
            item = getattr(item, "replaced", None)
        if item is not None and not (isinstance(item, list) and not item):
            state[name] = item
    return state


def _sampled(tensor: Tensor) -> object:
    """A model may pass with some weights, such as gates of zeros, and fail with others."""
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.is_meta:
        raise NotPortable("its values are not at hand")
    sample = tensor.detach()[tuple(slice(None, None, size // _SAMPLES or 1) for size in tensor.shape)]
    values = sample.clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8).cpu()
    return tensor.dtype, tensor.shape, tensor.device, values.numpy().tobytes()
