"""Learns what a layer's experts and router compute, from a miniature of each and our definitions."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusewright.compat.modules import own_tensors, plain_forward, stand_in
from fusewright.errors import first_line
from fusewright.ops.experts.op import projection
from fusewright.ops.experts.spec import MoeOperands, MoeSpec
from fusewright.ops.inputs import Noise
from fusewright.ops.router.spec import RouteSpec
from fusewright.ops.row.spec import ActAndMul
from fusewright.quant.expert_lists import LAYERS
from fusewright.quant.packed_experts import PROJECTIONS, is_transposed, plain_shape, projections_of
from fusewright.reporting.site import Code, Reason

_INNER = 8
_ROW_SIZES = (0.5, 1, 2, 2, 4, 8, 30, 1000)  # the last ones reach any limit
_TOLERANCE = 2e-5


@dataclass(frozen=True)
class Experts:
    transposed: bool
    gate: ActAndMul
    interleaved: bool
    weight_on_input: bool = False

    def call(self, module: Any, x: Tensor, ids: Tensor, shares: Tensor) -> tuple[MoeSpec, MoeOperands]:
        """As unquantized weights; `quant.experts.with_scales` adds the scales."""
        tensors = (
            (getattr(module, n), None, None, getattr(module, f"{n}_bias", None))
            for n in projections_of(module)
        )
        gate_up, down = (projection("float", self.transposed, *own) for own in tensors)
        spec = MoeSpec(x.dtype, self.gate, "float", self.interleaved, self.weight_on_input)
        return spec, MoeOperands(x, None, shares, ids, None, None, gate_up, down)


@dataclass(frozen=True)
class Router:
    spec: RouteSpec
    order: tuple[int, ...]  # of (logits, weights, ids) in the module's result
    bias: str | None  # the tensor that shifts the scores for choosing
    multiplies_in_fp32: bool = False
    fp32_logits: bool = False
    fp32_weights: bool = False


def identify_experts(module: Any) -> Experts | Reason:
    """For experts that are called with tokens, their ids and their weights."""
    noise, (small, transposed, hidden) = Noise(0), _small_experts(module)
    x, last = _rows(noise, hidden), len(module.down_proj) - 1
    ids, shares = torch.tensor([[0, last]] * len(x), device="cpu"), noise.weight([len(x), 2]).double()

    def fit() -> Experts | None:
        expected = plain_forward(small)(x.clone(), ids, shares)
        return next(
            (c for c in _kinds(module, transposed) if _close(_run(c, small, x, ids, shares), expected)), None
        )

    return _explained(fit, "the experts compute no form that the op has")


def identify_dense_block(block: Any, experts: str, router: str, shared: str | None) -> Experts | Reason:
    """For a block that scales each token by its sigmoid scores, and then runs every expert on it."""
    noise, (small, transposed, hidden) = Noise(0), _small_experts(getattr(block, experts))
    chooser, x = _small_router(getattr(block, router), noise, torch.float64), _rows(noise, hidden)
    children = {experts: small, router: chooser} | ({shared: nn.Tanhshrink()} if shared else {})

    def fit() -> Experts | None:
        out, logits = plain_forward(stand_in(block, {}, children))(x.clone()[None])
        shares, ids = RouteSpec(chooser.top_k, scoring="sigmoid").reference(logits, None)
        if out.shape != x.shape or not torch.equal(logits, chooser(x)[1]):
            return None
        kinds = (replace(kind, weight_on_input=True) for kind in _kinds(getattr(block, experts), transposed))
        routed = out - F.tanhshrink(x) if shared else out
        return next((kind for kind in kinds if _close(_run(kind, small, x, ids, shares), routed)), None)

    return _explained(fit, "the block is no sum of a shared expert and sigmoid-scaled experts")


def identify_router(module: Any) -> Router | Reason:
    noise = Noise(0)
    x = noise.normal([16, module.weight.shape[1]]) * 2
    small, narrow = (_small_router(module, Noise(1), dtype) for dtype in (torch.float32, torch.bfloat16))

    def fit() -> Router | None:
        logits, results = F.linear(x, small.weight, getattr(small, "bias", None)), plain_forward(small)(x)
        order = tuple(2 if not r.is_floating_point() else 0 if _close(r, logits) else 1 for r in results)
        if sorted(order) != [0, 1, 2]:
            return None
        expected = _spread(results[order.index(1)], results[order.index(2)], logits)
        for spec, bias in _routings(small):
            shares, ids = spec.reference(logits, getattr(small, bias) if bias else None)
            if _close(_spread(shares, ids, logits), expected):
                in_bf16 = plain_forward(narrow)(x.bfloat16())
                own, weights = (in_bf16[order.index(index)] for index in (0, 1))
                unrounded = not torch.equal(own, own.bfloat16().to(own.dtype))
                return Router(
                    spec, order, bias, unrounded, own.dtype == torch.float32, weights.dtype == torch.float32
                )
        return None

    return _explained(fit, "the router computes no softmax or sigmoid top-k that the op has")


def _explained(fit: Callable[[], Any], mismatch: str) -> Any:
    try:
        return fit() or Reason(Code.UNRECOGNIZED, mismatch)
    except Exception as error:  # any module may refuse its miniature
        return Reason(Code.UNRECOGNIZED, f"a probe of the module raised {first_line(error)!r}")


def _small_experts(module: Any) -> tuple[Any, bool, int]:
    """A copy with narrow random experts, which are windows on one short vector."""
    first = projections_of(module)[0]
    (count, *sizes), transposed = plain_shape(module, first), is_transposed(module)
    hidden, noise, tensors = sizes[0 if transposed else 1], Noise(2), {}
    for name, rows, depth in (
        (first, len(PROJECTIONS[first]) * _INNER, hidden),
        ("down_proj", hidden, _INNER),
    ):
        values = noise.normal([count + rows * depth]).double() * depth**-0.5
        weight = values.as_strided((count, rows, depth), (1, depth, 1))
        tensors[name] = weight.mT if transposed else weight
        if getattr(module, f"{name}_bias", None) is not None:
            tensors[f"{name}_bias"] = noise.normal([count, rows]).double()
    children = {}
    for index, expert in enumerate(module) if isinstance(module, nn.ModuleList) else ():
        weights = (*tensors["gate_up_proj"][index].chunk(2), tensors["down_proj"][index])
        layers: list[Any] = [functools.partial(F.linear, weight=weight) for weight in weights]
        names = itertools.chain(*LAYERS.values())
        children[str(index)] = stand_in(expert, {}, dict(zip(names, layers, strict=True)))
    small = stand_in(module, tensors, children)
    vars(small).pop("forward", None)
    return small, transposed, hidden


def _small_router(module: Any, noise: Noise, dtype: torch.dtype) -> Any:
    """Random values, since a bias that is zero now would hide what the router does with it."""

    def random(sizes: torch.Size) -> Tensor:
        if len(sizes) != 2:
            return noise.normal(sizes) * 0.25
        return (noise.normal([sum(sizes)]) * sizes[1] ** -0.5).as_strided(sizes, (1, 1)).contiguous()

    made = {name: random(tensor.shape) for name, tensor in own_tensors(module).items()}
    return stand_in(module, {name: tensor.to(dtype) for name, tensor in made.items()}, {})


def _rows(noise: Noise, hidden: int) -> Tensor:
    return noise.normal([len(_ROW_SIZES), hidden]).double() * torch.tensor(_ROW_SIZES, device="cpu")[:, None]


def _numbers(module: Any, kinds: tuple[type, ...]) -> list[Any]:
    return list(dict.fromkeys(item for item in vars(module).values() if type(item) in kinds and item > 0))


def _kinds(module: Any, transposed: bool) -> Iterator[Experts]:
    """The module's own numbers are tried as the gate's limit and steepness."""
    if "up_proj" in projections_of(module):
        return iter([Experts(transposed, ActAndMul("relu2"), False)])
    numbers = [float(number) for number in _numbers(module, (float, int)) if number < 100]
    gates = [ActAndMul("silu"), ActAndMul("gelu"), ActAndMul("gelu_tanh")]
    for limit, alpha, offset in itertools.product(numbers, [1.0, *_numbers(module, (float,))], (1.0, 0.0)):
        gates.append(ActAndMul(alpha=alpha, limit=limit, up_offset=offset))
    return (Experts(transposed, gate, interleaved) for gate in gates for interleaved in (False, True))


def _routings(module: Any) -> Iterator[tuple[RouteSpec, str | None]]:
    experts, k, counts = len(module.weight), module.top_k, _numbers(module, (int,))
    biases = [
        name for name, tensor in own_tensors(module).items() if tensor.shape == (experts,) and name != "bias"
    ]
    groupings = [(1, 1)] + [
        (groups, top)
        for groups, top in itertools.product(counts, counts)
        if top < groups < experts and experts % groups == 0 and k <= experts // groups * top
    ]
    scales = dict.fromkeys([1.0, *_numbers(module, (float,))])
    scorings: Any = ("softmax", "sigmoid")
    for bias, (groups, top), scale, scoring, renormalize in itertools.product(
        [*biases, None], groupings, scales, scorings, (True, False)
    ):
        yield RouteSpec(k, torch.float32, scoring, renormalize, groups, top, scale), bias


def _run(kind: Experts, module: Any, x: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
    spec, given = kind.call(module, x, ids, shares)
    return spec.reference(*given.flat())[0]


def _spread(weights: Tensor, ids: Tensor, logits: Tensor) -> Tensor:
    """A weight for every expert, so that the order of the chosen ones plays no part."""
    return torch.zeros_like(logits).scatter(1, ids.long(), weights.to(logits.dtype))


def _close(actual: Tensor, expected: Tensor) -> bool:
    if actual.shape != expected.shape:
        return False
    return bool(((actual - expected).norm(dim=1) <= _TOLERANCE * expected.norm(dim=1) + 1e-9).all())
