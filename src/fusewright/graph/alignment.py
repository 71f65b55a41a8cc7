"""Matrices of fp32 whose rows start on 16 bytes, as TMA needs, and how a graph makes one."""

from torch.fx import Node

from fusewright.graph.nodes import argument, aten, is_op, operand, same_shape, same_size, shape

ALIGNMENT = 4  # in values


def aligned(count: int) -> int:
    """Spelled as in vLLM, since symbolic strides are compared by their form."""
    return -(count // -ALIGNMENT) * ALIGNMENT


def aligns_rows(cut: Node) -> bool:
    """Whether this is `pad(s, (0, aligned(n) - n))[:, :n]`, for a matrix of `n` columns."""
    if not (is_op(cut, aten.slice) and is_op(padded := operand(cut), aten.constant_pad_nd)):
        return False
    sizes, pad = shape(operand(padded)), argument(padded, "pad")
    from_the_start = pad[0] == 0 and argument(cut, "start") in (0, None) and argument(cut, "step") == 1
    if not (from_the_start and len(sizes) == len(pad) == 2 and same_shape(shape(cut), sizes)):
        return False
    return same_size(shape(padded)[1], aligned(sizes[1]))
