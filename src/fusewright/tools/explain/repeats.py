"""Finds the layers of a weightless model that repeat, so that only a few need to be traced.

Layers are alike if they run the same ops on the same shapes. A fusion may span two layers, so each pair of
neighbors that the model has is traced. A layer takes the sites of its last part from a layer with the same
successor, and its other sites from one with the same predecessor.
"""

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from fusewright.compat.dispatch import tree_map
from fusewright.compat.fake import Weightless
from fusewright.reporting.site import Code, Reason, Site


@dataclass(frozen=True)
class Repeats:
    path: str = ""  # of the list of layers
    stand_ins: dict[int, int] = field(default_factory=dict)  # for each layer, the one that is traced for it
    closers: dict[int, int] = field(default_factory=dict)  # the same, for its last part
    last_parts: dict[int, str] = field(default_factory=dict)  # the path of the child that runs last

    def notes(self) -> Iterator[Reason]:
        if self.stand_ins:
            traced = sorted(set(self.stand_ins.values()))
            message = f"layers {traced} stand for the others, which run the same ops; --all-layers traces all"
            yield Reason(Code.ASSUMED, message)

    def spread(self, sites: list[Site]) -> list[Site]:
        """`sites`, with those of each traced layer repeated for the layers that it stands for."""
        if not self.stand_ins:
            return sites
        return [copy for site in sites for copy in self._copies(site)]

    def _copies(self, site: Site) -> Iterator[Site]:
        found = re.match(rf"{re.escape(self.path)}\.(\d+)\b", site.module or "")
        if site.graph == "prepare" or not found:
            yield site
            return
        is_last = f"{site.module}.".startswith(f"{self.last_parts.get(int(found[1]))}.")
        for layer, traced in (self.closers if is_last else self.stand_ins).items():
            if traced == int(found[1]):
                new = f"{self.path}.{layer}"
                yield replace(
                    site,
                    id=site.id.replace(found[0], new, 1),
                    module=found.string.replace(found[0], new, 1),
                    region=site.region and site.region.replace(found[0], new, 1),
                )


def skip_repeats(model: Any, mode: Weightless, run: Callable[[], Any]) -> Repeats:
    """Make the repeated layers pass their input on. `run` calls the model as it will be traced."""
    count = getattr(model.config.get_text_config(), "num_hidden_layers", 0)
    lists = [(n, m) for n, m in model.named_modules() if isinstance(m, nn.ModuleList) and len(m) == count]
    if count < 3 or not lists:
        return Repeats()
    path, layers = lists[0]
    with _last_children(path, layers) as last_parts:
        kinds = _kinds(model, layers, mode, run)
    traced = _covering(kinds)
    skipped = [layer for index, layer in enumerate(layers) if index not in traced]
    if not skipped:
        return Repeats()
    for layer in skipped:
        vars(layer)["forward"] = lambda hidden_states, *_, **__: hidden_states
    try:
        run()
    except Exception:  # a later layer needs more from a skipped one than its output
        for layer in skipped:
            del layer.forward
        return Repeats()
    for layer in skipped:
        vars(layer)["forward"] = functools.partial(_untraced, layer)
    pairs = {(kinds[one], kinds[two]): (one, two) for one, two in reversed(list(itertools.pairwise(traced)))}
    stand_ins = {i: i if i in traced else pairs[kinds[i - 1], kinds[i]][1] for i in range(count)}
    closers = {i: pairs[kinds[i], kinds[i + 1]][0] if i + 1 < count else i for i in range(count)}
    return Repeats(path, stand_ins, closers, last_parts)


@contextlib.contextmanager
def _last_children(path: str, layers: nn.ModuleList) -> Iterator[dict[int, str]]:
    last: dict[int, str] = {}

    def note(index: int, name: str, *_: Any) -> None:
        last[index] = f"{path}.{index}.{name}"

    with contextlib.ExitStack() as hooks:
        for index, layer in enumerate(layers):
            for name, child in layer.named_children():
                hooks.enter_context(child.register_forward_hook(functools.partial(note, index, name)))
        yield last


def _untraced(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """An eager run still needs every layer, since it shows what the cache must hold."""
    return args[0] if torch.compiler.is_compiling() else type(layer).forward(layer, *args, **kwargs)


def _kinds(model: Any, layers: nn.ModuleList, mode: Weightless, run: Callable[[], Any]) -> list[int]:
    """A number for each layer, which equal layers share."""
    settings = [item for item in vars(model.config.get_text_config()).values() if isinstance(item, list)]
    logs: dict[nn.Module, list[Hashable]] = {
        layer: [
            repr([item[index] for item in settings if len(item) == len(layers)]),
            repr([(name, _outline(weight)) for name, weight in layer.named_parameters()]),
            index if "forward" in vars(layer) else None,
        ]
        for index, layer in enumerate(layers)
    }

    def enter(layer: nn.Module, _: Any) -> None:
        mode.observer = lambda *call: logs[layer].append(repr(tree_map(_outline, call)))

    def leave(layer: nn.Module, args: Any, output: Any) -> None:
        mode.observer = None
        if not args or not isinstance(output, Tensor) or _outline(output) != _outline(args[0]):
            logs[layer].append(layer)  # it cannot be skipped, so it equals no other

    with contextlib.ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(enter))
            hooks.enter_context(layer.register_forward_hook(leave))
        run()
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(tuple(logs[layer]), len(numbers)) for layer in layers]


def _outline(item: Any) -> Any:
    return (item.dtype, tuple(item.shape)) if isinstance(item, Tensor) else item


def _covering(kinds: Sequence[int]) -> list[int]:
    """A short run of layers, from the first to the last, that has the same pairs of neighbors."""
    kept, pairs = list(range(len(kinds))), set(itertools.pairwise(kinds))
    for span in range(1, len(kinds) // 2 + 1):
        for start in reversed(range(1, len(kept))):
            shorter = kept[:start] + kept[start + span :]
            if start + span < len(kept) and set(itertools.pairwise(kinds[i] for i in shorter)) == pairs:
                kept = shorter
    return kept
