"""A failed check as a small script, with its inputs in a file beside it."""

import io
import sys
from collections.abc import Callable
from dataclasses import astuple
from pathlib import Path
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate

from fusewright.compat.distributed import is_all_reduce, named_group
from fusewright.compat.fake import plain_fake_mode
from fusewright.compat.fake_ranks import fake_ranks
from fusewright.compiler.check.judge import Criteria, fault_in
from fusewright.files import PathLike, fresh_path, write_atomically
from fusewright.graph.listing import Verbatim, arguments
from fusewright.graph.nodes import is_tensor, value
from fusewright.graph.subgraph import Builder, size_hint
from fusewright.ops.inputs import CheckCase, Rows, traced_shape
from fusewright.providers.base import Provider

_FORMAT = 1
_SCRIPT = '''\
"""Runs a failed check again. Exits with 1 while the replacement is wrong."""

import operator
from math import inf, nan

import torch
from torch import device

from fusewright.compiler.check.reproduce import reproduce

{provider}


{original}


{replacement}


reproduce(original, replacement, __file__)
'''


def write_script(
    folder: PathLike,
    provider: Provider,
    original: Graph,
    replacement: Graph,
    case: CheckCase,
    criteria: Criteria,
) -> Path:
    path, home = fresh_path(folder, "failed_check", ".py"), type(provider).__module__
    groups: list[Any] = [node.args[2] for node in original.nodes if is_all_reduce(node)]
    stored = {
        "format": _FORMAT,
        "traced": [_layout(node) for node in original.find_nodes(op="placeholder")],
        "case": (case.inputs, case.seed, case.rows and astuple(case.rows), case.rehearsal),
        "criteria": astuple(criteria),
        "group": (named_group(groups[0]).size(), groups[0]) if groups else (1, None),
    }
    torch.save(stored, data := io.BytesIO())
    write_atomically(path.with_suffix(".pt"), data.getvalue())
    defines = f"the op of provider {provider.name!r}"
    script = _SCRIPT.format(
        provider=f"# Import what defines {defines}." if home == "__main__" else f"import {home}  # {defines}",
        original=_function("original", original),
        replacement=_function("replacement", replacement),
    )
    write_atomically(path, script)
    return path


def _layout(node: Node) -> Any:
    fake = value(node)
    if not is_tensor(node):
        return size_hint(fake)
    return traced_shape(node), [size_hint(stride) for stride in fake.stride()], fake.dtype, fake.device


def _function(name: str, graph: Graph) -> str:
    inputs = ", ".join(node.name for node in graph.find_nodes(op="placeholder"))
    lines = [f"def {name}(call, {inputs}):"]
    for node in graph.nodes:
        given = arguments(*map_aggregate((node.args, node.kwargs), _as_pattern))
        if node.op == "call_function":
            lines.append(f"    {node.name} = call({_as_pattern(node.target)}, {given})")
        elif node.op == "output":
            lines.append(f"    return {given}")
    return "\n".join(lines)


def _as_pattern(item: Any) -> Any:
    if isinstance(item, Node):
        return Verbatim(item.name)
    if hasattr(item, "namespace"):
        return Verbatim(f"torch.ops.{item.namespace}.{item.__name__}")
    return Verbatim(f"{item.__module__.lstrip('_')}.{item.__name__}") if callable(item) else item


@torch.no_grad()
def reproduce(original: Callable[..., Any], replacement: Callable[..., Any], script: str) -> None:
    stored = torch.load(data := Path(script).with_suffix(".pt"), weights_only=True)
    if stored["format"] != _FORMAT:
        sys.exit(f"{data} has format {stored['format']}, but this release reads format {_FORMAT}")
    inputs, seed, rows, rehearsal = stored["case"]
    with fake_ranks(*stored["group"]):
        graphs = _graph(replacement, stored["traced"]), _graph(original, stored["traced"])
        fault = fault_in(
            *graphs, CheckCase(inputs, seed, rows and Rows(*rows), rehearsal), Criteria(*stored["criteria"])
        )
    print(fault or "The replacement passes.")
    sys.exit(bool(fault))


def _graph(function: Callable[..., Any], traced: list[Any]) -> Graph:
    nodes = [Graph().placeholder("input") for _ in traced]
    with plain_fake_mode():
        for node, layout in zip(nodes, traced, strict=True):
            is_size = isinstance(layout, int)
            node.meta["val"] = (
                layout if is_size else torch.empty_strided(*layout[:2], dtype=layout[2], device=layout[3])
            )
    builder = Builder(nodes)
    return builder.finish(function(builder.call, *builder.copies.values()))
