"""Finds the layer that each quantized tensor of a checkpoint belongs to, from the files' headers alone."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from fusewright.dtypes import PLAIN_DTYPES
from fusewright.errors import ModelError
from fusewright.hf.experts.adapters import expert_modules
from fusewright.quant import stored
from fusewright.quant.packed_experts import LAYER_NAMES, PROJECTIONS, is_transposed, projections_of
from fusewright.quant.schemes import Description, Scheme

_KIND_OF = {name: kind for kind, names in LAYER_NAMES.items() for name in names}
_OF_AN_EXPERT = re.compile(r"(.+)\.(\d+)\.(\w+)\.weight")
# Calibrated scales that no kernel uses. They are loaded as buffers, so that saving keeps them.
KEPT = re.compile(r"(.+)\.([qkv]_(?:scale|zero_point)|input_zero_point)")


@dataclass(frozen=True)
class Matrix:
    """One weight as it is stored."""

    name: str  # in the checkpoint
    scheme: Scheme
    keys: dict[str, str]  # by role
    parameter: str  # that it is, or is a part of
    expert: tuple[int, str] | None = None  # the index and the layer's name, for one expert's

    def read(self, tensors: dict[str, Tensor]) -> stored.Tensors:
        return stored.read({role: tensors[key] for role, key in self.keys.items()}, self.scheme, self.name)

    @property
    def kind(self) -> str:
        assert self.expert is not None
        return _KIND_OF[self.expert[1]]


def plan_for(
    model: Any, headers: dict[str, Tensor], description: Description, renamed: Callable[[str, bool], str]
) -> dict[str, list[Matrix]]:
    """By module. `renamed(key, converted)` is the model's name for a key, with or without its converters."""
    parameters, experts = (
        dict(model.named_parameters(remove_duplicate=False)),
        {path for path, *_ in expert_modules(model)},
    )
    plan: dict[str, list[Matrix]] = defaultdict(list)
    for name, keys in _quantized_layers(headers, description, lambda key: renamed(key, False) in parameters):
        own = renamed(f"{name}.weight", False)
        if (place := _place(model, own, parameters, experts)) is None:
            if renamed(f"{name}.weight", True) in parameters:
                raise ModelError(
                    f"{name} is quantized, but Transformers joins or splits that weight as it loads"
                )
            continue  # of a part that this class leaves out, such as a draft head
        path, parameter, expert, shape = place
        if (scheme := description.scheme(name, own.removesuffix(".weight"), is_stored=True)) is None:
            raise ModelError(f"{name} is quantized, but its quantization_config does not say how")
        roles = {suffix: role for role, suffix in stored.LAYOUTS[scheme.layout].suffixes.items()}
        known = (*roles, *(() if expert else (".bias", ".input_zero_point", ".k_scale", ".v_scale")))
        if unknown := sorted(key for suffix, key in keys.items() if suffix not in known):
            raise ModelError(
                f"{unknown[0]} does not belong to a {scheme.format} weight in the {scheme.layout} layout"
            )
        matrix = Matrix(
            name,
            scheme,
            {roles[suffix]: key for suffix, key in keys.items() if suffix in roles},
            parameter,
            expert,
        )
        stored.validate({role: headers[key] for role, key in matrix.keys.items()}, scheme, shape, name)
        plan[path].append(matrix)
    for path in plan.keys() & experts:
        _require_whole(path, model.get_submodule(path), plan[path])
    return plan


def _quantized_layers(
    headers: dict[str, Tensor], description: Description, is_parameter: Callable[[str], bool]
) -> Iterator[tuple[str, dict[str, str]]]:
    """Each one's name, and its keys by their suffixes."""
    layouts = [stored.LAYOUTS[scheme.layout].suffixes for scheme in description.schemes]
    telling = {own[role] for own in layouts for role in ("weight", "scale")} - {".weight"}
    layers: dict[str, dict[str, str]] = defaultdict(dict)
    for key in headers:
        suffix = next((own for own in telling if key.endswith(own)), key[key.rfind(".") :])
        layers[key.removesuffix(suffix)][suffix] = key
    for name, keys in layers.items():
        has_values = ".weight" in keys and headers[keys[".weight"]].dtype not in PLAIN_DTYPES
        if has_values or any(not is_parameter(keys[suffix]) for suffix in telling & keys.keys()):
            yield name, keys


def _place(model: Any, name: str, parameters: dict[str, Tensor], experts: set[str]) -> Any:
    """The module's path, the parameter, the expert and the shape of the weight with this `name`."""
    for own in (name, f"{model.base_model_prefix}.{name}"):
        if whole := next((key for key in (own, own.removesuffix(".weight")) if key in parameters), None):
            path, _, parameter = whole.rpartition(".")
            module, shape = model.get_submodule(path), tuple(parameters[whole].shape)
            if isinstance(module, Conv1D) or len(shape) != 2 + (path in experts):
                raise ModelError(f"{whole} is quantized, but a {type(module).__name__} cannot be")
            return path, parameter, None, _by_rows(module, shape)
        if (found := _OF_AN_EXPERT.fullmatch(own)) and found[1] in experts and found[3] in _KIND_OF:
            module = model.get_submodule(found[1])
            parameter = next(own for own in projections_of(module) if _KIND_OF[found[3]] in PROJECTIONS[own])
            _, rows, size_k = _by_rows(module, getattr(module, parameter).shape)
            return (
                found[1],
                parameter,
                (int(found[2]), found[3]),
                (rows // len(PROJECTIONS[parameter]), size_k),
            )
    return None


def _by_rows(module: nn.Module, shape: Any) -> tuple[int, ...]:
    return (shape[0], shape[2], shape[1]) if len(shape) == 3 and is_transposed(module) else tuple(shape)


def _require_whole(path: str, module: Any, matrices: list[Matrix]) -> None:
    """One kernel serves all of a layer's experts."""
    first, count, names = matrices[0], len(module.down_proj), projections_of(module)
    wanted: list[Any] = [(i, kind) for i in range(count) for name in names for kind in PROJECTIONS[name]]
    found = {(own.expert[0], own.kind) if own.expert else own.parameter for own in matrices}
    if odd := sorted(found ^ set(wanted if first.expert else names), key=str):
        raise ModelError(f"{first.name} is quantized, but {path} needs all its experts so; see {odd[0]}")
    schemes = {own.parameter: own.scheme for own in matrices}
    for own in matrices:
        if own.scheme != schemes[own.parameter] or (own.scheme.format, own.scheme.inputs) != (
            first.scheme.format,
            first.scheme.inputs,
        ):
            raise ModelError(f"{own.name} is quantized in another way than the other experts of {path}")
        if own.scheme.rows > 1 and _by_rows(module, module.down_proj.shape)[2] % own.scheme.rows:
            raise ModelError(f"{own.name} has blocks that its rows do not fill")


def described_headers(model: Any, description: Description) -> dict[str, Tensor]:
    """Those that a checkpoint of this description would have, for a plan without one."""
    weights: list[tuple[str, str, Any]] = [
        (path, path, m.weight.shape)
        for path, m in model.named_modules()
        if type(m) is nn.Linear and m is not model.get_output_embeddings()
    ]
    for path, *_, module in expert_modules(model):
        weights += [
            (f"{path}.{name}", f"{path}.0.{name}", _by_rows(module, getattr(module, name).shape))
            for name in projections_of(module)
        ]
    headers: dict[str, Tensor] = {}
    for name, described_as, shape in weights:
        scheme = description.scheme(described_as)
        if scheme and shape[-1] % max(scheme.group, 8) == 0:
            suffixes = stored.LAYOUTS[scheme.layout].suffixes
            headers |= {
                name + suffixes[role]: own
                for role, own in stored.blank(scheme, tuple(shape), model.dtype).items()
            }
    return headers
