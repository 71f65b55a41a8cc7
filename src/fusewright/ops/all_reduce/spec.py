"""The row op behind an all-reduce."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fusewright.compat.distributed import summed_over
from fusewright.dtypes import FLOAT_DTYPES
from fusewright.ops.row.spec import RowSpec
from fusewright.ops.spec import Spec, on_one_device


def synthetic_shares(x: Tensor, ranks: int) -> list[Tensor]:
    """What each rank holds in a rehearsal. They differ, yet are linear in `x`, as a real all-reduce is."""
    return [x.roll(rank, -1) for rank in range(ranks)]


def synthetic_sum(x: Tensor, ranks: int) -> Tensor:
    return torch.stack(synthetic_shares(x, ranks)).sum(0)


@dataclass(frozen=True)
class AllReduceSpec(Spec):
    """`row`, a norm, of `sum(x + second) + bias`, where the sum runs over the ranks of `group`.

    Each of those three steps rounds to `x`'s dtype, and all ranks get the same bits. The order within the
    sum is open. `second` and `residual` hold as many rows as `x`, in any shape; outputs have `x`'s.
    """

    op = "all_reduce"
    reduces = False
    operands = (
        "Tensor x, Tensor? second, Tensor? bias, "
        "Tensor? residual, Tensor? weight, Tensor? scale, Tensor? zero_point"
    )

    row: RowSpec
    group: str  # its name in torch.distributed
    ranks: int
    total: bool = False  # whether the sum, before the bias, is an output
    max_bytes: int | None = None  # the largest message for a peer kernel; None is what its set-up measured
    timeout: float = 600.0  # seconds that a peer kernel waits for a rank
    # A check must not communicate. It has the ranks hold `synthetic_shares`, and counts here from 0 through
    # the ways in which a provider may run the op.
    rehearsal: int | None = None

    @property
    def outputs(self) -> tuple[str, ...]:
        return (*self.row.outputs, "total") if self.total else self.row.outputs

    @property
    def parts(self) -> tuple[str, ...]:
        return ("all_reduce", *self.row.parts)

    def validate(self, x: Tensor, *operands: Any) -> None:
        second, bias, residual, *constants = operands
        on_one_device(x=[x], second=[second], bias=[bias], residual=[residual])
        for name, rows in (("second", second), ("residual", residual)):
            if rows is not None and (
                rows.shape[-1:] != x.shape[-1:] or statically_known_true(rows.numel() != x.numel())
            ):
                raise ValueError(f"{name} has shape {list(rows.shape)}, but x has {list(x.shape)}")
        self.row.validate(x, None if residual is None else x, *constants)
        for name, term in (("second", second), ("bias", bias)):
            if term is not None and term.dtype != x.dtype:
                raise ValueError(f"{name} is {term.dtype}, but x is {x.dtype}")
        if residual is not None and residual.dtype not in FLOAT_DTYPES:
            raise ValueError(f"residual must be bfloat16, float16 or float32, not {residual.dtype}")
        if bias is not None and bias.shape != x.shape[-1:]:
            raise ValueError(f"bias has shape {list(bias.shape)}, but x is {x.shape[-1]} wide")

    def allocate(self, x: Tensor, *_: Any) -> list[Tensor]:
        return [*self.row.allocate(x), *([x.new_empty(x.shape)] if self.total else [])]

    def reference(self, x: Tensor, *operands: Any) -> list[Tensor]:
        return self.around(self.row.reference, x, *operands)

    def around(self, run_row: Any, x: Tensor, *operands: Any) -> list[Tensor]:
        """The group's own all-reduce, and then `run_row` on the row op's operands."""
        second, bias, residual, *constants = operands
        share = x if second is None else x + second.reshape(x.shape)
        total = summed_over(self.group, share) if self.rehearsal is None else synthetic_sum(share, self.ranks)
        outputs: list[Tensor] = run_row(
            total if bias is None else total + bias,
            None if residual is None else residual.reshape(x.shape),
            *constants,
        )
        return [*outputs, total] if self.total else outputs
