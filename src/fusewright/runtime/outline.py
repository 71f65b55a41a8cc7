"""Notices the changes to a model that Dynamo's guards let through."""

import itertools
import operator
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers import PreTrainedModel

from fusewright.compat.dynamo import layout_guard
from fusewright.compat.modules import GLOBAL_HOOKS, hook_tables, module_tables

_DTYPE = operator.attrgetter("dtype")
_LAYOUT = operator.attrgetter("shape", "device", "requires_grad")


class Outlined(NamedTuple):
    """Equal for two states of a model that can share compiled code."""

    layers: Hashable  # the modules' classes, the parameters' dtypes and the configuration's sizes
    layouts: Hashable
    hooks: Hashable


class Outline:
    """Dynamo assumes that a module without hooks never gets one, and that a parameter keeps its layout.

    It is read before each call, so the walk over the modules is made only when they have changed.
    """

    def __init__(self, model: nn.Module, on_new_weights: Callable[[list[nn.Module]], None]) -> None:
        """`on_new_weights` is given the modules whenever a parameter is not the one that was last seen."""
        self._model, self._on_new_weights = model, on_new_weights
        self._weight_ids: list[int] | None = None
        self._same_layouts: Callable[..., bool] | None = None
        self._modules: list[nn.Module] = []
        self._children: list[dict[str, Any]] = []
        self._child_ids: list[int] | None = None
        self._parameters: list[dict[str, Any]] = []
        self._hooks: list[dict[int, Any]] = []

    def read(self) -> Outlined:
        if list(map(id, _values(self._children))) != self._child_ids:
            self._walk()
        weights = [weight for weight in _values(self._parameters) if weight is not None]
        if (identities := list(map(id, weights))) != self._weight_ids:
            self._on_new_weights(self._modules)
            self._same_layouts, self._weight_ids = None, identities
        if not (self._same_layouts and self._same_layouts(*weights)):
            self._same_layouts = None
            self._dtypes = tuple(map(_DTYPE, weights))
            self._layouts = (tuple(map(_LAYOUT, weights)), tuple(map(Tensor.stride, weights)))
            self._same_layouts = layout_guard(weights)
        layers = (tuple(map(type, self._modules)), self._dtypes, self._sizes())
        return Outlined(layers, self._layouts, tuple(map(len, self._hooks)))

    def _sizes(self) -> tuple[int, ...]:
        """Such as the depth and the window, from which Transformers builds the cache."""
        if not isinstance(self._model, PreTrainedModel):
            return ()
        settings = vars(self._model.config.get_text_config())
        return tuple(item for name, item in settings.items() if type(item) is int and "token" not in name)

    def hooks(self) -> list[Any]:
        """Of the modules that the last reading found."""
        return list(_values([*hook_tables(self._model), *self._hooks]))

    def code(self) -> list[Any]:
        """The classes, `forward` functions and hooks that a call may run, by the last reading."""
        kinds: dict[Any, None] = dict.fromkeys(map(type, self._modules))
        own = [state["forward"] for state in map(vars, self._modules) if "forward" in state]
        forwards = [*(kind.forward for kind in kinds), *(getattr(f, "__uncompiled__", f) for f in own)]
        return [*kinds, *forwards, *self.hooks()]

    def _walk(self) -> None:
        self._modules = list(self._model.modules())
        self._children, self._parameters = map(list, zip(*map(module_tables, self._modules), strict=True))
        # The model's own hooks run outside its compiled `forward`.
        self._hooks = [*GLOBAL_HOOKS, *itertools.chain.from_iterable(map(hook_tables, self._modules[1:]))]
        self._child_ids = list(map(id, _values(self._children)))


def _values(tables: list[dict[Any, Any]]) -> Any:
    return itertools.chain.from_iterable([table.values() for table in tables if table])
