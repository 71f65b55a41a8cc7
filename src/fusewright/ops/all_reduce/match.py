"""The all-reduce as a prologue of the row op's regions. Only facts that all ranks share play a part."""

from collections.abc import Iterable

from torch.fx import Node

from fusewright.compat.distributed import is_all_reduce, named_group
from fusewright.config import Config
from fusewright.graph.nodes import describe
from fusewright.graph.order import collectives_behind, turn
from fusewright.ops.all_reduce.pattern import AllReduceMatch
from fusewright.ops.all_reduce.spec import AllReduceSpec
from fusewright.ops.region import Plan
from fusewright.ops.row.spec import RowSpec
from fusewright.reporting.site import Code, Reason


def turn_of(match: AllReduceMatch) -> int:
    return max(map(turn, match.collectives))


def spec_around(row: RowSpec, match: AllReduceMatch, total: bool, config: Config) -> AllReduceSpec:
    ranks = named_group(match.group).size()
    return AllReduceSpec(
        row, match.group, ranks, total, config.allreduce_max_bytes, config.collective_timeout
    )


def out_of_turn(match: AllReduceMatch, others: Iterable[Node]) -> Reason | None:
    """Why an op that also needs `others` could not run when the all-reduce did."""
    first, name = min(map(turn, match.collectives)), describe(match.collectives[0])
    if turn_of(match) - first >= len(match.collectives):
        return Reason(Code.COLLECTIVE_ORDER, f"another collective runs between {name} and its pair")
    for other in sorted(collectives_behind(others), key=turn):
        if other in match.collectives:
            return Reason(Code.CYCLE, f"an operand of the norm is computed from the result of {name}")
        if turn(other) > first:
            return Reason(Code.COLLECTIVE_ORDER, f"the norm needs {describe(other)}, which runs after {name}")
    return None


def plan_lone_all_reduce(node: Node) -> Plan | None:
    """For a sum that no norm has claimed."""
    if not is_all_reduce(node) or node.args[1] != "sum":
        return None
    message = f"{describe(node)} reaches no RMSNorm through just views, a bias and a residual add"
    return Plan((node,), ("all_reduce",), declined=Reason(Code.UNRECOGNIZED, message))
