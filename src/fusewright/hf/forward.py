"""The compiled `forward` of an optimized model."""

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn
from transformers import Cache, PreTrainedModel

from fusewright.compat import capture, dynamo
from fusewright.compat.batching import is_engine_call
from fusewright.compat.distributed import can_be_captured
from fusewright.compat.transformers import attention_implementation, static_length
from fusewright.compiler.backend import Backend
from fusewright.config import Config
from fusewright.hf.caller import Caller, CallGraph, is_one_gpu
from fusewright.hf.sampling import SampleSelector
from fusewright.hf.swaps import check_again
from fusewright.models.modules import foreign_code, is_users_hook
from fusewright.models.record import Record, record_of
from fusewright.models.shards import summing_groups
from fusewright.ops.all_reduce.communicator import Communicator, communicators
from fusewright.quant.linear import require_scaled
from fusewright.reporting.report import require_found
from fusewright.reporting.site import Code, Reason
from fusewright.runtime import attention, paged
from fusewright.runtime.calls import ShapedForward, Variant, cache_of, tokens_of
from fusewright.runtime.cuda_graphs import Launch, StepGraphs
from fusewright.runtime.outline import Outline, Outlined
from fusewright.runtime.shapes import StepShape
from fusewright.runtime.workspace import Workspace

_MOST_OUTLINES = 4  # whose compiled code is kept, as for a hook that comes and goes
_UNTRACEABLE_HOOK = Reason(
    Code.SLOW_PATH, "a call ran uncompiled, since a hook has a mutable default argument; use a closure"
)
_EAGER_PREFILL = Reason(Code.DISABLED, "prefill runs uncompiled, since compile_prefill is off")
_GAVE_UP = Reason(
    Code.SLOW_PATH, "torch.compile ran a call uncompiled; TORCH_LOGS=recompiles,graph_breaks says why"
)


class CompiledForward(ShapedForward):
    def __init__(
        self, model: nn.Module, replaced: Callable[..., Any] | None, config: Config, generate_code: bool
    ) -> None:
        super().__init__(model, replaced)
        self.backend = Backend(config, generate_code=generate_code)
        self.sample_selector = SampleSelector(config, self.backend.journal)
        self._outline = Outline(model, require_scaled)
        self._checked: Hashable = None  # the layers and the attention that the swaps were checked with
        self._callers: list[tuple[Outlined, dict[Variant, Callable[..., Any]]]] = []  # the latest last
        self._static_caches: WeakKeyDictionary[Cache, dict[Hashable, StepGraphs]] = WeakKeyDictionary()
        self._launch: Launch | None = None  # of the running step
        self._lock = threading.RLock()
        self._compiles = True

    def __getstate__(self) -> tuple[Any, ...]:
        """A copied or pickled model compiles anew."""
        return self._model, self.replaced, self.backend.config, self.backend.generates_code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        CompiledForward.__init__(self, *state)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_engine_call(kwargs):
            return self._engine_step(kwargs)
        # `is_compiling` would also be true while another thread compiles.
        if torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting():
            return self.__uncompiled__(*args, **kwargs)
        with self._lock:
            return super().__call__(*args, **kwargs)

    def _callers_step(self, inputs: dict[str, Any]) -> Any:
        """Decode on a `StaticCache` gets CUDA graphs too. Between its steps, anything may change."""
        tokens, cache = tokens_of(inputs), cache_of(inputs)
        capacity = static_length(cache) if tokens.shape[1] == 1 else None
        if (
            not capacity
            or not capture.can_capture(tokens.device)
            or torch.is_grad_enabled()
            or capture.is_capturing()
        ):
            return self.step(inputs)
        by_placement = self._static_caches.setdefault(cache, {})
        if (where := placement(tokens.device)) not in by_placement:
            by_placement[where] = self.new_graphs(tokens.device)
        others = {name: item for name, item in inputs.items() if item is not cache}
        return by_placement[where].run(
            StepShape(len(tokens), 1, capacity),
            others,
            lambda buffers, launch: self.step(inputs | buffers, launch),
            pure=False,
        )

    def refresh(self, check: Callable[[Any, Record], None] = check_again) -> Outlined:
        """The model's outline now. If its layers have changed, its swaps go through `check` first."""
        with self._lock:
            outline, record = self._outline.read(), record_of(self._model)
            if isinstance(self._model, PreTrainedModel) and record:
                if self._checked != (outline.layers, attention_implementation(self._model)):
                    check(self._model, record)
                self._checked = (outline.layers, attention_implementation(self._model))
            self._latest = outline
            return outline

    def new_graphs(self, device: torch.device) -> StepGraphs:
        return StepGraphs(device, self.note_slow_path, self._communicators)

    def new_workspace(self, device: torch.device) -> Workspace:
        return Workspace(device, self.new_graphs(device) if capture.can_capture(device) else None)

    def foreign_code(self) -> str | None:
        return foreign_code(self._outline.code())

    def note_slow_path(self, why: str) -> None:
        self.backend.journal.add_note(Reason(Code.SLOW_PATH, why))

    def has_users_hooks(self) -> bool:
        return any(map(is_users_hook, self._outline.hooks()))

    @contextlib.contextmanager
    def uncompiled(self) -> Iterator[None]:
        """Inside, this thread's calls run eagerly, and other threads' wait."""
        with self._lock:
            before, self._compiles = self._compiles, False
            try:
                yield
            finally:
                self._compiles = before

    @torch.compiler.disable  # the engine may compile its sampling around this call
    def _engine_step(self, kwargs: dict[str, Any]) -> Any:
        if attention_implementation(self._model) != attention.NAME:
            return self.__uncompiled__(**kwargs)
        with self._lock:
            return paged.run_step(self.__uncompiled__, kwargs, self._run)

    def _run(
        self,
        variant: Variant,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        launch: Launch | None = None,
        may_have_changed: bool = True,
    ) -> Any:
        if not self._compiles:
            return function(*args, **kwargs)
        if variant.phase.startswith("paged"):
            outline = self._outline.read()
        else:
            outline = self.refresh() if may_have_changed else self._latest
        if variant.phase == "prefill" and (record := record_of(self._model)) and "scans" in record.verdicts:
            return function(*args, **kwargs)
        if variant.phase == "prefill" and not self.backend.config.enabled("compile_prefill"):
            self.backend.journal.add_note(_EAGER_PREFILL)
            return function(*args, **kwargs)
        if any(map(dynamo.loses_side_effects, self._outline.hooks())):
            self.backend.journal.add_note(_UNTRACEABLE_HOOK)
            return function(*args, **kwargs)
        callers: dict[Variant, Any] = next(
            (own for known, own in reversed(self._callers) if known == outline), {}
        )
        others = [entry for entry in self._callers if entry[1] is not callers]
        self._callers = [*others[1 - _MOST_OUTLINES :], (outline, callers)]
        if variant not in callers:
            callers[variant] = Caller(
                self._model, variant, self.backend, partial(self._launching, variant.phase)
            )
        self._launch = launch
        try:
            was_compiled, result = callers[variant](function, args, kwargs)
        finally:
            self._launch = None
        # Decode must not wait for the GPU, so there a lost rank gives NaN now and the error a step later.
        self.check_ranks(wait=not variant.phase.endswith(("decode", "verify")))
        if not was_compiled:
            self.backend.journal.add_note(_GAVE_UP)
        require_found(self.backend.journal.sites, self.backend.config.require)
        return result

    def check_ranks(self, *, wait: bool) -> None:
        for communicator in self._communicators():
            communicator.check(wait=wait)

    def _communicators(self) -> tuple[Communicator, ...]:
        return tuple(communicators(self.backend.groups)) if self.backend.groups else ()

    def _launching(self, phase: str, graph: CallGraph) -> Callable[..., Any]:
        """The graph's code, through the running step's launch if it can be captured."""
        code = graph.compiled.code
        if not self.backend.generates_code or phase not in ("prefill", "decode", "verify"):
            return code
        if why := self._why_not_captured(graph):
            if self._launch:
                self.note_slow_path(f"{phase} runs without CUDA graphs: {why}")
            return code
        if phase == "decode" and is_one_gpu(graph.devices) and not (self._launch or capture.is_capturing()):
            self.note_slow_path("decode runs without CUDA graphs: it needs a StaticCache and no_grad")
        return lambda *args: self._launch(code, args) if self._launch else code(*args)

    def _why_not_captured(self, graph: CallGraph) -> str | None:
        if not graph.is_whole:
            return "a graph break splits the step"
        if len(graph.devices) != 1:
            return "it also works on the host, or on a second GPU"
        if not all(map(can_be_captured, self.backend.groups | set(summing_groups(self._model)))):
            return "its collectives run on the host; use the nccl backend"
        return None


def placement(device: torch.device) -> Hashable:
    """Buffers serve one stream, whose queued work may still use them, and one kind of tensor."""
    return capture.stream_id(device), torch.is_inference_mode_enabled()
