"""The experts op alone, against Transformers' experts under stock `torch.compile` and the roofline."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fusewright import timing
from fusewright.compat.transformers import use_experts
from fusewright.dtypes import relative_error
from fusewright.errors import BenchmarkError
from fusewright.hf.experts.adapters import adapted_experts, expert_modules
from fusewright.hf.prepare import prepare
from fusewright.ops.experts.op import run_experts
from fusewright.ops.experts.spec import MoeOperands
from fusewright.ops.experts.tuner import random_calls
from fusewright.ops.weight import MX_GROUP, QuantWeight
from fusewright.tools.bench.peers import Peer, peers_for
from fusewright.tools.roofline import memory_bandwidth


@torch.no_grad()
def run(
    model: Any, weights: str, token_counts: Sequence[int], skewed: bool, peers: Sequence[str]
) -> Iterator[dict[str, Any]]:
    """`weights` is "bf16", "fp8" or "mxfp4"; only the first can have `peers`."""
    stock = copy.deepcopy(next(iter(expert_modules(model)), [None])[-1]) if peers else None
    found = next(adapted_experts(prepare(model, quantize="fp8" if weights == "fp8" else None)), None)
    if found is None:
        raise BenchmarkError("the model has no experts that Fusewright runs; `fusewright explain` says why")
    spec, given = found
    if weights == "mxfp4":
        spec = replace(spec, format="mxfp4")
        given = given._replace(gate_up=_random_mxfp4(given.gate_up), down=_random_mxfp4(given.down))
    for tokens in token_counts:
        calls = random_calls(given, tokens, skewed=skewed)
        (expected,) = spec.reference(*calls[0].flat())
        ours = _microseconds(lambda call: run_experts(spec, call, "triton"), calls, expected)
        row: dict[str, Any] = {
            "tokens": tokens,
            "fusewright_us": ours,
            "floor_us": _moved(calls) / memory_bandwidth() * 1e6,
        }
        if stock is not None and not spec.weight_on_input:
            times = {
                peer.name: _stock(stock, peer, calls, expected) for peer in peers_for(peers, True, tokens)
            }
            row |= {"stock_us": times, "speedup": min(times.values()) / ours}
        yield row


def _random_mxfp4(like: QuantWeight) -> QuantWeight:
    experts, rows, size_k = like.weight.shape
    qdata, scales = (
        torch.randint(*bounds, (experts, rows, size_k // size), dtype=torch.uint8, device=like.weight.device)
        for bounds, size in (((0, 256), 2), ((119, 122), MX_GROUP))
    )
    return like._replace(weight=qdata, scale=scales, format="mxfp4")


def _moved(calls: Sequence[MoeOperands]) -> float:
    """The experts that were hit, the input and the output."""
    stored = [tensor for tensor in (*calls[0].gate_up.tensors, *calls[0].down.tensors) if tensor is not None]
    hit = sum(len(call.ids.unique()) for call in calls) / len(calls)
    return hit * sum(tensor[0].nbytes for tensor in stored) + 2 * calls[0].x.nbytes


def _stock(module: Any, peer: Peer, calls: Sequence[MoeOperands], expected: Tensor) -> float:
    torch.compiler.reset()
    use_experts(module, peer.experts)
    compiled = torch.compile(module, dynamic=False, fullgraph=True, options=peer.options)
    return _microseconds(lambda call: compiled(call.x, call.ids, call.router_weights), calls, expected)


def _microseconds(
    experts: Callable[[MoeOperands], Tensor], calls: Sequence[MoeOperands], expected: Tensor
) -> float:
    first, *_ = map(experts, calls)
    if not (error := relative_error(first, expected)) <= 0.02:
        raise BenchmarkError(f"at {len(first)} tokens, a contender is {error:.1%} from the definition")
    return timing.per_call(experts, calls) * 1e6
