"""CUDA graphs for a compiled graph that is called again and again on the same memory."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from fusewright.compat.capture import Graph, capturing, new_graph, stream_id
from fusewright.compat.dispatch import tree_leaves
from fusewright.errors import first_line

_MOST_KEPT = 16


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def only_card(module: GraphModule) -> torch.device | None:
    """Work on the host, or on a second card, would be left out of a replay."""
    values = tree_leaves([node.meta.get("example_value") for node in module.graph.nodes])
    devices = {value.device for value in values if isinstance(value, Tensor)}
    return device if len(devices) == 1 and (device := devices.pop()).type == "cuda" else None


class GraphPool:
    """Memory that captures share, since their outputs are copied straight after each replay."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._last: torch.cuda.Stream | None = None

    def take_turn(self) -> None:
        """Replays must not overlap, so one on another stream waits for the last."""
        if self._last is not None and self._last.cuda_stream == stream_id(self.device):
            return
        stream = torch.cuda.current_stream(self.device)
        if self._last is not None:
            stream.wait_stream(self._last)
        self._last = stream


@dataclass(frozen=True)
class Capture:
    graph: Graph
    pool: GraphPool
    outputs: list[Any]
    passed_through: dict[int, int]  # outputs that are inputs; holding them would keep a cache alive

    def replay(self) -> list[Tensor]:
        """Copies of the tensors that the graph computes."""
        self.pool.take_turn()
        self.graph.replay()
        return [output.clone() for output in self.outputs if isinstance(output, Tensor)]


class Replayed:
    """Sits behind Dynamo's guards, which vouch for everything but addresses and symbolic sizes.

    Those are the key. A call is captured the second time that its key is seen, and replayed from then on.
    """

    def __init__(
        self,
        compiled: Callable[..., Sequence[Any]],
        device: torch.device,
        on_slow_path: Callable[[str], None],
        unseen: Callable[[], Hashable] = tuple,
        on_replay: Callable[[Capture, list[Tensor], Sequence[Any]], None] | None = None,
    ) -> None:
        """`unseen` gives whatever else holds memory that a capture records."""
        self._compiled, self._on_slow_path, self._unseen = compiled, on_slow_path, unseen
        self._on_replay = on_replay
        self._captures: OrderedDict[Hashable, Capture | None] = OrderedDict()
        self._misses = 0
        self._given_up = False
        self._pool = GraphPool(device)
        # Streams are handed out in turn from a few for each priority, and users' have the default one.
        self._stream = torch.cuda.Stream(device, priority=-1)

    def __call__(self, *args: Any) -> Sequence[Any]:
        if self._given_up or is_capturing():
            return self._compiled(*args)
        key = (self._unseen(), *[arg.data_ptr() if isinstance(arg, Tensor) else arg for arg in args])
        if key not in self._captures:
            self._remember(key)
            return self._compiled(*args)
        self._misses = 0
        self._captures.move_to_end(key)
        capture = self._captures[key] = self._captures[key] or self._capture(args)
        if capture is None:
            return self._compiled(*args)
        results = capture.replay()
        if self._on_replay:
            self._on_replay(capture, results, args)
        copies = iter(results)
        outputs = [next(copies) if isinstance(output, Tensor) else output for output in capture.outputs]
        for position, source in capture.passed_through.items():
            outputs[position] = args[source]
        return outputs

    def _remember(self, key: Hashable) -> None:
        self._captures[key] = None
        if len(self._captures) > _MOST_KEPT:
            self._captures.popitem(last=False)
        self._misses += 1
        if self._misses == _MOST_KEPT:
            self._on_slow_path("its inputs move or change size at every step")

    def _capture(self, args: tuple[Any, ...]) -> Capture | None:
        positions = {id(arg): index for index, arg in enumerate(args) if isinstance(arg, Tensor)}
        earlier = next((capture for capture in self._captures.values() if capture), None)
        graph = new_graph(self._pool.device)
        try:
            with capturing(graph, self._stream, earlier.graph.pool() if earlier else None):
                outputs = list(self._compiled(*args))
        except RuntimeError as error:
            self._given_up = True
            self._on_slow_path(f"capturing raised {first_line(error.__context__ or error)!r}")
            return None
        passed = {index: positions[id(item)] for index, item in enumerate(outputs) if id(item) in positions}
        computed = [None if index in passed else item for index, item in enumerate(outputs)]
        if _storages(computed) & _storages(args):  # a copy would not take later writes along
            self._given_up = True
            self._on_slow_path("a graph break leaves it with a view of its input")
            return None
        return Capture(graph, self._pool, computed, passed)


def _storages(items: Sequence[Any]) -> set[int]:
    return {item.untyped_storage().data_ptr() for item in items if type(item) in (Tensor, nn.Parameter)} - {0}
