"""Has each format's own library pack a tiny model, for `tests/models/test_formats.py`.

python tests/checkpoints/make.py NAME ...

Beside each checkpoint stand the logits of plain Transformers, in fp32, on the weights as that library
dequantizes them. The libraries conflict with the test environment, so install them elsewhere:
GPTQModel 7.7, AutoAWQ 0.2.9, ModelOpt 0.49, and compressed-tensors 0.17, the last with activation order.
"""

import functools
import json
import sys
import tempfile
import types
import zlib
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

SIZES = {"vocab_size": 32, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.1, "eos_token_id": None}
FAMILIES = {"qwen2": {}, "mixtral": {"num_local_experts": 3}}
TOKENS = torch.arange(3, 10)[None]


def _grid(weight, name, bits, group, symmetric, ordered):
    """Scales, zero points and each column's group. Layers that read one input have one order."""
    size_k, top = weight.shape[1], 2**bits - 1
    reader = name.rpartition(".")[0] + str(name.endswith(("o_proj", "down_proj", "w2")))
    places = torch.randperm(size_k, generator=torch.Generator().manual_seed(zlib.crc32(reader.encode())))
    g_idx = (places if ordered else torch.arange(size_k)) // (group if group > 0 else size_k)
    groups = weight[:, g_idx.argsort()].unflatten(1, (int(g_idx.max()) + 1, -1))
    low, high = (-groups.abs().amax(2), groups.abs().amax(2)) if symmetric else groups.aminmax(dim=2)
    scales = ((high - low) / (top - 2)).half().float()
    zeros = torch.full_like(scales, 2 ** (bits - 1)) if symmetric else (-low / scales).round() + 1
    return scales, zeros, g_idx.int()


def _linear(weight):
    layer = nn.Linear(weight.shape[1], len(weight), False)
    layer.weight.data = weight.clone()
    return layer


def gptq(weight, name, *, bits=4, group_size=32, sym=False, desc_act=False, checkpoint_format="gptq"):
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    layer = TorchLinear(bits, group_size, sym, desc_act, weight.shape[1], len(weight))
    layer.pack_original(_linear(weight), *_grid(weight, name, bits, group_size, sym, desc_act))
    layer.post_init()
    layer.scales = layer.scales.float()
    plain = super(TorchLinear, layer).dequantize_weight().T
    layer.scales = layer.scales.half()
    if checkpoint_format == "gptq":
        convert_gptq_v2_to_v1_format_module(layer, types.SimpleNamespace(bits=bits, pack_dtype=torch.int32))
    settings = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "sym": sym}
    settings |= {"desc_act": desc_act, "checkpoint_format": checkpoint_format}
    return {key: getattr(layer, key) for key in ("qweight", "qzeros", "scales", "g_idx")}, plain, settings


def awq(weight, name):
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    scales, zeros, _ = _grid(weight, name, 4, 32, False, False)
    layer = WQLinear_GEMM.from_linear(
        _linear(weight), 4, 32, False, scales.T.contiguous(), zeros.T.contiguous()
    )
    plain = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, 32).T
    settings = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "gemm"}
    return layer.state_dict(), plain, settings


def modelopt(weight, name):
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    packed, scale, second = NVFP4QTensor.quantize(weight, 16)
    plain = packed.dequantize(torch.float32, scale=scale, double_scale=second, block_sizes={-1: 16})
    tensors = {"weight": packed._quantized_data, "weight_scale": scale, "weight_scale_2": second}
    settings = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]}
    return tensors | {"input_scale": torch.tensor(0.5)}, plain, settings


def ordered_compressed_tensors(weight, name):
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationScheme

    weights = {"num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": False, "actorder": "group"}
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    scales, zeros, g_idx = _grid(weight, name, 4, 32, False, True)
    state = {"weight": weight, "weight_scale": scales, "weight_g_idx": g_idx}
    tensors = PackedQuantizationCompressor.compress(state | {"weight_zero_point": (zeros - 8).char()}, scheme)
    settings = {"quant_method": "compressed-tensors", "format": "pack-quantized", "ignore": ["lm_head"]}
    settings["config_groups"] = {"group_0": scheme.model_dump(mode="json")}
    return tensors, PackedQuantizationCompressor.decompress(tensors, scheme)["weight"], settings


CHECKPOINTS = {
    "gptq": ("qwen2", functools.partial(gptq, sym=True)),
    "gptq-desc-act": ("mixtral", functools.partial(gptq, desc_act=True)),
    "gptq-v2-8-bit": ("qwen2", functools.partial(gptq, bits=8, group_size=-1, checkpoint_format="gptq_v2")),
    "awq": ("mixtral", awq),
    "modelopt": ("mixtral", modelopt),
    "actorder": ("qwen2", ordered_compressed_tensors),
}


@torch.no_grad()
def make(name):
    (family, pack), folder = CHECKPOINTS[name], Path(__file__).parent / name
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SIZES, **FAMILIES[family]))
    for key, bias in model.named_parameters():
        if key.endswith("bias"):
            bias.normal_(std=0.1)
    with tempfile.TemporaryDirectory() as scratch:
        model.half().save_pretrained(scratch)
        plain = {key: tensor.clone() for key, tensor in load_file(f"{scratch}/model.safetensors").items()}
        stored = dict(plain)
        for key in [
            key for key in plain if key.endswith(("proj.weight", "w1.weight", "w2.weight", "w3.weight"))
        ]:
            layer = key.removesuffix(".weight")
            tensors, weight, settings = pack(stored.pop(key).float(), layer)
            assert (weight - plain[key]).norm() < 0.2 * weight.norm()
            plain[key] = weight.contiguous()
            stored |= {f"{layer}.{role}": tensor.contiguous() for role, tensor in tensors.items()}
        save_file(plain, f"{scratch}/model.safetensors", {"format": "pt"})
        logits = AutoModelForCausalLM.from_pretrained(scratch, dtype=torch.float32)(TOKENS).logits
    folder.mkdir(exist_ok=True)
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    config = {
        "model_type": family,
        "dtype": "float16",
        **SIZES,
        **FAMILIES[family],
        "quantization_config": settings,
    }
    (folder / "config.json").write_text(json.dumps(config) + "\n")
    (folder / "logits.json").write_text(
        json.dumps([[round(x, 6) for x in row] for row in logits[0].tolist()]) + "\n"
    )


if __name__ == "__main__":
    for name in sys.argv[1:]:
        make(name)
