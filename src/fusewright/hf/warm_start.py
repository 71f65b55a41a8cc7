"""Keeps one kind of a model's compiled calls on disk, so that the next process need not trace them."""

import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.fx import GraphModule

from fusewright.compat import precompile
from fusewright.compat.guards import Scope, StoredGuards, Trace
from fusewright.compat.modules import GLOBAL_HOOKS, hook_tables
from fusewright.disk_cache import DiskCache
from fusewright.portable import NotPortable, digest

Guarded = tuple[Callable[[Scope], bool], Callable[..., Any]]


@dataclass
class _Entry:
    guards: StoredGuards
    payload: bytes  # loaded only once the guards have accepted a call
    accepts: Callable[[Scope], bool] | None = None


class WarmStart:
    def __init__(self, store: DiskCache, facts: object, model: nn.Module, caller: Any) -> None:
        """`caller` is the function that Dynamo traces."""
        self._store, self._caller = store, caller
        self._facts = digest(facts, list(_outline(model)))
        self._waiting: list[bytes | _Entry] = list(store.read(self._key()))

    def load(self, scope: Scope, launcher: Callable[[Any], Callable[..., Any]]) -> Guarded | None:
        """A stored call that accepts `scope`, around what `launcher` makes of its graph.

        Without one, Dynamo compiles, and the others are dropped so that its calls do not try them first.
        An entry's fault is raised only then.
        """
        fault, untried, self._waiting = None, self._waiting, []
        while untried:
            try:
                entry = untried.pop()
                entry = _Entry(*pickle.loads(entry)) if isinstance(entry, bytes) else entry
                entry.accepts = entry.accepts or entry.guards.rebuilt(self._caller, scope)
                if entry.accepts and entry.accepts(scope):
                    bytecode, graph = pickle.loads(entry.payload)
                    self._waiting += untried
                    return entry.accepts, entry.guards.function(
                        self._caller, scope, bytecode, launcher(graph)
                    )
                self._waiting.append(entry)
            except Exception as error:
                fault = error
        self._waiting = []
        if fault:
            raise fault
        return None

    compiling = staticmethod(precompile.serializable)

    def trace(self, module: GraphModule) -> Trace:
        """From inside the backend."""
        if why := precompile.why_not_serializable(module):
            raise NotPortable(why)
        return Trace()

    def save(self, trace: Trace, scope: Scope, graph: Any) -> None:
        """From inside the traced call, before its graph runs."""
        guards = trace.guards(self._caller, scope)
        payload = precompile.dumps((guards.running_bytecode(self._caller, scope), graph))
        self._store.write(self._key(), guards.name, precompile.dumps((guards, payload)))

    def _key(self) -> str:
        """torch's settings may have changed by the time of a later compile."""
        return digest(self._facts, precompile.torch_settings())


def _outline(model: nn.Module) -> Iterator[object]:
    """The names that the report holds, and what Dynamo assumes of a model without a guard."""
    modules = dict(model.named_modules())
    yield [(name, repr(type(module))) for name, module in modules.items()]
    yield [(name, own.dtype, own.shape, own.stride()) for name, own in model.named_parameters()]
    yield [len(table) for name, module in modules.items() if name for table in hook_tables(module)]
    yield list(map(len, GLOBAL_HOOKS))
