"""Finds vLLM's GEMMs that quantize their input themselves, where no pass can fuse that."""

from torch.fx import Graph, Node

from fusewright.compiler.pipeline import located
from fusewright.dtypes import is_fp8
from fusewright.graph.nodes import is_tensor, same_size, shape, value
from fusewright.integrations.vllm.call import name_of
from fusewright.reporting.site import Code, Reason, Site


def opaque_quantizers(graph: Graph) -> list[Site]:
    return [located(_site(node), node) for node in graph.nodes if _quantizes(node)]


def _quantizes(node: Node) -> bool:
    """It takes 16-bit rows, and as its one FP8 matrix a weight of their width."""
    if node.op != "call_function" or not name_of(node).startswith("vllm."):
        return False
    matrices = [source for source in node.all_input_nodes if is_tensor(source) and len(shape(source)) == 2]
    codes = [source for source in matrices if is_fp8(value(source).dtype)]
    rows = [source for source in matrices if value(source).dtype.itemsize == 2]
    return len(codes) == 1 and any(same_size(shape(x)[1], shape(codes[0])[1]) for x in rows)


def _site(node: Node) -> Site:
    why = f"{name_of(node)} quantizes inside itself; with kernels=fp8_linear the quantizer is in the graph"
    return Site(status="declined", parts=("quant",), reason=Reason(Code.UNSUPPORTED, why))
