"""One CUDA graph for each step shape, with static buffers for its inputs."""

import dataclasses
import math
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fusewright.compat import capture
from fusewright.compat.dispatch import tree_flatten, tree_unflatten, unwrapped
from fusewright.errors import first_line
from fusewright.runtime.shapes import StepShape

MAX_GRAPHS = 128  # a batch of one has about 80 shapes up to 16,384 tokens
_MAX_MISSES = 16
_OUTPUTS = ("logits", "hidden_states")

Code = Callable[..., Sequence[Any]]
Launch = Callable[[Code, Sequence[Any]], Sequence[Any]]  # runs a step's compiled code on its arguments


@dataclass(frozen=True)
class _Capture:
    launch: Callable[[], None]
    outputs: Sequence[Any]
    storages: list[weakref.ref[Any]]  # what it reads; holding them would keep old weights alive
    addresses: list[int]

    def replay(self) -> list[Any]:
        """Copies, since the next replay of any graph in the pool may overwrite the outputs."""
        self.launch()
        return [item.clone() if isinstance(item, Tensor) else item for item in self.outputs]

    def pin(self) -> list[Any] | None:
        """Its memory, if all is still in place. While that is held, no other thread can free it."""
        storages = [storage() for storage in self.storages]
        return storages if [None if s is None else s.data_ptr() for s in storages] == self.addresses else None


@dataclass(eq=False)
class _Step:
    signature: Any  # the inputs' structure, sizes and constants
    buffers: list[Any]
    binding: Any = None  # the compiled code and the addresses that it last ran on
    capture: _Capture | None = None


class _Verified(NamedTuple):
    """A capture that is the whole of a step, for a model that has passed Dynamo's guards."""

    capture: _Capture
    output: Any
    fields: list[str]  # of `output`, one for each of the capture's
    memory: list[Any] | None


class StepGraphs:
    """A shape is captured when it runs a second time on the same compiled code and memory."""

    def __init__(
        self, device: torch.device, on_fallback: Callable[[str], None], peers: Callable[[], Hashable] = tuple
    ) -> None:
        """`peers` gives the communicators, whose memory a capture uses without it being an argument."""
        self._on_fallback, self._peers = on_fallback, peers
        self._steps: OrderedDict[Hashable, _Step] = OrderedDict()
        self._verified: dict[StepShape, _Verified] = {}
        self._pool, self._pool_tokens = capture.GraphPool(device), 0
        self._misses = 0
        self._failed_at = math.inf  # the fewest tokens of a step that could not be captured

    def expire(self) -> None:
        """The model or the cache may have changed, so each shape's next step goes through the guards."""
        self._verified = {}

    def run(
        self,
        shape: StepShape,
        inputs: dict[str, Any],
        call: Callable[[Any, Launch], Any],
        *,
        pure: bool,
        undo: Callable[[], bool] | None = None,
    ) -> Any:
        """`call(inputs, launch)` goes through Dynamo's guards to the compiled code, which calls `launch`.

        A `pure` step changes nothing but the cache, and passes the guards once until `expire`. With `undo`,
        it is replayed before them, since they take as long as a short prefill. If they fail, it runs again.
        `undo` then takes back both runs, or returns false if the second has only repeated the first.
        """
        step = self._with_inputs(shape, inputs)
        if (verified := self._verified.get(shape)) and verified.capture is step.capture:
            return dataclasses.replace(
                verified.output, **dict(zip(verified.fields, verified.capture.replay(), strict=True))
            )
        # A rank that alone ran a step twice would pair its collectives with the others' next.
        memory = step.capture.pin() if pure and undo and step.capture and not dist.is_initialized() else None
        early = step.capture.replay() if memory and step.capture else None
        results: Sequence[Any] = ()

        def launch(code: Code, args: Sequence[Any]) -> Sequence[Any]:
            nonlocal results
            results = self._launch(shape, step, code, args, early)
            return results

        output = call(tree_unflatten(step.buffers, step.signature[0]), launch)
        if early and undo and results is not early:
            early = None
            if undo():
                output = call(tree_unflatten(step.buffers, step.signature[0]), launch)
        fields = [name for result in results for name in _OUTPUTS if result is getattr(output, name, None)]
        if pure and step.capture and 0 < len(fields) == len(results):
            memory = memory if results is early else step.capture.pin()
            self._verified[shape] = _Verified(step.capture, output, fields, memory)
        return output

    def call(self, code: Code, *args: Any) -> Sequence[Any]:
        """For torch code that reaches all its tensors through `args`, which stay in place between calls."""
        key = (code, *[(arg.shape, arg.stride()) if isinstance(arg, Tensor) else arg for arg in args])
        if key not in self._steps:
            self._steps[key] = _Step(None, [])
        return self._launch(StepShape(0, 0, 0), self._latest(key), code, args, None)

    def buffers_like(self, shape: StepShape, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """Those into which `run` would copy these inputs. Given its own buffer, it copies nothing."""
        step = self._steps.get(shape)
        held = tree_unflatten(step.buffers, step.signature[0]) if step else {}
        return {name: held[name] for name, x in inputs.items() if _kind(held.get(name)) == _kind(x)}

    def _latest(self, key: Hashable) -> _Step:
        self._steps.move_to_end(key)
        if len(self._steps) > MAX_GRAPHS:
            self._steps.popitem(last=False)
        return self._steps[key]

    def _with_inputs(self, shape: StepShape, inputs: dict[str, Any]) -> _Step:
        leaves, structure = tree_flatten(inputs)
        signature = (structure, list(map(_kind, leaves)), self._peers())
        if shape not in self._steps or self._steps[shape].signature != signature:
            buffers = [x.new_empty(x.shape) if isinstance(x, Tensor) else x for x in leaves]
            self._misses += shape in self._steps
            self._steps[shape] = _Step(signature, buffers)
        for buffer, leaf in zip(self._latest(shape).buffers, leaves, strict=True):
            if isinstance(leaf, Tensor) and leaf is not buffer:
                buffer.copy_(leaf)
        return self._steps[shape]

    def _launch(
        self, shape: StepShape, step: _Step, code: Code, args: Sequence[Any], early: list[Any] | None
    ) -> Sequence[Any]:
        """The guards vouch for everything but addresses."""
        binding = (code, [arg.data_ptr() if isinstance(arg, Tensor) else arg for arg in unwrapped(args)])
        if binding != step.binding:
            self._misses += step.binding is not None and shape.query_len == 1
            step.capture, step.binding = None, binding
            if self._misses >= _MAX_MISSES:
                self._on_fallback("decode runs without CUDA graphs: its inputs move or change at every step")
            return code(*args)
        self._misses = 0
        if step.capture:
            return early or step.capture.replay()
        results = code(*args)  # also builds what this thread needs, such as cuBLAS's handle and cuDNN's plan
        if (tokens := shape.batch * shape.query_len) < self._failed_at:
            step.capture = self._capture(tokens, code, args)
        return results

    def _capture(self, tokens: int, code: Code, args: Sequence[Any]) -> _Capture | None:
        if tokens > self._pool_tokens:
            # Smaller graphs fit in a larger one's memory. In the other order, each would add its own.
            self.expire()
            for step in self._steps.values():
                step.capture = None
            self._pool.renew()
            self._pool_tokens = tokens
        storages = _storages(args)
        addresses = [storage.data_ptr() for storage in storages]
        try:
            launch, outputs = self._pool.capture(code, args)
        except RuntimeError as error:
            why = f"capturing raised {first_line(error.__context__ or error)!r}"
        else:
            if not {storage.data_ptr() for storage in _storages(outputs)}.intersection(addresses) - {0}:
                return _Capture(launch, outputs, list(map(weakref.ref, storages)), addresses)
            why = "a step returns a view of its input"  # a copy would miss later writes
        self._failed_at = tokens
        what = f"steps of {tokens} or more tokens" if tokens else "drafting and sampling"
        self._on_fallback(f"{what} run without CUDA graphs: {why}")
        return None


def _kind(leaf: Any) -> Any:
    return (leaf.shape, leaf.dtype, leaf.device) if isinstance(leaf, Tensor) else leaf


def _storages(items: Sequence[Any]) -> list[Any]:
    return [item.untyped_storage() for item in unwrapped(items) if isinstance(item, Tensor)]
