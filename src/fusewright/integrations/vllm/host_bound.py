"""Steps too long for vLLM's CUDA graphs, and too short to hide their launches. These stay vLLM's own.

Our ops take the host two to three times as long as vLLM's. vLLM compiles each range of tokens apart.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph
from vllm.compilation.passes.inductor_pass import get_pass_context

# Tokens times the squared width, for each rank, at which a layer keeps an H200 busy for about 2 ms.
_HIDES_LAUNCHES = 10**11


def host_bound_tokens(vllm_config: Any) -> range:
    """For an engine with CUDA graphs."""
    ranks = vllm_config.parallel_config.tensor_parallel_size
    width = vllm_config.model_config.get_hidden_size()
    last = min(_HIDES_LAUNCHES * ranks // width**2, vllm_config.scheduler_config.max_num_batched_tokens)
    return range(vllm_config.compilation_config.max_cudagraph_capture_size + 1, last + 1)


def compile_apart(vllm_config: Any, tokens: range) -> None:
    compilation = vllm_config.compilation_config
    if tokens:
        ends = {*compilation.compile_ranges_endpoints, tokens.start - 1, tokens[-1]}
        compilation.compile_ranges_endpoints = sorted(ends)


def is_compiling_for(tokens: range) -> bool:
    return bool(tokens) and get_pass_context().compile_range.start in tokens


@torch.library.custom_op("fusewright_vllm::either", mutates_args=())
def either(ours: Tensor, theirs: Tensor) -> Tensor:
    """Two ways to one result. The model is traced once for all ranges, so each graph keeps one."""
    return theirs.clone()


either.register_fake(lambda ours, theirs: torch.empty_like(theirs))


def keep_one_way(graph: Graph, *, theirs: bool) -> None:
    nodes = graph.find_nodes(op="call_function", target=torch.ops.fusewright_vllm.either.default)
    for node in nodes:
        node.replace_all_uses_with(node.args[theirs])
    if nodes:
        graph.eliminate_dead_code()
