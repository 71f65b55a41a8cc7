"""What each of vLLM's methods for experts has loaded, as our two projections."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from fusewright.integrations.vllm.weights import Held, Kept, Read, parameters
from fusewright.quant import fp8, stored
from fusewright.quant.schemes import Scheme
from fusewright.target import Target

PROJECTIONS = ("w13", "w2")


def _names(projection: str, **suffixes: str) -> dict[str, str]:
    return {role: f"{projection}_{suffix}" for role, suffix in suffixes.items()}


def _by_row(scale: Tensor, weight: Tensor) -> Tensor:
    """From one number for each expert, or for its gate and its up."""
    parts = scale.reshape(len(weight), -1)
    return parts.repeat_interleave(weight.shape[1] // parts.shape[1], 1)


def _floats(method: Any, layer: Any, projection: str, target: Target) -> Read:
    names = _names(projection, weight="weight")
    return Read(Held("float", names), parameters(layer, names))


def _fp8(method: Any, layer: Any, projection: str, target: Target) -> Read:
    """Tokens are quantized once for all experts, so a static scale must cover them all."""
    names = _names(projection, weight="weight", scale=getattr(method, "weight_scale_name", "weight_scale"))
    if target.fp8_dtype and getattr(layer, f"{projection}_input_scale", None) is not None:
        names |= _names(projection, input_scale="input_scale")
    tensors = parameters(layer, names)
    if tensors["scale"].dim() < 3:
        tensors["scale"] = _by_row(tensors["scale"], tensors["weight"])[:, :, None]
    if "input_scale" in tensors:
        tensors["input_scale"] = tensors["input_scale"].amax().reshape(1)
    if fp8.native_type(target) == fp8.FNUZ:
        fp8.from_checkpoint(tensors, ["weight"], ["scale", "input_scale"])
    return Read(Held("w8a8" if target.fp8_dtype else "fp8", names), tensors)


def _integers(layout: str, bits: int, names: dict[str, str], tensors: stored.Tensors) -> Read:
    if bits not in (4, 8):
        raise Kept(f"its weights have {bits} bits")
    return Read.of(Scheme(layout, f"int{bits}", zero_points="zero_point" in names), names, tensors)


def _compressed(method: Any, layer: Any, projection: str, target: Target) -> Read:
    if method.input_quant is not None:
        raise Kept("it quantizes its inputs too")
    names = _names(projection, weight="weight_packed", scale="weight_scale")
    names |= {} if method.symmetric else _names(projection, zero_point="weight_zero_point")
    return _integers("pack-quantized", method.num_bits, names, parameters(layer, names))


def _gptq(method: Any, layer: Any, projection: str, target: Target) -> Read:
    """A transpose from compressed-tensors' layout."""
    if not method.quant_config.is_sym:
        raise Kept("it has GPTQ's zero points")
    names = _names(projection, weight="qweight", scale="scales")
    tensors = {role: own.mT.contiguous() for role, own in parameters(layer, names).items()}
    return _integers("pack-quantized", method.quant_config.weight_bits, names, tensors)


def _awq(method: Any, layer: Any, projection: str, target: Target) -> Read:
    names = _names(projection, weight="qweight", scale="scales", zero_point="qzeros")
    return _integers("awq", method.quant_config.weight_bits, names, parameters(layer, names))


def _bytewise(method: Any, layer: Any, projection: str, target: Target) -> Read:
    """GPTQ and AWQ of sizes that Marlin does not take. vLLM has repacked them as it loaded."""
    config, names = method.quant_config, _names(projection, weight="qweight", scale="scales")
    names |= _names(projection, zero_point="qzeros") if config.has_zp else {}
    return _integers("pack-quantized", config.weight_bits, names, parameters(layer, names))


def _mxfp4(method: Any, layer: Any, projection: str, target: Target) -> Read:
    names = _names(projection, weight="weight", scale="weight_scale")
    return Read(Held("mxfp4", names), parameters(layer, names))


def _nvfp4(layout: str, method: Any, layer: Any, projection: str, target: Target) -> Read:
    suffixes = stored.LAYOUTS[layout].suffixes
    names = _names(projection, **{role: suffixes[role][1:] for role in ("weight", "scale", "global_scale")})
    tensors = parameters(layer, names)
    tensors |= stored.LAYOUTS[layout].read(tensors, Scheme(layout, "nvfp4"))
    tensors["global_scale"] = _by_row(tensors["global_scale"], tensors["weight"])
    return Read(Held("nvfp4", names), tensors)


# By the exact class, since a subclass may store its weights in another way.
_READERS: dict[str, Callable[[Any, Any, str, Target], Read]] = {
    "UnquantizedFusedMoEMethod": _floats,
    "Fp8MoEMethod": _fp8,
    "CompressedTensorsW8A8Fp8MoEMethod": _fp8,
    "ModelOptFp8MoEMethod": _fp8,
    "CompressedTensorsWNA16MoEMethod": _compressed,
    "AutoGPTQMoEMethod": _gptq,
    "AutoAWQMoEMethod": _awq,
    "MoeWNA16Method": _bytewise,
    "GptOssMxfp4MoEMethod": _mxfp4,
    "CompressedTensorsW4A4Nvfp4MoEMethod": functools.partial(_nvfp4, "fp4"),
    "ModelOptNvFp4FusedMoE": functools.partial(_nvfp4, "modelopt"),
}


def read_experts(method: Any, layer: Any, target: Target) -> list[Read]:
    """Raises `Kept`."""
    if (read := _READERS.get(type(method).__name__)) is None:
        raise Kept(f"the weights of its {type(method).__name__} are not known")
    moe = layer.moe_config
    sizes = (moe.hidden_dim, moe.intermediate_size_per_partition)
    # Only MXFP4 is known to be padded with zeros by now.
    if read is not _mxfp4 and sizes != (
        moe.hidden_dim_unpadded,
        moe.intermediate_size_per_partition_unpadded,
    ):
        raise Kept("its weights are padded")
    return [read(method, layer, projection, target) for projection in PROJECTIONS]
