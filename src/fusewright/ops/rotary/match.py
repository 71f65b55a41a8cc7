"""Regions before an attention node: `[q/k norm] -> RoPE -> [cache write] -> [attention]`."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from torch.fx import Graph, Node

from fusewright.config import Config
from fusewright.graph.nodes import argument, aten, is_op, only_user, operand, same_size, shape
from fusewright.ops.attn.library import ATTENTION
from fusewright.ops.attn.spec import RopeAttentionSpec
from fusewright.ops.paged_attn.op import PAGED_ATTENTION
from fusewright.ops.region import Plan, Region, cycle_through, switched_off, used_outside
from fusewright.ops.rotary.pattern import (
    CacheWrite,
    HeadNorm,
    RopeMatch,
    recognize_cache_write,
    recognize_head_norm,
    recognize_rope,
)
from fusewright.ops.rotary.spec import RopeCacheSpec, RopeSpec

_ATTENTIONS = (ATTENTION.op, PAGED_ATTENTION.op)


def rounds(config: Config, _: Graph) -> dict[int, Callable[[Node], Plan | None]]:
    """Before the norms are planned. Those that it does not take become sites of their own."""
    return {10: lambda node: _plan(config, node)}


def _plan(config: Config, attention: Node) -> Plan | None:
    if attention.target not in _ATTENTIONS:
        return None
    keys = operand(attention, 1)
    k_write, v_write = recognize_cache_write(keys), recognize_cache_write(operand(attention, 2))
    if k_write:
        keys = k_write.values
    elif is_op(keys, aten.cat) and argument(keys, "dim") in (2, -2):  # a cache that grows
        keys = argument(keys, "tensors")[-1]
    q, k = recognize_rope(operand(attention)), recognize_rope(keys)
    if q is None or k is None or (q.cos, q.sin) != (k.cos, k.sin) or q.out is k.out:
        return None
    if not config.enabled("fuse_rope"):
        return Plan((q.out,), ("rope",), declined=switched_off("fuse_rope"))
    writes = (k_write, v_write) if k_write and v_write and k_write.positions is v_write.positions else None
    norms = _equal_norms(q, k) if config.enabled("fuse_norm") else None
    for own_norms in dict.fromkeys((norms, None)):
        regions = tuple(_regions(q, k, own_norms, writes))
        if regions[-1].refusal is None:
            break
    joins = config.enabled("fuse_attention") and config.enabled("fuse_rope_attention")
    if writes and joins and attention.target is ATTENTION.op:
        regions = (*_with_attention(regions[0], q.out, attention), *regions)
    anchors = tuple(norm.anchor for norm in own_norms) if own_norms else (q.out,)
    return Plan(anchors, ("rope", "cache_write") if writes else ("rope",), regions)


def _with_attention(rope: Region, q: Node, attention: Node) -> Iterator[Region]:
    assert isinstance(rope.spec, RopeCacheSpec)
    spec, (*_, mask, sinks) = ATTENTION.as_call(*attention.args)
    if same_size(shape(q)[2], 1) and only_user(q) is attention:
        yield replace(
            rope,
            spec=RopeAttentionSpec(rope.spec, spec),
            operands=(*rope.operands[:-2], mask, sinks, *rope.operands[-2:]),
            results={attention: "out"} | {node: name for node, name in rope.results.items() if node is not q},
            refusal=rope.refusal or cycle_through(list(filter(None, (mask, sinks))), rope.results),
            absorbed={attention: ("rope", "attention")},
            anchor_parts=rope.spec.parts,
        )


def _equal_norms(q: RopeMatch, k: RopeMatch) -> tuple[HeadNorm, HeadNorm] | None:
    first, second = recognize_head_norm(q.x), recognize_head_norm(k.x)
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

    def region(spec: RopeSpec, more: tuple[Node, ...], results: dict[Node, str]) -> Region:
        operands = (*heads, *weights, q.cos, q.sin, *more)
        given = [node for node in operands if node is not None]
        refusal = used_outside(given, results)[1] or cycle_through(more[:2], [q.out])
        transposed = heads if norms and norms[0].tokens_first else ()
        return Region(spec, operands, results, tuple(filter(None, weights)), refusal, transposed=transposed)

    if writes:
        keys, values = writes
        results = {q.out: "q", keys.out: "k_cache", values.out: "v_cache"}
        yield region(RopeCacheSpec(norm), (values.values, keys.positions, keys.cache, values.cache), results)
    yield region(RopeSpec(norm), (), {q.out: "q", k.out: "k"})
