"""Writes a bf16 model as an FP8 checkpoint, in the layouts that public checkpoints have."""

import json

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
