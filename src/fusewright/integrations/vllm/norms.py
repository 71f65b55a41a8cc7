"""RMSNorm as a provider of vLLM's IR ops."""

import functools
import hashlib
from typing import Any

import torch
from torch import Tensor
from vllm.ir import ops

from fusewright.compat.capture import is_capturing
from fusewright.compat.fake import lacks_values
from fusewright.config import Config
from fusewright.dtypes import dtype_name
from fusewright.integrations.vllm.direct import DirectKernels, Kernel

IR_OPS = ("rms_norm", "fused_add_rms_norm")


class NormProvider:
    """An IR op is told nothing of its engine, so there is one of these for each choice of providers.

    Each form of call is checked when it first comes, which is in vLLM's profiling run.
    """

    def __init__(self, config: Config) -> None:
        self.direct = DirectKernels(config)
        plain = config == Config()
        self.name = (
            "fusewright" if plain else f"fusewright_{hashlib.sha256(repr(config).encode()).hexdigest()[:8]}"
        )
        self._kernels: dict[tuple[Any, ...], Kernel | None] = {}

    def kernel(self, x: Tensor, residual: Tensor | None, weight: Tensor | None, eps: float) -> Kernel | None:
        dtypes = [None if tensor is None else tensor.dtype for tensor in (x, residual, weight)]
        form: tuple[Any, ...] = (*dtypes, x.shape[-1], eps)
        if form not in self._kernels:
            if is_capturing():
                name = f"{_name(*form)} in a CUDA graph"
                self.direct.decline(name, "rms_norm", "no check can run while a graph is captured")
                return None
            self._kernels[form] = self._choose(*form)
        return self._kernels[form]

    def _choose(self, x: Any, residual: Any, weight: Any, width: int, eps: float) -> Kernel | None:
        definition = getattr(ops, IR_OPS[residual is not None]).impls["native"].impl_fn
        layouts: list[Any] = [(dtype, [None, width]) for dtype in (x, residual) if dtype]

        def norm(*tensors: Tensor) -> Any:
            return definition(*tensors, *[None] * (weight is None), eps)

        name = _name(x, residual, weight, width, eps)
        return self.direct.choose(name, norm, *layouts, *([(weight, [width])] if weight else []))

    def takes(self, x: Tensor, residual: Tensor | None, weight: Tensor | None, eps: float, span: Any) -> bool:
        """In a compiled graph the pass has had its say, so what is left there stays vLLM's."""
        if torch.compiler.is_dynamo_compiling() or lacks_values(x):
            return False
        if span is not None or (weight is not None and weight.dim() != 1):
            why = "it measures part of each row, or its weight is no vector"
            self.direct.decline(f"rms_norm({x.shape[-1]}, irregular)", "rms_norm", why)
            return False
        return self.kernel(x, residual, weight, eps) is not None

    def run(self, x: Tensor, residual: Tensor | None, weight: Tensor | None, eps: float) -> Any:
        kernel = self.kernel(x, residual, weight, eps)
        assert kernel is not None
        return kernel(x, residual, weight, None, None)


def _name(x: Any, residual: Any, weight: Any, width: int, eps: float) -> str:
    dtypes = " ".join(dtype_name(dtype) for dtype in (x, residual, weight) if dtype)
    return f"{IR_OPS[residual is not None]}({width}, {dtypes}, eps {eps})"


def norm_provider(config: Config) -> NormProvider:
    """Registered with vLLM on first use."""
    return _registered(Config(providers=config.providers, target=config.target))


@functools.cache
def _registered(config: Config) -> NormProvider:
    """vLLM requires its own signatures here, names included."""
    own = NormProvider(config)

    def takes(x: Tensor, weight: Any, epsilon: float, variance_size: Any = None) -> bool:
        return own.takes(x, None, weight, epsilon, variance_size)

    def takes_add(
        x: Tensor, x_residual: Tensor, weight: Any, epsilon: float, variance_size: Any = None
    ) -> bool:
        return own.takes(x, x_residual, weight, epsilon, variance_size)

    def norm(x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None) -> Tensor:
        out: Tensor = own.run(x, None, weight, epsilon)[0]
        return out

    def add_norm(
        x: Tensor, x_residual: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None
    ) -> tuple[Tensor, Tensor]:
        out, residual = own.run(x, x_residual, weight, epsilon)
        return out, residual

    ops.rms_norm.register_impl(own.name, supports_args=takes)(norm)
    ops.fused_add_rms_norm.register_impl(own.name, supports_args=takes_add)(add_norm)
    return own
