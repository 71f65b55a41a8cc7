"""The experts of a mixture-of-experts layer, as one op."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewright.dtypes import FLOAT_DTYPES
from fusewright.ops.row.quant import Quant
from fusewright.ops.row.spec import ActAndMul
from fusewright.ops.shuffle import BAND
from fusewright.ops.spec import Spec, on_one_device, working_dtype
from fusewright.ops.weight import BLOCK, QuantWeight

_ID_DTYPES = (torch.int32, torch.int64)


class MoeOperands(NamedTuple):
    x: Tensor
    x_scale: Tensor | None
    router_weights: Tensor
    ids: Tensor
    expert_map: Tensor | None
    hidden_scale: Tensor | None
    gate_up: QuantWeight
    down: QuantWeight

    def flat(self) -> tuple[Any, ...]:
        return (*self[:6], *self.gate_up.tensors, *self.down.tensors)

    @property
    def inner(self) -> int:
        return self.down.size_k

    @property
    def id_count(self) -> int:
        """The experts that a router chooses from, on all ranks."""
        return len(self.gate_up.weight if self.expert_map is None else self.expert_map)

    def local_ids(self) -> Tensor:
        """Each slot's index into the weights, or -1."""
        ids = self.ids.long()
        if self.expert_map is not None:
            known = (ids >= 0) & (ids < len(self.expert_map))
            ids = torch.where(known, self.expert_map[ids * known].long(), -1)
        return torch.where((ids >= 0) & (ids < len(self.gate_up.weight)), ids, -1)


def is_sparse(tokens: int, k: int, experts: int) -> bool:
    """Experts so seldom have two tokens that grouping would cost more than it saves."""
    return tokens == 1 or tokens * k * 8 <= experts


def input_quant(projection: QuantWeight, static: bool) -> Quant:
    """How a W8A8 projection wants its input."""
    assert projection.scale is not None
    scheme: Any = "static" if static else "group" if projection.scale.shape[2] > 1 else "token"
    return Quant(scheme, BLOCK, projection.weight.dtype)


@dataclass(frozen=True)
class MoeSpec(Spec):
    """For each token, the sum over its slots of `router_weight * down(gate(gate_up(x)))`, biases included.

    The results of both projections and of the gate are rounded to `dtype`. Everything else is in fp32.
    Weight-only formats round their weights to `dtype`. Under `w8a8`, `x` may come quantized, with `x_scale`;
    otherwise `x_scale` and `hidden_scale` are static scales, and without them inputs are scaled dynamically.
    Shuffled weights take no quantized `x`.
    A slot whose id is negative, out of range or mapped to no local expert adds nothing.
    """

    op = "moe"
    operands = (
        "Tensor x, Tensor? x_scale, Tensor topk_weights, Tensor topk_ids, Tensor? expert_map, "
        "Tensor? hidden_scale, "
        "Tensor w_gate_up, Tensor? gate_up_scale, Tensor? gate_up_zero_point, Tensor? gate_up_bias, "
        "Tensor? gate_up_global_scale, "
        "Tensor w_down, Tensor? down_scale, Tensor? down_zero_point, Tensor? down_bias, "
        "Tensor? down_global_scale"
    )

    dtype: torch.dtype
    gate: ActAndMul
    format: str = "float"
    interleaved: bool = False  # gate and up alternate in `w_gate_up`; otherwise the gate comes first
    weight_on_input: bool = False  # the router's weight multiplies `x`, and not the expert's result
    shuffle: int = 0  # the step of the order in `ops/shuffle.py` that both weights have; 0 is none

    def unpack(self, *flat: Any) -> MoeOperands:
        weights = (QuantWeight.of(self.format, *own) for own in (flat[6:11], flat[11:]))
        fields: Any = (*flat[:6], *weights)
        return MoeOperands(*fields)

    def validate(self, *operands: Any) -> None:
        given = self.unpack(*operands)
        x, ids, gate_up, down = given.x, given.ids, given.gate_up, given.down
        names = [argument.split()[1] for argument in self.operands.split(", ")]
        on_one_device(**{name: [operand] for name, operand in zip(names, operands, strict=True)})
        if x.dim() != 2 or x.shape[1] == 0:
            raise ValueError(f"x must be [tokens, hidden], but has shape {list(x.shape)}")
        if ids.dim() != 2 or ids.shape[0] != x.shape[0] or ids.shape[1] == 0 or ids.dtype not in _ID_DTYPES:
            raise ValueError(f"topk_ids is {ids.dtype} {list(ids.shape)}, not integers of [{x.shape[0]}, k]")
        if given.router_weights.shape != ids.shape or given.router_weights.dtype not in FLOAT_DTYPES:
            raise ValueError(f"topk_weights must be floats with the shape of topk_ids, {list(ids.shape)}")
        if (table := given.expert_map) is not None and (
            table.dim() != 1 or len(table) == 0 or table.dtype not in _ID_DTYPES
        ):
            raise ValueError("expert_map must hold one int32 or int64 for each global expert")
        parts = self.gate.projections
        if gate_up.weight.dim() != 3 or 0 in gate_up.weight.shape or gate_up.weight.shape[1] % parts:
            raise ValueError(
                f"w_gate_up has shape {list(gate_up.weight.shape)}, not [experts, {parts} * inner, hidden]"
            )
        experts, hidden = len(gate_up.weight), x.shape[1]
        gate_up.validate("gate_up", (experts,), gate_up.weight.shape[1], hidden)
        down.validate("down", (experts,), hidden, gate_up.weight.shape[1] // parts)
        if down.weight.dtype != gate_up.weight.dtype:
            raise ValueError(f"w_down is {down.weight.dtype}, but w_gate_up is {gate_up.weight.dtype}")
        if self.shuffle and (self.format not in ("float", "w8a8") or hidden % BAND or given.inner % BAND):
            raise ValueError(f"shuffled weights are floats or w8a8, with sizes that are multiples of {BAND}")
        self._validate_inputs(given)

    def _validate_inputs(self, given: MoeOperands) -> None:
        x, x_scale, stored = given.x, given.x_scale, given.gate_up.weight.dtype
        is_quantized = self.format == "w8a8" and x.dtype == stored and not self.shuffle
        if self.dtype not in FLOAT_DTYPES or not (is_quantized or x.dtype == self.dtype):
            raise ValueError(f"x is {x.dtype}, but the output is {self.dtype} and w_gate_up is {stored}")
        if self.format == "float" and stored != x.dtype:
            raise ValueError(f"w_gate_up is {stored}, but x is {x.dtype}")
        if is_quantized and x_scale is None:
            raise ValueError("x is quantized, so x_scale must be given")
        for name, scale, projection in (
            ("x_scale", x_scale, given.gate_up),
            ("hidden_scale", given.hidden_scale, given.down),
        ):
            if scale is None:
                continue
            if self.format != "w8a8" or projection.scale is None or scale.dtype not in FLOAT_DTYPES:
                raise ValueError(f"{name} must be floats, and needs weight_format 'w8a8'")
            dynamic = (
                is_quantized and name == "x_scale" and scale.shape == (x.shape[0], projection.scale.shape[2])
            )
            if not dynamic and scale.numel() != 1:
                raise ValueError(
                    f"{name} has shape {list(scale.shape)}: neither static, nor those of a quantized x"
                )

    def allocate(self, x: Tensor, *_: Any) -> list[Tensor]:
        return [x.new_empty(x.shape, dtype=self.dtype)]

    def reference(self, *operands: Any) -> list[Tensor]:
        """It reads the ids on the host. An fp64 `x` with `x_scale` stands for quantized values, where
        the op takes any.
        """
        given = self.unpack(*operands)
        wide, dtype = working_dtype(given.x, self.dtype)
        ids, x = given.local_ids(), self._input(given, wide)
        terms = x.new_zeros(*ids.shape, x.shape[1])
        for expert in ids[ids >= 0].unique().tolist():
            tokens, slots = torch.where(ids == expert)
            share = given.router_weights[tokens, slots, None].to(wide)
            before, after = (share, 1) if self.weight_on_input else (1, share)
            both = self._project(x[tokens] * before, given.gate_up, expert).to(dtype).to(wide)
            hidden = self.gate.reference(*self.split(both)).to(dtype).to(wide)
            hidden = self._as_quantized(hidden, given.down, given.hidden_scale)
            terms[tokens, slots] = self._project(hidden, given.down, expert).to(dtype).to(wide) * after
        return [terms.sum(1).to(dtype)]

    def split(self, both: Tensor) -> tuple[Tensor, ...]:
        if self.gate.projections == 1:
            return both, both
        return (both[:, ::2], both[:, 1::2]) if self.interleaved else both.chunk(2, 1)

    def _input(self, given: MoeOperands, wide: torch.dtype) -> Tensor:
        if given.x.dtype == self.dtype or given.x_scale is None or self.shuffle:
            return self._as_quantized(given.x.to(wide), given.gate_up, given.x_scale)
        return _scaled(given.x.to(wide), given.x_scale)

    def _as_quantized(self, x: Tensor, projection: QuantWeight, static: Tensor | None) -> Tensor:
        if self.format != "w8a8" or x.dtype == torch.float64:
            return x
        qdata, *scales = input_quant(projection, static is not None).reference(x, static)
        return _scaled(qdata.float(), scales[0] if static is None else static)

    def _project(self, x: Tensor, projection: QuantWeight, expert: int) -> Tensor:
        rounding = None if self.format == "w8a8" or x.dtype == torch.float64 else self.dtype
        return projection.expert(expert, self.shuffle).multiply(x, rounding)


def _scaled(qdata: Tensor, scales: Tensor) -> Tensor:
    if scales.numel() == 1:
        return qdata * scales.reshape(()).to(qdata.dtype)
    return (qdata.unflatten(1, (scales.shape[1], -1)) * scales[:, :, None]).flatten(1)
