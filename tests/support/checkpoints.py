"""Writes a bf16 model as a quantized checkpoint, in the layouts that public checkpoints have."""

import copy
import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

FP8 = {"num_bits": 8, "type": "float", "symmetric": True}
SCHEMES = {
    "dynamic": ({"strategy": "channel"}, {"strategy": "token", "dynamic": True}),
    "static": ({"strategy": "tensor"}, {"strategy": "tensor", "dynamic": False}),
    "block": (
        {"strategy": "block", "block_structure": [128, 128]},
        {"strategy": "group", "group_size": 128, "dynamic": True},
    ),
    "weight only": ({"strategy": "channel"}, None),
}


def _quantized(weight, kind):
    rows, columns = weight.shape
    tile = {"static": (rows, columns), "block": (128, 128), "fine-grained": (128, 128)}.get(
        kind, (1, columns)
    )
    tiles = weight.float().view(rows // tile[0], tile[0], columns // tile[1], tile[1])
    scale = (tiles.abs().amax((1, 3), keepdim=True) / 448).bfloat16()
    codes = (tiles / scale).clamp(-448, 448).to(torch.float8_e4m3fn).view(rows, columns)
    return codes, scale.flatten() if kind == "static" else scale[:, 0, :, 0].contiguous()


def _description(kind):
    if kind == "fine-grained":
        return {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    weights, inputs = SCHEMES[kind]
    group = {"targets": ["Linear"], "weights": FP8 | weights, "input_activations": inputs and FP8 | inputs}
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized" if inputs else "naive-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head"],
    }


def write_fp8(model, kind, folder, kv_cache_scale=None):
    """Returns the tensors as written."""
    model.save_pretrained(folder)
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors[name], scale = _quantized(tensors[name], kind)
        tensors |= (
            {f"{name}_scale_inv": scale.float()} if kind == "fine-grained" else {f"{name}_scale": scale}
        )
        if kind == "static":
            tensors[name.replace(".weight", ".input_scale")] = torch.tensor([2**-4], dtype=torch.bfloat16)
    description = _description(kind)
    for name in [
        name for name in tensors if kv_cache_scale and name.endswith(("k_proj.weight", "v_proj.weight"))
    ]:
        tensors[name.replace("proj.weight", "scale")] = torch.tensor([kv_cache_scale], dtype=torch.bfloat16)
        description["kv_cache_scheme"] = FP8 | {"strategy": "tensor", "dynamic": False}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads(model.config.to_json_string()) | {"quantization_config": description}
    (folder / "config.json").write_text(json.dumps(config))
    return tensors


def write_packed(model, preset, folder):
    """In 4 bits, by compressed-tensors itself."""
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    apply_quantization_config(
        model.cpu(), QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    )
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            module.weight_scale.data.fill_(2**-5)
            if hasattr(module, "weight_global_scale"):
                module.weight_global_scale.data.fill_(1)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)


def _calibrated(weight, args):
    """The scales that compressed-tensors gives a weight from its extremes."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    groups = weight.unflatten(1, (-1, args.group_size or weight.shape[1]))
    low, high = groups.aminmax(dim=2) if args.strategy != "tensor" else weight.view(1, -1).aminmax(dim=1)
    whole = generate_gparam(low.min(), high.max()) if args.strategy == "tensor_group" else None
    scale, zero_point = calculate_qparams(low, high, args, whole)
    found = {"weight_scale": scale, "weight_zero_point": zero_point, "weight_global_scale": whole}
    return {name: tensor for name, tensor in found.items() if tensor is not None}


def write_compressed(model, folder, preset, format, **changes):
    """Layers and experts, by compressed-tensors. Returns a plain fp32 model as that dequantizes them."""
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme, preset_name_to_scheme

    group = preset_name_to_scheme(preset, ["Linear"]).model_dump(mode="json")
    group["weights"] |= changes
    scheme, compressor = QuantizationScheme(**group), BaseCompressor.get_value_from_registry(format)
    model.save_pretrained(folder / "plain")
    plain = {key: tensor.clone() for key, tensor in load_file(folder / "plain/model.safetensors").items()}
    stored = dict(plain)
    for key in [key for key in plain if re.search(r"(_proj|\.w\d)\.weight$", key)]:
        weight = stored.pop(key).float()
        packed = compressor.compress({"weight": weight} | _calibrated(weight, scheme.weights), scheme)
        plain[key] = compressor.decompress(packed, scheme)["weight"].float().contiguous()
        stored |= {key.removesuffix("weight") + name: tensor.contiguous() for name, tensor in packed.items()}
    save_file(plain, folder / "plain/model.safetensors", {"format": "pt"})
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    description = _description("dynamic") | {"format": format, "config_groups": {"group_0": group}}
    description["ignore"].append("re:.*gate$")
    config = json.loads((folder / "plain/config.json").read_text()) | {"quantization_config": description}
    (folder / "config.json").write_text(json.dumps(config))
    return type(model).from_pretrained(folder / "plain", dtype=torch.float32).to(model.device)


def write_mxfp4(model, folder):
    """gpt-oss with random experts. Returns a plain fp32 model as Transformers dequantizes them."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model.save_pretrained(folder)
    stored, plain = dict(model.state_dict()), copy.deepcopy(model).float()
    for key in [key for key in stored if key.endswith("_proj")]:
        experts, size_k, size_n = stored.pop(key).shape
        blocks = torch.randint(256, (experts, size_n, size_k // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
        stored |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
        plain.get_parameter(key).data.copy_(convert_moe_packed_tensors(blocks, scales))
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    description = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
    config = json.loads(model.config.to_json_string()) | {"quantization_config": description}
    (folder / "config.json").write_text(json.dumps(config))
    return plain
