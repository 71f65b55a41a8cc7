"""Small blocks of vLLM's own layers, and a comparison with the same block uncompiled."""

import torch
from torch import nn

from fusewright.compat.dispatch import TorchDispatchMode
from tests.support.graphs import assert_matches_eager
from tests.support.ranks import rows
from tests.vllm_plugin.support.engine import Compiled, randomized

# isort: split
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul, SwigluOAIAndMul
from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.linear import ReplicatedLinear
from vllm.model_executor.layers.quantization import fp8
from vllm.model_executor.layers.quantization.input_quant_fp8 import GroupShape, QuantFP8

WIDTH = 512
SCHEMES = {"static": GroupShape.PER_TENSOR, "token": GroupShape.PER_TOKEN, "group": GroupShape(1, 128)}


class Block(nn.Module):
    """`forward(self, x, residual)` over the layers given by name."""

    def __init__(self, forward, **layers):
        super().__init__()
        self.body = forward
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x, residual):
        return self.body(self, x, residual)


def quantizer(scheme, **options):
    """The layers for `quantize`."""
    static = scheme == "static"
    layer = QuantFP8(static, SCHEMES[scheme], compile_native=False, **options)
    return {"quant": layer, "scale": torch.tensor([0.0061], dtype=torch.float32) if static else None}


def norm_then_fp8(scheme, method="forward", **options):
    def forward(self, x, residual):
        normed, residual = self.norm(x, residual)
        return *getattr(self.quant, method)(normed, self.scale), residual

    return Block(forward, norm=RMSNorm(WIDTH), **quantizer(scheme, **options))


def fp8_layer(scheme, monkeypatch, outputs=256):
    """vLLM scales per token where it has CUTLASS."""
    monkeypatch.setattr(fp8, "cutlass_fp8_supported", lambda: scheme == "token")
    blocks = [128, 128] if scheme == "blocks" else None
    config = fp8.Fp8Config(True, "static" if scheme == "static" else "dynamic", weight_block_size=blocks)
    layer = ReplicatedLinear(256, outputs, quant_config=config)
    ours = layer.quant_method.fp8_linear
    for kernel in filter(None, [ours, getattr(ours, "_theirs", None)]):
        kernel.quant_fp8._forward_method = kernel.quant_fp8.forward_native
    return randomized(layer)


def softmax_top_k(hidden_states, gating_output, topk, renormalize):
    """vLLM's own is in its GPU extension."""
    weights, ids = gating_output.float().softmax(-1).topk(topk)
    return weights, ids.int()


def experts(width, inner=32, **options):
    return FusedMoEFactory(
        4, 2, width, inner, prefix="experts", custom_routing_function=softmax_top_k, **options
    )


def norm_with_three_readers():
    """As in gpt-oss: the experts' pad, the router, and here a shared projection."""

    def forward(self, x, residual):
        normed, residual = self.norm(x, residual)
        padded, *_ = self.experts._maybe_pad_hidden_states(None, normed)
        return padded, self.router(normed)[0], self.shared(normed)[0], residual

    layers = {"router": ReplicatedLinear(2880, 4), "shared": ReplicatedLinear(2880, 16)}
    return Block(forward, norm=RMSNorm(2880), experts=experts(3072), **layers)


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ours = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.ours += [func._opname] * (func.namespace == "fusewright")
        return func(*args, **kwargs or {})


def run_counted(vllm, layer, *inputs):
    """The first call may run a check."""
    vllm.run(layer, *inputs)
    with Calls() as calls:
        return vllm.run(layer, *inputs), calls.ours


def run_both_ways(engine, block, width=WIDTH, inputs=rows):
    """Through vLLM's compiler at two token counts, against vLLM's layers called one by one."""
    compiled = Compiled(randomized(block))
    for count in (7, 3):
        x, residual = inputs(count, width), rows(count, width, seed=1)
        results = engine.run(compiled, x, residual)
        assert_matches_eager(results, engine.run(block, x, residual))
    return results


def expected_of_experts(layer, x, logits):
    """Token by token, in fp32, with vLLM's activation."""
    gate = {"silu": SiluAndMul, "gelu": GeluAndMul, "swigluoai": SwigluOAIAndMul}[layer.activation.value]()

    def project(name, expert, row):
        bias = getattr(layer, f"{name}_bias", None)
        return getattr(layer, f"{name}_weight")[expert].float() @ row + (0 if bias is None else bias[expert])

    def token(row, weights, ids):
        results = [project("w2", one, gate.forward_native(project("w13", one, row))) for one in ids]
        return weights @ torch.stack(results)

    return torch.stack(list(map(token, x.float(), *softmax_top_k(x, logits, layer.top_k, False)))).to(x.dtype)
