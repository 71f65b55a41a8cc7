"""The `generate` of an optimized model. Transformers still prepares every call."""

import contextlib
import copy
import inspect
import types
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

from torch import Tensor
from transformers import PreTrainedModel, StoppingCriteriaList, StopStringCriteria

from fusewright.compat import capture
from fusewright.compat.dispatch import autocast_dtype, tree_leaves
from fusewright.compat.transformers import CACHE_ARGUMENTS, Generation, given_cache
from fusewright.hf import drafts, swaps
from fusewright.hf.drafts import Drafting, UnsupportedDrafter
from fusewright.hf.forward import CompiledForward, placement
from fusewright.models.record import Record, record_of
from fusewright.reporting.site import Code, Reason
from fusewright.runtime import conversation
from fusewright.runtime.cache import RINGS, CacheLayout, UnsupportedCache, cache_layout
from fusewright.runtime.cache_fp8 import in_fp8
from fusewright.runtime.generate import generate_with
from fusewright.runtime.outline import Outlined
from fusewright.runtime.runner import ModelRunner
from fusewright.runtime.sampling import Sampler
from fusewright.runtime.speculation.length import DraftCounts
from fusewright.runtime.speculation.loop import Speculation

_OWN_LOOP_ARGUMENTS = ("custom_generate", "synced_gpus")
_OWN_LOOP_SETTINGS = (
    "output_attentions",
    "output_hidden_states",
    "token_healing",
    "is_assistant",
    "assistant_ensemble_weight",
)
_TEXT_INPUTS = {"input_ids", "inputs_embeds", "attention_mask", "position_ids"}
_PLAIN_CACHES = (None, "dynamic", "static", "hybrid", "sliding_window", "hybrid_chunked")


class _Held(NamedTuple):
    key: Hashable  # all that the runner was built for
    runner: ModelRunner
    drafting: Drafting
    sampler: Sampler
    rings: bool
    layout: CacheLayout


class FastGenerate:
    def __init__(self, model: PreTrainedModel, replaced: Callable[..., Any] | None) -> None:
        """`replaced` is a `generate` that was set on the model itself."""
        self._model, self.replaced = model, replaced
        self._original = replaced or types.MethodType(type(model).generate, model)
        self.__signature__ = inspect.signature(self._original)
        self._layouts: tuple[Hashable, dict[bool, CacheLayout]] = (None, {})  # for an outline, by `rings`
        self._checked: set[Hashable] = set()  # the layers and the names of inputs
        self._verdicts: dict[Hashable, Reason | None] = {}  # of the checks that only some calls need
        self.drafts = DraftCounts()  # of the last call
        self._idle: list[_Held] = []  # at most one; calls that overlap make their own

    def __getstate__(self) -> tuple[Any, ...]:
        return self._model, self.replaced

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        FastGenerate.__init__(self, *state)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(self._model.forward, CompiledForward):  # a user or a library has wrapped it since
            return self._wrapped(*args, **kwargs)
        if Generation.unavailable(self._model):  # as its check has reported
            return self._original(*args, **{"disable_compile": True} | kwargs)
        named = self.__signature__.bind(*args, **kwargs).arguments
        kwargs = named | named.pop("kwargs", {})
        kwargs.pop("kwargs", None)
        _set(kwargs, "disable_compile", True)  # or Transformers compiles our forward again, without our pass
        extra = {key: item for key, item in kwargs.items() if key not in self.__signature__.parameters}
        config, for_model = Generation(self._model).settings(kwargs.get("generation_config"), extra)
        outline, given = self._model.forward.refresh(), given_cache(kwargs)
        unchecked = self._check_inputs(kwargs, for_model, outline.layers)
        unsupported, self.drafts = self._unsupported_reason(config, kwargs), DraftCounts()
        with contextlib.ExitStack() as leases:
            held, speculation = (
                None if unsupported else leases.enter_context(self._runner(outline, given)),
                None,
            )
            if held and given is not None:
                unsupported = conversation.why_not_taken_over(given, held.layout)
            try:
                if held and not unsupported and (kind := drafts.drafter_kind(config, kwargs)):
                    if self._can_verify(outline, held):
                        own = held.drafting
                        drafter = leases.enter_context(
                            own.drafter(kind, config, kwargs.get("assistant_model"))
                        )
                        speculation = Speculation(held.runner, drafter, own.cost, own.space)
                    kwargs.pop("assistant_model", None)
                    for name in drafts.SETTINGS:  # Transformers would refuse what its own loop cannot do
                        _set(kwargs, name, None)
            except UnsupportedDrafter as why:
                unsupported = str(why)
            if reason := unsupported or unchecked:
                lost = "no CUDA graphs" + " or FP8 cache" * self._caches_in_fp8()
                self._model.forward.note_slow_path(
                    f"generate() used Transformers' loop and {lost}, because of {reason}"
                )
            if held and not unsupported:
                result = generate_with(
                    self._original, _with_stop_strings(kwargs, config), held.runner, speculation, held.sampler
                )
                self.drafts = speculation.counts if speculation else self.drafts
                return result
        result = self._original(**kwargs)
        self._model.forward.check_ranks(wait=True)
        return result

    @contextlib.contextmanager
    def drafting(self) -> Iterator[Drafting]:
        """A runner on which the model assists another. Raises `UnsupportedDrafter`."""
        if not isinstance(self._model.forward, CompiledForward):
            raise UnsupportedDrafter("an assistant whose forward was replaced")
        outline = self._model.forward.refresh()
        with self._runner(outline, None) as held:
            if held is None or not self._can_verify(outline, held):
                raise UnsupportedDrafter("an assistant that cannot roll back; its own report says why")
            yield held.drafting

    def cache_bytes(self) -> int:
        """Of the last call on the runner."""
        return sum(tensor.nbytes for held in self._idle for tensor in held.runner.cache.state)

    def _wrapped(self, *args: Any, **kwargs: Any) -> Any:
        if record := record_of(self._model):
            record.note(
                Reason(Code.SLOW_PATH, f"{swaps.OWN_LOOP}: its forward was replaced; call optimize again")
            )
        return self._original(*args, **kwargs)

    def _check_inputs(
        self, kwargs: dict[str, Any], for_model: dict[str, Any], layers: Hashable
    ) -> str | None:
        """Once for each set of inputs beyond text. Names them if they could not be checked."""
        given = {
            name: item
            for name, item in for_model.items()
            if name not in CACHE_ARGUMENTS and any(isinstance(leaf, Tensor) for leaf in tree_leaves(item))
        }
        names, record = frozenset(given) - _TEXT_INPUTS, record_of(self._model)
        if not names or record is None or record.weightless or (layers, names) in self._checked:
            return None
        first = {"inputs": kwargs["inputs"]} if kwargs.get("inputs") is not None else {}
        with self._model.forward.uncompiled():  # no other thread's step sees a swap half undone
            if not swaps.check_inputs(self._model, record, first | given):
                return f"{min(names)}, which could not be checked"
        self._checked.add((layers, names))
        return None

    def _unsupported_reason(self, config: Any, kwargs: dict[str, Any]) -> str | None:
        model = self._model
        plain = copy.copy(config)
        plain.prompt_lookup_num_tokens = plain.use_mtp = None
        if (mode := plain.get_generation_mode()) not in ("greedy_search", "sample"):
            return str(mode.value)
        given = [name for name in _OWN_LOOP_ARGUMENTS if kwargs.get(name) not in (None, False)]
        given += [name for name in _OWN_LOOP_SETTINGS if getattr(config, name, None)]
        if config.use_cache is False or config.cache_implementation not in _PLAIN_CACHES:
            given.append("use_cache" if config.use_cache is False else "cache_implementation")
        if config.stop_strings and model.generation_config.stop_strings:
            given.append("the model's own stop_strings")
        if given:
            return given[0]
        return "a generate that was set on the model" if self.replaced else None

    def _can_verify(self, outline: Outlined, held: _Held) -> bool:
        return self._passes("drafts", (outline.layers, held.rings), swaps.check_drafts, held.rings)

    def _passes(self, swap: str, key: Hashable, check: Callable[..., None], *args: Any) -> bool:
        """If not, the report says why."""
        if (record := record_of(self._model)) is None or record.weightless:
            return False
        if (swap, key) not in self._verdicts:
            with self._model.forward.uncompiled():
                check(self._model, record, *args)
            self._verdicts[swap, key] = record.verdicts.get(swap)
        if verdict := self._verdicts[swap, key]:
            record.verdicts[swap] = verdict
        return verdict is None

    @contextlib.contextmanager
    def _runner(self, outline: Outlined, given: Any) -> Iterator[_Held | None]:
        """`None` if the model cannot use our cache, and then the report says why. An error discards it."""
        record = record_of(self._model)
        usable = record is not None and "generate" not in record.verdicts
        yield (held := self._take_runner(record, outline, given) if record and usable else None)
        self._idle = [held] if held else self._idle

    def _take_runner(self, record: Record, outline: Outlined, given: Any) -> _Held | None:
        model, rings = self._model, swaps.keeps_windows(self._model, record)
        try:
            layout = self._layout(record, outline, rings)
            if conversation.keeps_whole_windows(given) and any(kind in RINGS for kind, _ in layout):
                layout, rings = self._layout(record, outline, False), False
                if not self._passes("whole windows", outline.layers, swaps.check_whole_windows):
                    return None
        except UnsupportedCache as error:
            record.set_verdict("generate", Reason(Code.UNSUPPORTED, str(error)), swaps.OWN_LOOP)
            return None
        splits = swaps.can_split(record)
        key = (self._layouts[0], rings, placement(model.device), splits)
        with contextlib.suppress(IndexError):
            if (held := self._idle.pop()).key == key:
                return held
            del held  # its memory is needed for the next
        graphed = capture.can_capture(model.device)
        graphs = model.forward.new_graphs(model.device) if graphed else None
        runner = ModelRunner(model, layout, graphs, chunks=splits, pads=splits and graphed)
        sampler = Sampler(model.forward.sample_selector, model.forward.new_workspace(model.device))
        return _Held(key, runner, Drafting(model, runner), sampler, rings, layout)

    def _layout(self, record: Record, outline: Outlined, rings: bool) -> CacheLayout:
        key = (outline.layers, outline.layouts, autocast_dtype(self._model.device))
        known = self._layouts = self._layouts if self._layouts[0] == key else (key, {})
        if rings not in known[1]:
            layout = cache_layout(self._model, rings=rings)
            known[1][rings] = in_fp8(layout, self._model, record) if self._caches_in_fp8() else layout
        return known[1][rings]

    def _caches_in_fp8(self) -> bool:
        return bool(self._model.forward.backend.config.kv_cache_dtype == "fp8")


def _with_stop_strings(kwargs: dict[str, Any], config: Any) -> dict[str, Any]:
    """A custom loop is given no tokenizer."""
    if config.stop_strings and kwargs.get("tokenizer") is not None:
        stop = StopStringCriteria(kwargs["tokenizer"], config.stop_strings)
        kwargs["stopping_criteria"] = StoppingCriteriaList([*(kwargs.get("stopping_criteria") or ()), stop])
        _set(kwargs, "stop_strings", None)
    return kwargs


def _set(kwargs: dict[str, Any], name: str, value: Any) -> None:
    """Transformers wants settings either as arguments or in a configuration, and warns about both."""
    if kwargs.get("generation_config") is None or name in kwargs:
        kwargs[name] = value
    if kwargs.get("generation_config") is not None:
        kwargs["generation_config"] = copy.copy(kwargs["generation_config"])
        setattr(kwargs["generation_config"], name, value)
