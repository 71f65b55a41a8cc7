"""The fused ops as plain functions, for CPU and GPU, eager or compiled. For inference."""

from fusewright.ops.all_reduce.op import ALL_REDUCE, all_reduce_rms_norm, connect
from fusewright.ops.attn.op import ATTN, LATENT_ATTN, ROPE_ATTN, attention
from fusewright.ops.conv.op import CAUSAL_CONV
from fusewright.ops.experts.op import EXPERTS, moe
from fusewright.ops.gated_norm.op import GATED_NORM
from fusewright.ops.gemm.op import GEMM, NORM_GEMM, linear
from fusewright.ops.packed.op import PACKED_GEMM
from fusewright.ops.paged_attn.op import PAGED_ATTN, paged_attention
from fusewright.ops.rotary.op import ROPE, ROPE_CACHE, rope
from fusewright.ops.router.op import ROUTER, route
from fusewright.ops.row.op import ROW, RowOutputs, geglu, quantize, rms_norm, swiglu
from fusewright.ops.row.quant import Quant
from fusewright.ops.sample.op import SAMPLE
from fusewright.ops.scan.op import RECURRENCE

__all__ = [
    "OPS",
    "Quant",
    "RowOutputs",
    "all_reduce_rms_norm",
    "attention",
    "connect",
    "geglu",
    "linear",
    "moe",
    "paged_attention",
    "quantize",
    "rms_norm",
    "rope",
    "route",
    "swiglu",
]

_ALL = (
    ROW,
    ALL_REDUCE,
    GEMM,
    NORM_GEMM,
    PACKED_GEMM,
    ROPE,
    ROPE_CACHE,
    ATTN,
    ROPE_ATTN,
    LATENT_ATTN,
    PAGED_ATTN,
    ROUTER,
    EXPERTS,
    CAUSAL_CONV,
    RECURRENCE,
    GATED_NORM,
    SAMPLE,
)
OPS = {op.spec.op: op for op in _ALL}
