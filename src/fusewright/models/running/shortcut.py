"""Repeats a decode step's CUDA graph without Dynamo's guards, which can outlast a deep model's step."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from fusewright.compat.modules import forward_code, origin
from fusewright.models.running.replay import Capture

_LEAVE_THE_MODEL_ALONE = ("torch", "transformers", "kernels", "fusewright")  # `kernels` wraps layers


class Shortcut:
    """For the steps of one `generate` call.

    Guards notice what has changed the model. Where only known code runs in the loop, nothing does once two
    steps in a row have replayed the same capture, and that capture is all that a step does.
    """

    def __init__(self, model: nn.Module, callbacks: list[Any], on_slow_path: Callable[[str], None]) -> None:
        """`callbacks` are the processors, criteria and streamer that run between steps."""
        self._model, self._callbacks, self._on_slow_path = model, callbacks, on_slow_path
        self._seen: tuple[Capture, list[Tensor], Sequence[Any]] | None = None
        self._key: Hashable = None
        self._call: dict[str, Any] = {}  # keeps the ids in the key from being used again
        self._capture: Capture | None = None
        self._steady_result: Any = None
        self._memory: list[Any] = []  # what the capture reads, which another thread could otherwise free
        self._given_up = False

    def saw_replay(self, capture: Capture, results: list[Tensor], inputs: Sequence[Any]) -> None:
        """From a graph that holds a whole step."""
        self._seen = capture, results, inputs

    def step(self, call: dict[str, Any], unseen: Hashable, guarded: Callable[[], Any]) -> Any:
        """The tensors in `call` are staged. `unseen` is whatever else may move a step's memory."""
        key = (unseen, *((name, id(item)) for name, item in call.items()))
        if key == self._key and self._capture and self._steady_result is not None:
            return dataclasses.replace(self._steady_result, logits=self._capture.replay()[0])
        self._seen, self._steady_result, self._memory = None, None, []
        result = guarded()
        capture, results, inputs = self._seen or (None, list[Tensor](), ())
        if capture and capture is self._capture and key == self._key and not self._given_up:
            if obstacle := self._obstacle(result, results):
                self._given_up = True
                self._on_slow_path(obstacle)
            else:
                self._steady_result = result
                self._memory = [
                    item.untyped_storage() for item in inputs if type(item) in (Tensor, nn.Parameter)
                ]
        self._key, self._call, self._capture = key, call, capture
        return result

    def _obstacle(self, result: Any, results: list[Tensor]) -> str | None:
        if name := foreign_code(self._model, self._callbacks):
            return f"{name} may change it"
        if len(results) != 1 or results[0] is not getattr(result, "logits", None):
            return "a step gives more than logits"
        return None


def foreign_code(model: nn.Module, callbacks: Iterable[Any]) -> str | None:
    """The name of something in the loop whose effects on the model are unknown."""
    held = [item for callback in callbacks for item in getattr(callback, "__dict__", {}).values()]
    functions = [item for item in held if inspect.isroutine(item) or isinstance(item, functools.partial)]
    for code in (*callbacks, *functions, *forward_code(model)):
        module, name = origin(code)
        if module.partition(".")[0] not in _LEAVE_THE_MODEL_ALONE:
            return f"{module}.{name}"
    return None
