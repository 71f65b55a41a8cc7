"""vLLM's configuration, groups and compilation round single layers, as a worker sets them up."""

import contextlib
import json
import os
import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

import tests.vllm_plugin.support.environment  # noqa: F401

# isort: split
from transformers import LlamaConfig
from vllm import plugins
from vllm.compilation.decorators import support_torch_compile
from vllm.compilation.passes.inductor_pass import InductorPass
from vllm.config import CompilationConfig, ModelConfig, ParallelConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import (
    destroy_model_parallel,
    ensure_model_parallel_initialized,
    init_distributed_environment,
)
from vllm.forward_context import set_forward_context
from vllm.ir import enable_torch_wrap
from vllm.utils.torch_utils import set_default_torch_dtype

from fusewright.integrations.vllm.call import name_of
from fusewright.integrations.vllm.worker import connect_ranks, engine_report

TRITON = {"providers": "triton", "fuse_linear": False}  # the interpreter takes minutes for a wide matmul
AITER = {"providers": "aiter", "target": "mi355x", "fuse_linear": False}
_FOLDER = tempfile.TemporaryDirectory()


class Witness(InductorPass):
    """Runs in vLLM's pass manager, after its templates and before it lowers its IR ops."""

    def __init__(self):
        self.ops = Counter()

    def __call__(self, graph):
        self.ops.update(name_of(node) for node in graph.nodes if node.op == "call_function")

    def __deepcopy__(self, memo):
        return self

    def count(self, prefix):
        return sum(count for name, count in self.ops.items() if name.startswith(prefix))


@support_torch_compile(dynamic_arg_dims={"x": 0, "residual": 0})
class Compiled(torch.nn.Module):
    def __init__(self, block):
        super().__init__()
        self.block = block

    def forward(self, x, residual):
        return self.block(x, residual)


class Engine:
    def __init__(self, config, witness):
        self.config, self.witness = config, witness

    def run(self, module, *inputs):
        """On copies, since vLLM's norm may reuse its inputs' memory."""
        with set_forward_context(None, self.config):
            return module(*(tensor.clone() for tensor in inputs))

    @property
    def report(self):
        return engine_report(self.config)

    def outcomes(self):
        """All but the linear layers', which most tests switch off."""
        return [
            (site.status, "+".join(site.parts), site.provider, site.check)
            for site in self.report.sites
            if site.parts != ("linear",)
        ]


def model_config(folder=None):
    if folder is None:
        folder = Path(_FOLDER.name, "model")
        LlamaConfig(architectures=["LlamaForCausalLM"], dtype="bfloat16").save_pretrained(folder)
    return ModelConfig(str(folder), skip_tokenizer_init=True, max_model_len=32, dtype="bfloat16")


def configure(switch, *, level=2, options=(), **compilation):
    """A `VllmConfig` made with the switch so set, after vLLM has loaded its plug-ins."""
    text = switch if isinstance(switch, str) else json.dumps(switch)
    with (
        mock.patch.dict(os.environ, FUSEWRIGHT_VLLM=text),
        mock.patch.object(plugins, "plugins_loaded", False),
    ):
        plugins.load_general_plugins()
        return VllmConfig(
            compilation_config=CompilationConfig(**compilation), optimization_level=level, **dict(options)
        )


@contextlib.contextmanager
def engine(switch, *, expert_parallel=False, checkpoint=None, **settings):
    world, rank = (dist.get_world_size(), dist.get_rank()) if dist.is_initialized() else (1, 0)
    witness = Witness()
    parallel = ParallelConfig(tensor_parallel_size=world, distributed_executor_backend="mp")
    config = configure(
        switch,
        options={"model_config": model_config(checkpoint), "parallel_config": parallel},
        inductor_compile_config={"post_grad_custom_post_pass": witness},
        **settings,
    )
    parallel.enable_expert_parallel = expert_parallel
    with (
        mock.patch.dict(os.environ, VLLM_DISABLE_COMPILE_CACHE="1", VLLM_CACHE_ROOT=_FOLDER.name),
        set_current_vllm_config(config),
        set_default_torch_dtype(torch.bfloat16),
        config.kernel_config.ir_op_priority.set_priority(),
        enable_torch_wrap(config.compilation_config.ir_enable_torch_wrap),
    ):
        init_distributed_environment(world, rank, f"file://{_FOLDER.name}/store", rank, "gloo")
        if checkpoint:  # only a model with experts gets their group
            destroy_model_parallel()
        ensure_model_parallel_initialized(world, 1)
        connect_ranks(config)
        yield Engine(config, witness)


def randomized(module):
    """The same on all ranks."""
    generator = torch.Generator().manual_seed(0)
    for name, parameter in module.named_parameters():
        if parameter.dtype == torch.int32:
            parameter.data.random_(-(2**31), 2**31 - 1, generator=generator)
            continue
        noise = torch.randn(parameter.shape, generator=generator, dtype=torch.float32)
        if "scale" in name:
            values = noise.abs() * 0.01 + 0.01
        elif parameter.dim() == 1:
            values = noise * 0.3 + 1
        else:
            values = noise * (1 if parameter.itemsize == 1 else parameter.shape[-1] ** -0.5)
        parameter.data.copy_(values)
    for layer in module.modules():
        if method := getattr(layer, "quant_method", None):
            method.process_weights_after_loading(layer)
    return module


def assert_all_taken(vllm, parts, provider):
    assert vllm.outcomes() == [("fused", parts, provider, "passed")], vllm.report
    assert not any(site.dropped_parts for site in vllm.report.sites)
    assert vllm.witness.count("fusewright.") == vllm.witness.count(f"fusewright.row_{provider}") == 1
    assert not any(
        map(vllm.witness.count, ("vllm_ir.", "_C.", "aten.constant_pad", "aten.amax", "aten.rsqrt"))
    )
