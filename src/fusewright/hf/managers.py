"""Transformers' continuous-batching manager, with the attention that we choose."""

import contextlib
import copy
from dataclasses import replace
from typing import Any

from torch._subclasses import FakeTensorMode
from transformers import ContinuousBatchingConfig, PreTrainedModel

from fusewright.compat.batching import ContinuousBatchingManager, PageNumbers, initialization


class Manager(ContinuousBatchingManager):
    """The stock manager, with the model's attention set to `attention` for as long as it runs."""

    def __init__(self, model: PreTrainedModel, attention: str, **settings: Any) -> None:
        self._attention = attention
        self._uncompiled = getattr(model.forward, "uncompiled", contextlib.nullcontext)
        super().__init__(model=model, **settings)

    def switch_to_cb_friendly_attn(self, model: PreTrainedModel, *options: Any) -> None:
        before = self._original_attn_impl or model.config._attn_implementation  # type: ignore[has-type]
        model.set_attn_implementation(self._attention)
        self._finish_switch(model, *options)
        self._original_attn_impl = before

    def _finish_switch(self, model: PreTrainedModel, *options: Any) -> None:
        super().switch_to_cb_friendly_attn(model, *options)

    def _get_batch_processor(self) -> Any:
        """This sizes the cache by probes, which hook the model and measure its memory."""
        with self._uncompiled():
            return super()._get_batch_processor()


class PagedManager(Manager):
    """Treats `attention` as the engine treats flash attention: no masks, a block table and CUDA graphs."""

    def __init__(self, model: PreTrainedModel, attention: str, capturable: bool, **settings: Any) -> None:
        asked = copy.deepcopy(settings["continuous_batching_config"])
        if asked.use_cuda_graph is None:
            asked.use_cuda_graph = capturable
        if not asked.kv_padding_interval_size:  # padded keys cost nothing here, and each size takes a graph
            asked.kv_padding_interval_size = 2**31
        if asked.use_async_batching is None:
            asked.use_async_batching = capturable and any(asked.cuda_graph_booleans)
        settings["continuous_batching_config"] = replace(asked, max_blocks_per_request=0)
        super().__init__(model, attention, **settings)
        initialization.resolve_using_hints(asked, settings["workload_hints"])
        initialization.resolve_without_hints(asked)
        self.continuous_batching_config.max_blocks_per_request = asked.max_blocks_per_request
        # Without a GPU, a CUDA build of torch 2.11 leaves its device guard to the first thread that traces,
        # and crashes once that has ended, as the engine's does.
        with FakeTensorMode():
            pass

    def _finish_switch(self, model: PreTrainedModel, *options: Any) -> None:
        """The engine would refuse an attention that it does not know."""

    def _get_batch_processor(self) -> Any:
        processor = super()._get_batch_processor()
        for allocator in processor.cache.cache_allocators.values():
            if allocator.supports_block_table:
                allocator.get_read_indices = PageNumbers(allocator)
        return processor


def has_kept_manager(model: PreTrainedModel) -> bool:
    return getattr(model, "_cached_continuous_batching_manager", None) is not None


def manager_settings(
    model: PreTrainedModel,
    generation_config: Any = None,
    continuous_batching_config: Any = None,
    workload_hints: Any = None,
) -> dict[str, Any]:
    """The arguments of `init_continuous_batching`, with its defaults."""
    generation = copy.deepcopy(generation_config or model.generation_config)
    if generation.eos_token_id is None:
        generation.eos_token_id = -1
    batching = continuous_batching_config or getattr(generation, "continuous_batching_config", None)
    return {
        "generation_config": generation,
        "continuous_batching_config": batching or ContinuousBatchingConfig(),
        "workload_hints": workload_hints,
    }
