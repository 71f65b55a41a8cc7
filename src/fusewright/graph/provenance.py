"""Where in the user's code a node came from."""

import re
from collections.abc import Iterable
from pathlib import Path

from torch.fx import Node

from fusewright.compat.dynamo import is_users_file

_FRAME = re.compile(r'File "(.+?)", line (\d+), in (\S+)')
_DECORATORS = re.compile(r"/transformers/utils/|/kernels/(_internals/)?layer/")
_ROOT = re.compile(r"^(getattr\()*[LG]\[.*?\](\[0\](?=\.__self__))?")
_GLOBAL = re.compile(r"(getattr\()*G\[")
_CONTAINER = re.compile(
    r"\._modules|\.\w+\.args\[0\]|\.?_orig_mod|\.__self__|\[slice\(.*?\)\]|\.slice\(.*?\)"
)
_NAME = re.compile(r"\w+")


def module_path(nodes: Iterable[Node]) -> str | None:
    """The innermost module of the first node that has one. Decompositions lose it on about half."""
    for node in nodes:
        if stack := node.meta.get("nn_module_stack"):
            sources = [source for source, _ in stack.values()]
            # `kernels` makes a function a global module, which all layers share.
            source = next((own for own in reversed(sources) if not _GLOBAL.match(own)), sources[-1])
            return ".".join(_NAME.findall(_CONTAINER.sub("", _ROOT.sub("", source)))) or None
    return None


def calling_frame(node: Node, *, innermost: bool = False) -> tuple[str, str] | None:
    """`file:line` and the function's name. Every norm shares its own line, so its caller's says more."""
    traced = _FRAME.findall(node.meta.get("stack_trace") or "")
    frames = [frame for frame in traced if not _DECORATORS.search(Path(frame[0]).as_posix())]
    own = [frame for frame in frames if is_users_file(frame[0])]
    if not own:
        return None
    path, line, function = own[-2] if len(own) > 1 and own[-1] == frames[-1] and not innermost else own[-1]
    return f"{Path(path).name}:{line}", re.sub(r"^torch_dynamo_resume_in_|_at_\d+$", "", function)
