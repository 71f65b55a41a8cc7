"""Carries Dynamo's guards and bytecode for a call to another process.

torch's `aot_compile` drops the guards on globals, classes and functions, which hold addresses. Here each
guard is stored with a description of what it saw. Where the live objects fit those, all guards are built
anew on them, so a loaded call notices the same changes as a traced one.
"""

import builtins
import dataclasses
import dis
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo import guards as dynamo_guards
from torch._dynamo.output_graph import OutputGraphCommon
from torch._dynamo.source import GlobalStateSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import Guard, GuardsSet
from torch.fx.experimental.symbolic_shapes import _ShapeGuardsHelper

from fusewright.portable import Describer, NotPortable, digest

Scope = dict[str, Any]
_COMPILED = "__compiled_fn"
# These carry all that they compare, or get it from the stored state.
_SELF_CONTAINED = {
    *("DICT_CONTAINS", "DICT_NOT_CONTAINS", "SET_CONTAINS", "SET_NOT_CONTAINS", "DUPLICATE_INPUT"),
    *("NOT_PRESENT_IN_GENERIC_DICT", "SHAPE_ENV", "GLOBAL_STATE", "GRAD_MODE", "DETERMINISTIC_ALGORITHMS"),
    *("DEFAULT_DEVICE", "TORCH_FUNCTION_STATE", "DUAL_LEVEL", "FUNCTORCH_STACK_MATCH"),
    *("AUTOGRAD_SAVED_TENSORS_HOOKS", "FSDP_TRAINING_STATE"),
}
# What the others take from the live value. A guard that is not listed depends on all of it.
_SEES: dict[str, Callable[..., Any]] = {
    "TYPE_MATCH": type,
    "HASATTR": lambda value, attr: hasattr(value, attr),
    "NOT_NONE_MATCH": lambda value: value is None,
    "SEQUENCE_LENGTH": lambda value: (type(value), len(value)),
    "EMPTY_NN_MODULE_HOOKS_DICT": len,
    "DICT_KEYS_MATCH": lambda value: (type(value), list(value)),
    "MAPPING_KEYS_CHECK": list,
    "TENSOR_SUBCLASS_METADATA_MATCH": lambda value: value.__tensor_flatten__()[1],
    "TENSOR_MATCH": lambda value: (
        *(type(value), value.dtype, value.device, value.dim(), value.requires_grad),
        str(torch._C._dispatch_keys(value)),
        # Inductor tests the alignment of a GPU's other inputs at each call.
        type(value) is torch.nn.Parameter and value.is_cuda and value.data_ptr() % 16,
    ),
}


class Trace:
    """Made in a backend, where the guards are not complete. They are by the graph's first call."""

    def __init__(self) -> None:
        output: Any = InstructionTranslator.current_tx().output
        self._state = output.dump_guards_state()
        self._installed = (output.import_sources, output.installed_globals)
        self._guards: list[Guard] = []

        def keep_the_others(_: Any, own: Guard) -> None:
            """Dynamo forgets its guards once it has built them."""
            self._guards = sorted((guard for guard in output.guards if guard is not own), key=Guard.sort_key)

        output.guards.add(Guard(GlobalStateSource(), keep_the_others))

    def guards(self, caller: Any, scope: Scope) -> "StoredGuards":
        """`scope` holds the call's arguments, before it has changed them."""
        state: Any = self._state
        kept = [(guard.originating_source, _without_value(guard.create_fn)) for guard in self._guards]
        (shapes,) = (guard.code_list or [] for guard in self._guards if _kind(guard.create_fn) == "SHAPE_ENV")
        sizes = {
            source: {name: dynamo_guards.convert_to_concrete_values(own[name]) for name in ("size", "stride")}
            for source, own in state.input_source_to_sizes_strides.items()
        }
        bare = dataclasses.replace(
            state,
            local_scope={},
            global_scope={},
            _guards=None,
            input_source_to_sizes_strides=sizes,
            skip_guards_check=True,
        )
        installed = {name: caller.__globals__[name] for names in self._installed for name in names}
        by_name = {name: item for name, item in installed.items() if _is_same_everywhere(item)}
        others = {name: item for name, item in installed.items() if name not in by_name}
        owners = _owners(others, kept, _Values(scope, caller.__globals__))
        stored = StoredGuards(bare, kept, shapes, by_name, owners)
        stored.facts = stored.observe(caller, scope)[0]
        return stored


def _is_same_everywhere(item: Any) -> bool:
    """A named tuple's `__new__` has globals of its own, which hold only `tuple.__new__`."""
    is_plain = isinstance(item, dict) and "_tuple_new" in item
    return is_plain or isinstance(item, types.ModuleType | type)


def _owners(scopes: Scope, guards: list[tuple[Any, Any]], values: "_Values") -> Scope:
    """For each of these that is a function's globals, that function's source."""
    for source, build in guards:
        if not any(name in source.name for name in scopes):
            values.seen_by(source, build)
    functions = {
        id(getattr(value, "__globals__", None)): source
        for source, value in values.seen.items()
        if inspect.isroutine(value)
    }
    return {name: functions[id(item)] for name, item in scopes.items() if id(item) in functions}


class _Values:
    """Of Dynamo's sources."""

    def __init__(self, scope: Scope, own_globals: Scope) -> None:
        self._names, self._helpers = {"L": scope, "G": own_globals}, dict(dynamo_guards._get_closure_vars())
        self.seen: dict[Any, Any] = {}

    def at(self, source: Any) -> Any:
        return source.get_value(self._names, self._helpers, self.seen)

    def seen_by(self, source: Any, build: Any) -> Any:
        kind, options = _kind(build), getattr(build, "keywords", {})
        if kind in _SELF_CONTAINED:
            return None
        if kind == "NN_MODULE":
            raise NotPortable("a module is compiled in as a constant")
        if kind == "HASATTR" and not options:  # before torch 2.13, the source ends in the attribute
            source = source if hasattr(source, "member") else source.base
            source, options = source.base, {"attr": source.member}
        return _SEES[kind](self.at(source), **options) if kind in _SEES else self.at(source)


@dataclasses.dataclass
class StoredGuards:
    state: Any
    guards: list[tuple[Any, Any]]  # each a source, and what builds its guard
    shapes: list[str]
    installed: Scope  # the modules and classes that Dynamo has put among the globals
    owners: Scope  # for the globals of each function that belongs to no module, that function's source
    facts: str = ""

    @property
    def name(self) -> str:
        """Equal for two traces that accept the same calls."""
        sizes = sorted((key.name, own) for key, own in self.state.input_source_to_sizes_strides.items())
        return digest(self.facts, sorted(self.shapes), sizes, self.state.global_state_guard.__getstate__())

    def _globals(self, caller: Any, scope: Scope) -> Scope:
        own = {name: item for name, item in caller.__globals__.items() if name in caller.__code__.co_names}
        names = ("__builtins__", self.state.name_of_builtins_dict_key_in_fglobals)
        own |= self.installed | dict.fromkeys(names, vars(builtins))
        values = _Values(scope, own)
        return own | {name: values.at(source).__globals__ for name, source in self.owners.items()}

    def observe(self, caller: Any, scope: Scope) -> tuple[str, list[Any]]:
        """A digest of what the guards see, and the code among it, whose addresses they will hold."""
        values = _Values(scope, self._globals(caller, scope))
        seen = [values.seen_by(*guard) for guard in self.guards]
        return Describer()(seen), [item for item in seen if callable(item)]

    def rebuilt(self, caller: Any, scope: Scope) -> Callable[[Scope], bool] | None:
        """`None` if the live objects are not those that were traced."""
        try:
            facts, code = self.observe(caller, scope)
        except (AttributeError, LookupError, TypeError, NotPortable):  # what a guard saw is not there
            return None
        if facts != self.facts:
            return None
        guards = GuardsSet({Guard(source, build) for source, build in self.guards})  # type: ignore[arg-type]
        names = self._globals(caller, scope)
        state = dataclasses.replace(self.state, local_scope=scope, global_scope=names, _guards=guards)
        conditions = _ShapeGuardsHelper(self.shapes)
        shapes = dynamo_guards.ShapeCodeParts(conditions, conditions, None, True, [])
        manager: Any = dynamo_guards.CheckFunctionManager(
            caller.__code__, OutputGraphCommon(state), shape_code_parts=shapes
        ).guard_manager
        manager.kept_alive = code
        check: Callable[[Scope], bool] = manager.check
        return check

    def running_bytecode(self, caller: Any, scope: Scope) -> types.CodeType:
        """What Dynamo made of `caller`. It gathers the graph's inputs, and replays the side effects."""
        frame: Any = inspect.currentframe()
        while frame.f_code.co_name != caller.__code__.co_name:
            frame = frame.f_back
        code: types.CodeType = frame.f_code
        read = {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
        for name in read - self._globals(caller, scope).keys() - vars(builtins).keys():
            if not name.startswith(_COMPILED):
                raise NotPortable(f"its bytecode reads {name}, which only this process has")
        return code

    def function(
        self, caller: Any, scope: Scope, code: types.CodeType, graph: Callable[..., Any]
    ) -> Callable[..., Any]:
        names = [name for name in code.co_names if name.startswith(_COMPILED)]
        return types.FunctionType(code, self._globals(caller, scope) | dict.fromkeys(names, graph))


def _kind(build: Any) -> str:
    return str(getattr(build, "func", build).__name__)


def _without_value(build: Any) -> Any:
    """Without its tensor, a tensor's guard takes the one at its source."""
    return getattr(build, "func", build) if _kind(build) in ("TENSOR_MATCH", "NOT_NONE_MATCH") else build
