"""What each op means: its options, the layout of its outputs and a plain-torch reference."""

from fusewright.definitions.all_reduce import AllReduceSpec
from fusewright.definitions.attention import AttentionSpec
from fusewright.definitions.decode import NormLinearSpec, RopeAttentionSpec
from fusewright.definitions.linear import LinearSpec
from fusewright.definitions.moe import MoeSpec
from fusewright.definitions.paged import PagedAttentionSpec
from fusewright.definitions.rope import RopeCacheSpec, RopeSpec
from fusewright.definitions.route import RouteSpec
from fusewright.definitions.row import RowSpec

KINDS = (
    RowSpec,
    LinearSpec,
    RopeSpec,
    RopeCacheSpec,
    AttentionSpec,
    NormLinearSpec,
    RopeAttentionSpec,
    RouteSpec,
    MoeSpec,
    AllReduceSpec,
    PagedAttentionSpec,
)
