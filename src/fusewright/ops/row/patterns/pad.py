"""Zero padding at the end of each row."""

from torch.fx import Node

from fusewright.graph.nodes import (
    ahead,
    argument,
    aten,
    constant,
    is_op,
    keeps_rows,
    same_size,
    shape,
    static_size,
    width,
)


def pads_of(source: Node) -> list[Node]:
    """Every node that is `source` with zeros appended to its rows."""
    return [user for rows in ahead(source, keeps_rows) for user in rows.users if _appends_zeros(user, rows)]


def _appends_zeros(node: Node, rows: Node) -> bool:
    if is_op(node, aten.constant_pad_nd):
        amounts = list(argument(node, "pad"))
        if len(amounts) < 2 or constant(argument(node, "value")) != 0:
            return False
        at_end = amounts.pop(1)
        grows = not isinstance(at_end, int) or at_end > 0
        return grows and all(isinstance(amount, int) and amount == 0 for amount in amounts)
    if is_op(node, aten.cat):
        first, *rest = argument(node, "tensors")
        along_rows = argument(node, "dim") in (-1, len(shape(node)) - 1)
        zeros = all(constant(part) == 0 for part in rest)
        return first is rows and along_rows and zeros and not same_size(width(node), width(rows))
    return False


def padded_width(pad: Node) -> int | None:
    return static_size(width(pad))
