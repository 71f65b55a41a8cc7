"""The compiled `forward` of an optimised model."""

import contextlib
import functools
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.fx import GraphModule
from transformers import PreTrainedModel

from fusewright.comm.communicator import Communicator, communicators
from fusewright.compat import dynamo
from fusewright.compat.batching import is_engine_call
from fusewright.compat.distributed import can_be_captured
from fusewright.compat.modules import is_users_hook
from fusewright.compat.transformers import CACHE_ARGUMENT, attention_implementation
from fusewright.compiler.backend import Backend
from fusewright.config import Config
from fusewright.models.record import Record, record_of
from fusewright.models.running import attention, paged
from fusewright.models.running.cache import GrowingCache
from fusewright.models.running.calls import ShapedForward, Variant
from fusewright.models.running.outline import Outline, Outlined
from fusewright.models.running.replay import Capture, Replayed, only_card
from fusewright.models.running.shortcut import Shortcut
from fusewright.models.running.swaps import check_again
from fusewright.models.weights.fp8_linear import require_scaled
from fusewright.models.weights.shards import summing_groups
from fusewright.reporting.report import require_found
from fusewright.reporting.site import Code, Reason

_INDUCTOR_SETTINGS = {
    # torchao turns this on for the process, and Inductor then dissolves one-token matmuls before our pass.
    "coordinate_descent_tuning": False,
    # Padding a matmul of odd width, such as a router, is decided by the token count, and so recompiles.
    "shape_padding": False,
}
# The few small kernels that are left, such as each layer's cache counter, then share launches.
_ON_A_CARD = {"aggressive_fusion": True, "combo_kernels": True}
_MOST_OUTLINES = 4  # whose compiled code is kept, as for a hook that comes and goes
_UNTRACEABLE_HOOK = Reason(
    Code.SLOW_PATH, "a call ran uncompiled, since a hook has a mutable default argument; use a closure"
)
_GAVE_UP = Reason(
    Code.SLOW_PATH, "torch.compile ran a call uncompiled; TORCH_LOGS=recompiles,graph_breaks says why"
)


class CompiledForward(ShapedForward):
    def __init__(
        self, model: nn.Module, replaced: Callable[..., Any] | None, config: Config, generate_code: bool
    ) -> None:
        super().__init__(model, replaced)
        self.backend = Backend(config, generate_code=generate_code)
        self._generates_code = generate_code
        self._outline = Outline(model, require_scaled)
        self._checked: Hashable = None  # the layers and the attention that the swaps were checked with
        self._callers: OrderedDict[Hashable, dict[Variant, Callable[..., Any]]] = OrderedDict()  # by outline
        self._shortcuts: dict[int, Shortcut] = {}  # by the id of each running loop's cache
        self._lock = threading.RLock()  # staged inputs and captured graphs are shared between threads
        self._compiles = True

    def __getstate__(self) -> tuple[Any, ...]:
        """A copied or pickled model compiles anew."""
        return self._model, self.replaced, self.backend.config, self._generates_code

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

    def _step(self, variant: Variant, named: dict[str, Any]) -> Any:
        run = functools.partial(super()._step, variant, named)
        if not variant.replayed or not (shortcut := self._shortcuts.get(id(named.get(CACHE_ARGUMENT)))):
            return run()
        return shortcut.step(named, (variant, named[CACHE_ARGUMENT].extent, self._communicators()), run)

    def refresh(self, check: Callable[[Any, Record], None] = check_again) -> Outlined:
        """The model's outline now. If its layers have changed, its swaps go through `check` first."""
        with self._lock:
            outline, record = self._outline.read(), record_of(self._model)
            if isinstance(self._model, PreTrainedModel) and record:
                if self._checked != (outline.layers, attention_implementation(self._model)):
                    check(self._model, record)
                self._checked = (outline.layers, attention_implementation(self._model))
            return outline

    @contextlib.contextmanager
    def looping(self, cache: GrowingCache, callbacks: list[Any]) -> Iterator[None]:
        def guarded(why: str) -> None:
            message = f"generate() checks the model again at every step, since {why}"
            self.backend.journal.add_note(Reason(Code.SLOW_PATH, message))

        with self._lock:
            self._shortcuts[id(cache)] = Shortcut(self._model, callbacks, guarded)
        try:
            yield
        finally:
            with self._lock:
                del self._shortcuts[id(cache)]

    def has_users_hooks(self) -> bool:
        return any(map(is_users_hook, self._outline.hooks()))

    def _saw_replay(self, capture: Capture, results: list[torch.Tensor], inputs: Sequence[Any]) -> None:
        for shortcut in self._shortcuts.values():
            shortcut.saw_replay(capture, results, inputs)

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
        self, variant: Variant, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if not self._compiles:
            return function(*args, **kwargs)
        outline = self._outline.read() if variant.phase.startswith("paged") else self.refresh()
        if any(map(dynamo.loses_side_effects, self._outline.hooks())):
            self.backend.journal.add_note(_UNTRACEABLE_HOOK)
            return function(*args, **kwargs)
        callers = self._callers[outline] = self._callers.pop(outline, {})
        if len(self._callers) > _MOST_OUTLINES:
            self._callers.popitem(last=False)
        if variant not in callers:
            callers[variant] = self._new_caller(variant)
        was_compiled, result = callers[variant](function, args, kwargs)
        # Decode must not wait for the card, so there a lost rank gives NaN now and the error a step later.
        self.check_ranks(wait=not variant.phase.endswith("decode"))
        if not was_compiled:
            self.backend.journal.add_note(_GAVE_UP)
        require_found(self.backend.journal.sites, self.backend.config.require)
        return result

    def check_ranks(self, *, wait: bool) -> None:
        for communicator in self._communicators():
            communicator.check(wait=wait)

    def _communicators(self) -> tuple[Communicator, ...]:
        return tuple(communicators(self.backend.groups)) if self.backend.groups else ()

    def _new_caller(self, variant: Variant) -> Callable[..., Any]:
        def without_graphs(why: str) -> None:
            self.backend.journal.add_note(Reason(Code.SLOW_PATH, f"decode runs without CUDA graphs: {why}"))

        def compile_graph(module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
            card = only_card(module)
            on_card = card is not None
            settings = _INDUCTOR_SETTINGS | (_ON_A_CARD if on_card else {})
            in_pieces = _compiles_in_pieces(self.backend.config, inputs)
            compiled = self.backend.compile(variant.phase, module, inputs, settings, in_pieces=in_pieces)
            if variant.phase != "decode" or not self._generates_code:
                return compiled
            if on_card and not all(
                map(can_be_captured, self.backend.groups | set(summing_groups(self._model)))
            ):
                without_graphs("its collectives run on the host; use the nccl backend")
            elif variant.replayed and card is not None:
                on_replay = self._saw_replay if dynamo.is_whole_call(module, caller) else None
                return Replayed(compiled, card, without_graphs, self._communicators, on_replay)
            elif variant.replayed or on_card:
                without_graphs(
                    "it also works on the host" if variant.replayed else "it needs a StaticCache and no_grad"
                )
            return compiled

        caller = dynamo.private_caller(variant.phase)
        return torch.compile(caller, backend=compile_graph)


def _compiles_in_pieces(config: Config, inputs: Sequence[Any]) -> bool:
    """Where all is left to Inductor, as on a CPU, calling the pieces makes decode 3% slower."""
    has_kernels = config.providers or any(isinstance(item, torch.Tensor) and item.is_cuda for item in inputs)
    return config.enabled("compile_layers_once") and bool(has_kernels or config.compile_layers_once)
