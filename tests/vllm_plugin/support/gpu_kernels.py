"""vLLM has no CPU kernel for most quantized weights, so here it chooses Marlin, which cannot run."""

import importlib
from unittest import mock

import torch
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers import utils, vocab_parallel_embedding
from vllm.model_executor.layers.fused_moe.oracle import fp8, int_wna16, mxfp4, nvfp4
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability

_COMPRESSED = "compressed_tensors.compressed_tensors_moe.compressed_tensors_moe_"
_DENSE = {
    "_POSSIBLE_KERNELS": linear.MarlinLinearKernel,
    "_POSSIBLE_NVFP4_KERNELS": linear.MarlinNvFp4LinearKernel,
    "_POSSIBLE_MXFP4_KERNELS": linear.MarlinMxFp4LinearKernel,
}
# Each selector's answer, and the modules that ask it.
_EXPERTS = {
    "fp8": (fp8.Fp8MoeBackend.MARLIN, ["fp8", "modelopt", f"{_COMPRESSED}w8a8_fp8"]),
    "wna16": (
        int_wna16.WNA16MoEBackend.MARLIN,
        ["auto_awq", "auto_gptq", "moe_wna16", f"{_COMPRESSED}wna16"],
    ),
    "mxfp4": (mxfp4.Mxfp4MoeBackend.MARLIN, ["mxfp4"]),
    "nvfp4": (nvfp4.NvFp4MoeBackend.MARLIN, ["modelopt", f"{_COMPRESSED}w4a4_nvfp4"]),
}


def choosing_as_on_a_gpu(monkeypatch):
    for table, kernel in _DENSE.items():
        monkeypatch.setitem(getattr(linear, table), current_platform._enum, [kernel])
        for name in ("is_supported", "can_implement"):
            monkeypatch.setattr(kernel, name, classmethod(lambda *_, **__: (True, None)), raising=False)
    for kind, (backend, modules) in _EXPERTS.items():
        for name in modules:
            module = importlib.import_module(f"vllm.model_executor.layers.quantization.{name}")
            chosen = (backend, mock.Mock(is_monolithic=lambda: True))
            monkeypatch.setattr(module, f"select_{kind}_moe_backend", lambda *_, own=chosen, **__: own)
    monkeypatch.setattr(torch.accelerator, "empty_cache", lambda: None)
    for module in (utils, vocab_parallel_embedding):
        monkeypatch.setattr(module, "dispatch_cpu_unquantized_gemm", lambda *_, **__: None, raising=False)
    monkeypatch.setattr(
        type(current_platform), "get_device_capability", lambda *_, **__: DeviceCapability(9, 0)
    )
