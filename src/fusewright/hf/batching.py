"""Starts Transformers' continuous batching on our paged attention, or says why it cannot."""

from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import PreTrainedModel

from fusewright.compat import batching
from fusewright.compat.transformers import use_attention
from fusewright.config import Config
from fusewright.errors import first_line
from fusewright.hf import managers
from fusewright.hf.forward import CompiledForward
from fusewright.hf.swaps import stock_attention
from fusewright.models.probe import probe_tokens, probing, replica
from fusewright.models.record import Record, record_of
from fusewright.models.shards import summing_groups
from fusewright.ops.paged_attn.op import WIDEST_HEAD
from fusewright.providers.resolve import providers_for
from fusewright.providers.triton import TritonProvider
from fusewright.reporting.site import Code, Reason
from fusewright.runtime import attention
from fusewright.target import detect_target


class StartBatching:
    """A prepared model's `init_continuous_batching`, through which `generate_batch` and servers go."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model

    @torch.no_grad()
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model, record = self._model, record_of(self._model)
        if record and batching.MOVED:
            record.note(
                Reason(Code.SLOW_PATH, f"continuous batching is Transformers' own: {batching.MOVED}"),
                warn=True,
            )
        if record is None or batching.MOVED or managers.has_kept_manager(model):
            return type(model).init_continuous_batching(model, *args, **kwargs)
        settings = managers.manager_settings(model, *args, **kwargs)
        if record.config.kv_cache_dtype != "auto":
            why = "continuous batching keeps its paged cache in the model's dtype, whatever kv_cache_dtype is"
            record.note(Reason(Code.UNSUPPORTED, why), warn=True)
        if unsupported := _unsupported_reason(model, record):
            why = f"continuous batching runs uncompiled, with Transformers' attention: {unsupported}"
            record.note(Reason(Code.SLOW_PATH, why), warn=record.config.enabled("fuse_attention"))
            return managers.Manager(model, stock_attention(model, record), **settings)
        capturable = _is_capturable(model, record.config)
        return managers.PagedManager(model, attention.NAME, capturable, **settings)


def _is_capturable(model: PreTrainedModel, config: Config) -> bool:
    """Without our kernel, paged attention reads its lengths on the host."""
    devices = {weight.device for weight in model.parameters()}
    target = detect_target(model.device)
    has_kernel = TritonProvider() in providers_for(config.providers, target)
    return target.is_gpu and len(devices) == 1 and has_kernel


def _unsupported_reason(model: PreTrainedModel, record: Record) -> str | None:
    if not isinstance(model.forward, CompiledForward):
        return "the model is prepared, but not optimized"
    if not record.config.enabled("fuse_attention"):
        return "fuse_attention is off"
    if not batching.IS_KNOWN_ENGINE:
        return f"Transformers {transformers.__version__} has another paged cache; install 5.27"
    if summing_groups(model):
        return "the model is sharded"
    if kept := attention.why_not_swapped(model):
        return kept.message
    if verdict := record.verdicts.get("attention"):
        return verdict.message
    try:
        with replica(model) as clone:
            use_attention(clone, attention.NAME)
            return _ProbeCache().run(clone)
    except Exception as error:  # any model may refuse the made-up input
        return f"a probe raised {first_line(error)!r}"


class _ProbeCache(batching.MasklessCache):
    """Shows whether each layer attends once, to just the keys and values that it stores."""

    def __init__(self) -> None:
        self._waiting: dict[int, tuple[Tensor, Tensor]] = {}
        self._faults: list[str] = []

    def run(self, model: PreTrainedModel) -> str | None:
        tokens: Any = probe_tokens(model)
        with probing():
            model(
                input_ids=tokens,
                position_ids=torch.arange(2, device=tokens.device)[None],
                cache=self,
                use_cache=False,
                **{attention.PAGED: self._stray},
            )
        unread = [f"layer {layer} does not attend to what it stores" for layer in self._waiting]
        return next(iter(self._faults + unread), None)

    def update(self, k: Tensor, v: Tensor, layer_idx: int, kwargs: dict[str, Any]) -> tuple[Tensor, Tensor]:
        self._waiting[layer_idx] = (k, v)
        kwargs[attention.PAGED] = partial(self._attend, layer_idx)
        return k, v

    def _stray(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        return self._attend(None, q, k, v)

    def _attend(self, layer: Any, q: Tensor, k: Tensor, v: Tensor, **_: Any) -> Tensor:
        stored_k, stored_v = self._waiting.pop(layer, (None, None))
        if k is not stored_k or v is not stored_v:
            self._faults.append("a layer attends to other keys and values than it stores")
        elif q.shape[3] > WIDEST_HEAD:
            self._faults.append(f"a head is wider than {WIDEST_HEAD}")
        return q.new_zeros(len(q), q.shape[2], q.shape[1], v.shape[3])
