"""Shuffles experts' weights for a provider that needs it, once that provider has passed a check on them."""

import warnings
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from torch import nn

from fusewright.compiler.check.direct import Expected, fault_in
from fusewright.errors import FusionWarning, is_out_of_memory
from fusewright.models.record import Record
from fusewright.models.shards import agreed, summing_group
from fusewright.ops.experts.spec import MoeOperands, MoeSpec
from fusewright.ops.inputs import Noise
from fusewright.ops.shuffle import BAND, shuffle_step, shuffled, unshuffled
from fusewright.ops.spec import Call
from fusewright.providers.aiter.experts import MOST_TOKENS
from fusewright.providers.base import Provider
from fusewright.providers.resolve import providers_for
from fusewright.quant.expert_lists import share
from fusewright.quant.expert_state import open_storage, reordered, set_storage, storage_of, weight_names
from fusewright.reporting.site import Code, Reason
from fusewright.target import Target

# AITER chooses its kernels by the power of two above the token count, and by the number of experts.
_MOST_TOKENS = {"cuda": MOST_TOKENS, "cpu": 8}
_NO_MEMORY = Reason(Code.UNCHECKED, "there was too little memory for a shuffled copy and its check")


def shuffle_of(module: Any) -> int:
    return storage.shuffle_step if (storage := storage_of(module)) else 0


def takes_shuffled(provider: Provider, spec: MoeSpec, given: MoeOperands, target: Target) -> bool:
    call = Call(replace(spec, shuffle=shuffle_step(given.down.weight)), given.flat(), target)
    return given.x.shape[1] % BAND == given.inner % BAND == 0 and provider.declines(call) is None


def set_shuffle(module: Any, transposed: bool, step: int) -> None:
    """With new tensors, since an earlier `state_dict()` may share the old ones."""
    if step == shuffle_of(module):
        return
    storage = open_storage(module, transposed)
    weights = [module.get_parameter(name) for name in weight_names(module)]
    values: list[Any] = weights
    for reorder, own in ((unshuffled, storage.shuffle_step), (shuffled, step)):
        if own and not module.down_proj.is_meta:
            values = [reordered(v, reorder, own, transposed) for v in values]
    for weight, value in zip(weights, values, strict=True):
        weight.data = value
    set_storage(module, replace(storage, shuffle_step=step))
    if isinstance(module, nn.ModuleList):
        share(module)


class LayoutChooser:
    """Equal layers cost one check."""

    def __init__(self, target: Target, record: Record) -> None:
        self._target, self._record = target, record
        self._verdicts: dict[Hashable, Reason | None] = {}

    def arrange(self, module: Any, transposed: bool, path: str, spec: MoeSpec, given: MoeOperands) -> None:
        provider = self._asking_provider(replace(spec, shuffle=0), given)
        if provider is None:
            set_shuffle(module, transposed, 0)
            self._record.forget("shuffle", path)
            return
        refusal = None if self._record.weightless else provider.unavailable(given.x.device)
        if not (refusal or self._record.weightless or spec.shuffle):
            key = (provider.name, spec, *(t if t is None else (t.shape, t.dtype) for t in given.flat()))
            if key not in self._verdicts:
                verdict = _check(provider, self._target, spec, given)
                self._verdicts[key] = agreed(verdict, summing_group(module))
                if refused := self._verdicts[key]:
                    message = f"not using provider {provider.name!r} for experts: {refused}"
                    warnings.warn(message, FusionWarning, stacklevel=4)
            refusal = self._verdicts[key]
        set_shuffle(module, transposed, 0 if refusal else shuffle_step(given.down.weight))
        self._record.enter("shuffle", path, refusal)

    def _asking_provider(self, plain: MoeSpec, given: MoeOperands) -> Provider | None:
        """The first provider that takes the experts at all, if it takes them only shuffled."""
        for provider in providers_for(self._record.config.providers, self._target):
            if provider.declines(Call(plain, given.flat(), self._target)) is None:
                return None
            if takes_shuffled(provider, plain, given, self._target):
                return provider
        return None


def _check(provider: Provider, target: Target, spec: MoeSpec, given: MoeOperands) -> Reason | None:
    """On a shuffled copy of the layer's own weights, with all its experts."""
    most = _MOST_TOKENS.get(given.x.device.type, 1)
    try:
        given = _with_tokens(given, most)
        expected = Expected.of(spec, given.flat())
        spec = replace(spec, shuffle=shuffle_step(given.down.weight))
        gate_up, down = (
            own._replace(weight=reordered(own.weight, shuffled, spec.shuffle))
            for own in (given.gate_up, given.down)
        )
        for count in (2**power for power in range(most.bit_length())):
            rows = {name: getattr(given, name)[:count] for name in ("x", "router_weights", "ids")}
            operands = given._replace(gate_up=gate_up, down=down, **rows).flat()
            op = provider.emit(Call(spec, operands, target))
            if fault := fault_in(op, spec, operands, expected.first_rows(count)):
                return Reason(Code.CHECK_FAILED, f"with {provider.name}, {fault} at {count} tokens")
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        return _NO_MEMORY
    return None


def _with_tokens(given: MoeOperands, count: int) -> MoeOperands:
    noise, k = Noise(0, given.x.device), given.ids.shape[1]
    x = noise.hard_rows([count, given.x.shape[1]], 2**-4, 0)
    if given.x_scale is not None:  # so that few values saturate
        x *= given.x_scale.reshape(()) * 16
    shares, ids = noise.normal([count, given.id_count]).sigmoid().topk(k)
    return given._replace(
        x=x.to(given.x.dtype), router_weights=shares.to(given.router_weights.dtype), ids=ids
    )
