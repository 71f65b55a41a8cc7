"""Linear attention with a decay for each head: the gated delta rule, and Mamba-2's state-space scan."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewright.dtypes import FLOAT_DTYPES
from fusewright.ops.gated_norm.spec import GatedNormSpec
from fusewright.ops.spec import Spec, on_one_device, working_dtype

L2_EPS = 1e-6
_CHUNK = 64


class ScanOperands(NamedTuple):
    q: Tensor  # [batch, tokens, groups, key_dim]; neighboring heads share a group
    k: Tensor
    v: Tensor  # [batch, tokens, heads, value_dim]
    dt: Tensor  # [batch, tokens, heads]
    beta: Tensor | None
    rate: Tensor | None  # this and the next two have one value for each head
    dt_bias: Tensor | None
    skip: Tensor | None
    gate: Tensor | None  # this and the next are for `norm`
    norm_weight: Tensor | None
    real: Tensor | None  # [1]: the tokens past so many are padding, and leave the state as it is
    state: Tensor  # [batch, heads, key_dim, value_dim], or a history of them along one more dimension

    @property
    def has_history(self) -> bool:
        return self.state.dim() == 5


@dataclass(frozen=True)
class ScanSpec(Spec):
    """For each token in turn, in fp32, with `step = clamp(softplus(dt + dt_bias))`:

    state = exp(rate * step) * state
    state += outer(k, step * v)                  # without `beta`
    state += outer(k, beta * (v - k @ state))    # with it: the delta rule
    out = scale * q @ state + skip * v

    A history lets a draft be rolled back. The scan then starts from its slot `real - 1`, and leaves the state
    after token `t` in slot `t`.
    """

    op = "scan"
    operands = (
        "Tensor q, Tensor k, Tensor v, Tensor dt, Tensor? beta, Tensor? rate, Tensor? dt_bias, Tensor? skip, "
        "Tensor? gate, Tensor? norm_weight, Tensor? real, Tensor(a!) state"
    )
    mutated = 1

    scale: float = 1.0
    l2_norm: bool = False  # of `q` and `k`
    softplus: bool = False
    step_min: float | None = None
    step_max: float | None = None
    log_rate: bool = False  # `rate` holds `log(-rate)`
    beta_logits: bool = False  # `beta` comes before its sigmoid
    transposed: bool = False  # `state` is [batch, heads, value_dim, key_dim]
    norm: GatedNormSpec | None = None  # of each head's rounded output, for one token of each sequence

    @property
    def outputs(self) -> tuple[str, ...]:
        return ("out", "state")

    @property
    def parts(self) -> tuple[str, ...]:
        return ("scan", *(self.norm.parts if self.norm else ()))

    def validate(self, *operands: Any) -> None:
        given = ScanOperands(*operands)
        on_one_device(**{name: [tensor] for name, tensor in given._asdict().items()})
        q, k, v = given[:3]
        latest = given.state[0] if given.has_history else given.state
        if any(tensor.dtype not in FLOAT_DTYPES or tensor.dim() != 4 for tensor in (q, k, v, latest)):
            raise ValueError("q, k, v and state must be floats of four dimensions")
        if q.shape != k.shape or k.shape[:2] != v.shape[:2] or v.shape[2] % k.shape[2]:
            raise ValueError(f"q, k and v have shapes {list(q.shape)}, {list(k.shape)} and {list(v.shape)}")
        batch, tokens, heads, value_dim = v.shape
        matrix = (value_dim, k.shape[3]) if self.transposed else (k.shape[3], value_dim)
        shapes = {
            "state": (*given.state.shape[:-4], batch, heads, *matrix),
            "real": (1,),
            "norm_weight": (value_dim,),
        }
        shapes |= dict.fromkeys(("dt", "beta"), v.shape[:3]) | dict.fromkeys(
            ("rate", "dt_bias", "skip"), (heads,)
        )
        for name, wanted in shapes.items():
            if (tensor := getattr(given, name)) is not None and tensor.shape != wanted:
                raise ValueError(f"{name} has shape {list(tensor.shape)}, not {list(wanted)}")
        if given.has_history and (given.real is None or len(given.state) < tokens):
            raise ValueError(f"a history needs `real`, and a slot for each of {tokens} tokens")
        if self.norm:
            if given.gate is None or given.norm_weight is None or tokens != 1 or self.norm.group != value_dim:
                raise ValueError("a norm needs its gate and weight, one token, and a group for each head")
            self.norm.validate(v, given.gate, given.norm_weight)

    def allocate(self, _: Tensor, __: Tensor, v: Tensor, *___: Any) -> list[Tensor]:
        return [v.new_empty(v.shape)]

    def reference(self, *operands: Any) -> list[Tensor]:
        """A chunk of tokens at a time."""
        given = ScanOperands(*operands)
        if given.has_history:
            return self._with_history(given)
        wide, dtype = working_dtype(given.q, given.v.dtype)
        q, k, v = (tensor.to(wide).transpose(1, 2) for tensor in given[:3])
        if self.l2_norm:
            q, k = (x * torch.rsqrt(x.square().sum(-1, keepdim=True) + L2_EPS) for x in (q, k))
        q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], 1) for x in (q * self.scale, k))
        state, outs = (given.state.mT if self.transposed else given.state).to(wide), []
        with torch.autocast(v.device.type, enabled=False):
            for chunk in zip(
                *(x.split(_CHUNK, 2) for x in (q, k, v, *self._gates(given, wide))), strict=True
            ):
                out, state = _scan_chunk(state, *chunk, delta_rule=given.beta is not None)
                outs.append(out)
        out = torch.cat(outs, 2) + (0 if given.skip is None else given.skip[:, None, None] * v)
        out = out.transpose(1, 2).to(dtype).contiguous()
        if self.norm and given.gate is not None and given.norm_weight is not None:
            (out,) = self.norm.reference(out, given.gate, given.norm_weight)
        return [out, (state.mT if self.transposed else state).to(given.state.dtype).contiguous()]

    def _with_history(self, given: ScanOperands) -> list[Tensor]:
        assert given.real is not None
        history, outs = given.state.clone(memory_format=torch.contiguous_format), []
        state = history.index_select(0, given.real - 1)[0].to(working_dtype(given.q, given.v.dtype)[0])
        for token in range(given.v.shape[1]):
            by_token = (None if x is None else x[:, token : token + 1] for x in given[:5])
            out, state = self.reference(*by_token, *given[5:-2], None, state)
            history[token] = state
            outs.append(out)
        return [torch.cat(outs, 1), history]

    def _gates(self, given: ScanOperands, wide: torch.dtype) -> list[Tensor]:
        """The log of each token's decay, and the strength of its write, as `[batch, heads, tokens, 1]`."""
        step = given.dt.to(wide) + (0 if given.dt_bias is None else given.dt_bias)
        step = F.softplus(step) if self.softplus else step
        step = step if self.step_min is self.step_max is None else step.clamp(self.step_min, self.step_max)
        rate = 1 if given.rate is None else -given.rate.to(wide).exp() if self.log_rate else given.rate
        strength = step if given.beta is None else given.beta.to(wide)
        gates = [step * rate, strength.sigmoid() if self.beta_logits else strength]
        if given.real is not None:
            is_real = torch.arange(step.shape[1], device=step.device)[:, None] < given.real
            gates = [gate.where(is_real, 0) for gate in gates]
        return [gate.mT[..., None] for gate in gates]


def _scan_chunk(state: Tensor, *chunk: Tensor, delta_rule: bool) -> tuple[Tensor, Tensor]:
    q, k, v, log_decay, strength = chunk
    # Each span is summed anew, since a difference of two long sums would lose its digits.
    between = log_decay.expand(*q.shape[:3], q.shape[2]).tril(-1).cumsum(2).exp().tril()
    since_start = log_decay.cumsum(2).exp()
    writes = strength * v
    if delta_rule:
        writes = writes - strength * since_start * (k @ state)
        overlaps = strength * between * (k @ k.mT)
        writes = torch.linalg.solve_triangular(overlaps, writes, upper=False, unitriangular=True)
    out = since_start * (q @ state) + (between * (q @ k.mT)) @ writes
    return out, since_start[:, :, -1:] * state + (k * between[:, :, -1:].mT).mT @ writes
