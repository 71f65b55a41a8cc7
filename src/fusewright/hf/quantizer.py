"""Transformers' quantizer hooks, through which its own loader fills our layers with packed weights."""

import warnings
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers.quantizers import HfQuantizer
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from fusewright.compat.loader import Collector, Renamer, forget_collectors, headers_of, restore_dtypes
from fusewright.errors import FusionWarning, ModelError
from fusewright.hf.plan import KEPT, Matrix, described_headers, plan_for
from fusewright.hf.storage import guard_storage
from fusewright.quant import packed_experts, stored
from fusewright.quant.fp8 import FP8
from fusewright.quant.layouts import fp8_layout, growth
from fusewright.quant.linear import Fp8Linear
from fusewright.quant.packed_experts import Packing, is_transposed, projections_of
from fusewright.quant.packed_linear import BUFFERS, PackedLinear
from fusewright.quant.schemes import Description
from fusewright.quant.shards import local_part, shard_companions

METHOD = "fusewright"
_ANCHOR = "stored"  # an empty buffer, under whose name the loader collects a module's tensors


@register_quantization_config(METHOD)
class PackedConfig(QuantizationConfigMixin):
    """Stands in a model's configuration only while it loads. `stored` is the checkpoint's own."""

    def __init__(self, stored: dict[str, Any], **_: Any) -> None:
        self.quant_method, self.stored = METHOD, stored


@register_quantizer(METHOD)
class PackedQuantizer(HfQuantizer):
    is_trainable = is_compileable = True  # for adapters

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    def validate_environment(self, device_map: Any = None, **_: Any) -> None:
        if isinstance(device_map, dict) and "disk" in device_map.values():
            raise ModelError("quantized weights cannot be offloaded to disk")

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: Any = None, **_: Any
    ) -> None:
        """Each layer gets its form now, without values. Without files, the description says which."""
        self.description, renamed = Description.of(self.quantization_config.stored), Renamer(model)
        headers = (
            headers_of(checkpoint_files) if checkpoint_files else described_headers(model, self.description)
        )
        self._plan = plan_for(
            model, headers, self.description, renamed if checkpoint_files else lambda key, _: key
        )
        self._routes, self._expanded, self._loads = dict[str, str](), 0, bool(checkpoint_files)
        for path, matrices in self._plan.items():
            _declare(module := model.get_submodule(path), matrices, headers)
            keys = [key for matrix in matrices for key in matrix.keys.values()]
            if self._loads:
                module.register_buffer(_ANCHOR, torch.empty(0, device="meta"))
                self._routes |= {renamed.unprefixed(key): f"{path}.{_ANCHOR}" for key in keys}
        self._dtypes = {name: weight.dtype for name, weight in model.named_parameters()}
        modules = dict(model.named_modules())
        for key, header in headers.items():
            found = KEPT.fullmatch(renamed(key, False)) if KEPT.fullmatch(key) else None
            if found and found[1] in modules and not hasattr(modules[found[1]], found[2]):
                modules[found[1]].register_buffer(found[2], header)

    def update_weight_conversions(self, weight_conversions: list[Any], *_: Any) -> list[Any]:
        """A rank's GPU sees only one whole layer at a time."""
        ours = [Collector(self._routes, self._fill, force_cpu=dist.is_initialized())] if self._routes else []
        return [*ours, *weight_conversions]

    def get_new_dtype(self, converter: Any, *args: Any) -> Any:
        return None if isinstance(converter, Collector) else super().get_new_dtype(converter, *args)

    def _fill(
        self, model: Any, anchor: str, tensors: dict[str, Tensor], missing: set[str]
    ) -> dict[str, Tensor]:
        """Sets the module's buffers, and gives its parameters to the loader."""
        path = anchor.rpartition(".")[0]
        module, matrices = model.get_submodule(path), self._plan[path]
        if isinstance(like := getattr(module, matrices[0].parameter), DTensor):
            tensors = {key: tensor.to(like.device_mesh.device_type) for key, tensor in tensors.items()}
        missing -= {f"{path}.{name}" for name in module._buffers if not KEPT.fullmatch(f"{path}.{name}")}
        delattr(module, _ANCHOR)
        parameters = {}
        for name, tensor in _named_tensors(module, matrices, tensors):
            if name in module._buffers:
                setattr(module, name, tensor)
            elif tensor is not None:
                parameters[f"{path}.{name}"] = local_part(
                    tensor.to(getattr(module, name).dtype), getattr(module, name)
                )
        if not isinstance(module, PackedLinear | Fp8Linear) and not packed_experts.packing_of(module):
            self._expanded += sum(t.nbytes for t in parameters.values()) - sum(
                t.nbytes for t in tensors.values()
            )
        shard_companions(module, path)
        return parameters

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        model.config.quantization_config = self.quantization_config.stored
        restore_dtypes(model, self._dtypes)
        for module in map(model.get_submodule, self._plan):
            if isinstance(module, Fp8Linear):
                module.use_type(FP8)
            for name, weight in module.named_parameters(recurse=False):
                weight.requires_grad_(weight.requires_grad and "bias" in name)
                if not weight.is_meta:  # in a process group, the loader has left the buffers on the host
                    for key, buffer in module.named_buffers(recurse=False):
                        setattr(module, key, buffer.to(weight.device))
        if self._expanded:
            message = f"quantized routers or embeddings were dequantized ({growth(self._expanded)})"
            warnings.warn(message, FusionWarning, stacklevel=1)
        self._plan, self._routes = {}, {}
        forget_collectors(model)
        guard_storage(model)


def _declare(module: Any, matrices: list[Matrix], headers: dict[str, Tensor]) -> None:
    first = matrices[0]
    if first.parameter != "weight":
        names = {own.kind: own.expert[1] for own in matrices if own.expert} or None
        packing = Packing({own.parameter: own.scheme for own in matrices}, is_transposed(module), names)
        count = len(module.down_proj)
        one = _expert_tensors(
            module, [own for own in matrices if not own.expert or own.expert[0] == 0], headers
        )
        whole = {
            name: {role: t.new_empty(count, *t.shape[1:]) for role, t in own.items()}
            for name, own in one.items()
        }
        packed_experts.take_over(module, packing, whole)
    elif not isinstance(module, nn.Linear):  # a router or an embedding, which is dequantized
        return
    elif first.scheme.format == "fp8":
        for name, tensor in _fp8_tensors(first, headers).items():
            setattr(module, name, nn.Parameter(tensor, requires_grad=False))
        Fp8Linear.take_over(module, fp8_layout(first.scheme))
    else:
        PackedLinear.take_over(module, first.scheme, first.read(headers))
    module._is_hf_initialized = True


def _fp8_tensors(matrix: Matrix, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Such a layer keeps its checkpoint's names, and a scalar becomes a vector, which ranks can share."""
    found = {
        key.rpartition(".")[2]: tensors[key] for role, key in matrix.keys.items() if role != "zero_point"
    }
    return {name: torch.atleast_1d(tensor) for name, tensor in found.items()}


def _expert_tensors(
    module: Any, matrices: list[Matrix], tensors: dict[str, Tensor]
) -> dict[str, stored.Tensors]:
    if not matrices[0].expert:
        return {own.parameter: own.read(tensors) for own in matrices}
    experts: dict[int, dict[str, stored.Tensors]] = {}
    for own in matrices:
        assert own.expert is not None
        experts.setdefault(own.expert[0], {})[own.kind] = own.read(tensors)
    name = matrices[0].name.rsplit(".", 2)[0]
    return packed_experts.fused([experts[index] for index in sorted(experts)], projections_of(module), name)


def _named_tensors(
    module: Any, matrices: list[Matrix], tensors: dict[str, Tensor]
) -> Iterator[tuple[str, Any]]:
    first = matrices[0]
    if packing := packed_experts.packing_of(module):
        for name, own in _expert_tensors(module, matrices, tensors).items():
            own = stored.without_idle_zeros(own, packing.scheme)
            yield name, own["weight"].mT if packing.transposed else own["weight"]
            yield from (
                (f"{name}_{suffix}", own.get(role)) for role, suffix in packed_experts.BUFFERS.items()
            )
    elif isinstance(module, Fp8Linear):
        yield from _fp8_tensors(first, tensors).items()
    elif isinstance(module, PackedLinear):
        own = stored.without_idle_zeros(first.read(tensors), first.scheme)
        yield from ((name, own.get(role)) for role, name in ({"weight": "weight"} | BUFFERS).items())
    else:
        yield "weight", stored.dequantized(first.read(tensors), first.scheme)
