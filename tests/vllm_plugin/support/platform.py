"""A vLLM platform that compiles on a CPU as vLLM does on a GPU: IR ops, pieces and its pass manager."""

import contextlib
import os
from unittest import mock

import torch
from vllm.platforms import CpuArchEnum
from vllm.platforms.cpu import CpuPlatform

from tests.vllm_plugin.support import extension

_HERE = "tests.vllm_plugin.support"


def choose():
    """The entry point. `TEST_CPU_GRAPHS` asks for the one undivided graph of vLLM's CPU platform."""
    return f"{_HERE}.platform.{'CpuGraphs' if os.environ.get('TEST_CPU_GRAPHS') else 'GpuGraphs'}"


def _slots(
    num_tokens, max_num_tokens, starts, positions, block_table, stride, slots, block_size, *_, **by_name
):
    torch.ops._C.compute_slot_mapping_kernel_impl(starts, positions, block_table, slots, block_size)


class CpuGraphs(CpuPlatform):
    @classmethod
    def import_kernels(cls):
        super().import_kernels()
        extension.stand_in()

    @classmethod
    def register_triton_kernel_overrides(cls):
        """vLLM 0.32.0's own stand-in for this kernel takes other arguments than the kernel does."""
        with contextlib.suppress(ImportError):
            from vllm.utils import cpu_triton_utils

            cpu_triton_utils._compute_slot_mapping_kernel_impl = _slots
        super().register_triton_kernel_overrides()

    @classmethod
    def uses_standalone_cpu_model_runner(cls):
        return True

    @classmethod
    def check_and_update_config(cls, vllm_config):
        """On x86, vLLM 0.36 insists on triton-cpu. Elsewhere it has a runner that does without."""
        with mock.patch.object(cls, "get_cpu_architecture", lambda: CpuArchEnum.OTHER):
            super().check_and_update_config(vllm_config)


class GpuGraphs(CpuGraphs):
    @classmethod
    def check_and_update_config(cls, vllm_config):
        compilation = vllm_config.compilation_config
        kept = compilation.mode, compilation.ir_enable_torch_wrap
        super().check_and_update_config(vllm_config)
        compilation.mode, compilation.ir_enable_torch_wrap = kept
        compilation.post_init_cudagraph_sizes()
        # vLLM's templates for these need its GPU kernels.
        for flag in ("fuse_norm_quant", "fuse_act_quant", "fuse_allreduce_rms"):
            setattr(compilation.pass_config, flag, False)

    @classmethod
    def use_custom_allreduce(cls):
        return True

    @classmethod
    def use_custom_op_collectives(cls):
        return True

    @classmethod
    def get_device_communicator_cls(cls):
        return f"{_HERE}.communicator.OutOfPlace"
