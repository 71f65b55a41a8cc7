"""Regions before an attention node: `[q/k norm] -> RoPE -> [cache write] -> [attention]`."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from torch.fx import Graph, Node

from fusewright.config import Config
from fusewright.graph.nodes import (
    aten,
    is_op,
    is_our_op,
    is_tensor,
    is_view,
    only_user,
    operand,
    same_size,
    shape,
    value,
)
from fusewright.ops.attn.library import ATTENTION, LATENT_ATTENTION
from fusewright.ops.attn.match import attention_call
from fusewright.ops.attn.spec import RopeAttentionSpec
from fusewright.ops.paged_attn.op import PAGED_ATTENTION
from fusewright.ops.region import Plan, Region, cycle_through, switched_off, used_outside
from fusewright.ops.rotary.fp8_cache import recognize_dequantized, recognize_quantized
from fusewright.ops.rotary.pattern import (
    CacheWrite,
    HeadNorm,
    RopeMatch,
    multiplies_by_table,
    recognize_cache_write,
    recognize_head_norm,
    recognize_rope,
)
from fusewright.ops.rotary.spec import RopeCacheSpec, RopeSpec
from fusewright.reporting.site import Code, Reason

_ATTENTIONS = (ATTENTION.op, PAGED_ATTENTION.op, LATENT_ATTENTION.op)
_PRODUCTS = (aten.mm, aten.addmm, aten.bmm, aten._scaled_mm, aten.convolution)
_UNKNOWN = Reason(
    Code.UNRECOGNIZED, "it is no rotation of halves or of neighbors in real numbers, so Inductor runs it"
)
_UNEQUAL = Reason(Code.UNSUPPORTED, "the queries and the keys are rotated in different ways")


def rounds(config: Config, _: Graph) -> dict[int, Callable[[Node], Plan | None]]:
    """Before the norms are planned. Those that it does not take become sites of their own."""
    return {10: lambda node: _plan(config, node)}


def _plan(config: Config, attention: Node) -> Plan | None:
    if attention.target not in _ATTENTIONS:
        return None
    ropes, others = _ropes_before(attention)
    if not ropes:
        unknown = next(filter(multiplies_by_table, others), None)
        return Plan((unknown,), ("rope",), declined=_UNKNOWN) if unknown else None
    q, k = ropes[0], _sharing_tables(ropes[-1], ropes[0])
    if len(ropes) > 2 or replace(k, x=q.x, out=q.out) != q:
        return Plan((q.out,), ("rope",), declined=_UNEQUAL)
    k_write, v_write = (
        recognize_cache_write(recognize_dequantized(operand(attention, place)).x) for place in (1, 2)
    )
    is_direct = q.out is operand(attention) and k_write and k_write.values is k.out
    if not config.enabled("fuse_rope"):
        return Plan((q.out,), ("rope",), declined=switched_off("fuse_rope"))
    writes = (
        (k_write, v_write)
        if is_direct and k_write and v_write and k_write.positions is v_write.positions
        else None
    )
    norms = _equal_norms(q, k) if config.enabled("fuse_norm") else None
    for own_norms in dict.fromkeys((norms, None)):
        regions = tuple(_regions(q, k, own_norms, writes))
        if regions[-1].refusal is None:
            break
    joins = config.enabled("fuse_attention") and config.enabled("fuse_rope_attention")
    if writes and joins and attention.target is ATTENTION.op:
        regions = (*_with_attention(regions[0], q.out, attention), *regions)
    anchors = tuple(dict.fromkeys(norm.anchor for norm in own_norms)) if own_norms else (q.out,)
    return Plan(anchors, ("rope", "cache_write") if writes else ("rope",), regions)


def _ropes_before(attention: Node) -> tuple[list[RopeMatch], list[Node]]:
    """Those between the projections and the attention, the queries' first. Then the other nodes there."""
    ropes, seen = [], dict[Node, None]()
    pending = attention.all_input_nodes[::-1]
    while pending:
        if (node := recognize_quantized(pending.pop()).x) in seen or not _may_follow_rope(node):
            continue
        seen[node] = None
        if rope := recognize_rope(node):
            ropes.append(rope)
        else:
            pending += node.all_input_nodes[::-1]
    return ropes, list(seen)


def _may_follow_rope(node: Node) -> bool:
    is_float = is_tensor(node) and (value(node).is_floating_point() or value(node).is_complex())
    return is_float and node.op == "call_function" and not (is_our_op(node) or is_op(node, *_PRODUCTS))


def _sharing_tables(rope: RopeMatch, other: RopeMatch) -> RopeMatch:
    """A model that rotates `q` and `k` in two calls makes the same views of its tables twice."""
    for own, theirs in ((rope.cos, other.cos), (rope.sin, other.sin)):
        if own is not theirs and is_view(own) and (own.target, own.args) == (theirs.target, theirs.args):
            first, second = sorted((own, theirs))
            first.append(second)  # so that either comes before all readers
            own.replace_all_uses_with(theirs)
    return recognize_rope(rope.out) or rope


def _with_attention(rope: Region, q: Node, attention: Node) -> Iterator[Region]:
    assert isinstance(rope.spec, RopeCacheSpec)
    spec, (*_, mask, sinks, k_scale, v_scale) = attention_call(attention)
    if same_size(shape(q)[2], 1) and only_user(q) is attention and (k_scale, v_scale) == rope.operands[-4:-2]:
        yield replace(
            rope,
            spec=RopeAttentionSpec(rope.spec, spec),
            operands=(*rope.operands[:-4], mask, sinks, *rope.operands[-4:]),
            results={attention: "out"} | {node: name for node, name in rope.results.items() if node is not q},
            refusal=rope.refusal or cycle_through(list(filter(None, (mask, sinks))), rope.results),
            absorbed={attention: ("rope", "attention")},
            anchor_parts=rope.spec.parts,
        )


def _equal_norms(q: RopeMatch, k: RopeMatch) -> tuple[HeadNorm, HeadNorm] | None:
    first, second = recognize_head_norm(q), recognize_head_norm(k)
    if first is None or second is None:
        return None
    kinds = [(norm.match.norm, norm.tokens_first, norm.match.weight is None) for norm in (first, second)]
    return (first, second) if kinds[0] == kinds[1] else None


def _regions(
    q: RopeMatch,
    k: RopeMatch,
    norms: tuple[HeadNorm, HeadNorm] | None,
    writes: tuple[CacheWrite, CacheWrite] | None,
) -> Iterator[Region]:
    heads = tuple(norm.x for norm in norms) if norms else (q.x, k.x)
    weights = tuple(norm.match.weight for norm in norms) if norms else (None, None)
    norm = norms[0].match.norm if norms else None

    def region(spec: RopeSpec, more: tuple[Any, ...], results: dict[Node, str]) -> Region:
        operands = (*heads, *weights, q.cos, q.sin, *more)
        given = [node for node in operands if node is not None]
        refusal = used_outside(given, results)[1] or cycle_through(more[:2], [q.out])
        transposed = heads if (norms[0] if norms else q).tokens_first else ()
        transposed += (q.cos, q.sin) if q.tokens_first else ()
        return Region(spec, operands, results, tuple(filter(None, weights)), refusal, transposed=transposed)

    if writes:
        keys, values = writes
        results = {q.out: "q", keys.out: "k_cache", values.out: "v_cache"}
        yield region(
            RopeCacheSpec(norm, q.pairs, q.rotary_dim),
            (values.values, keys.positions, keys.scale, values.scale, keys.cache, values.cache),
            results,
        )
    yield region(
        RopeSpec(norm, q.pairs, q.rotary_dim, q.out is k.out),
        (),
        {q.out: "q"} | ({} if q.out is k.out else {k.out: "k"}),
    )
