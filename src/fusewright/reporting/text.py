"""The text view of a report, in which equal layers share a line."""

import re
from collections import Counter
from collections.abc import Iterator

from fusewright.reporting.site import Reason, Site

_LAYER_NUMBER = re.compile(r"(?<=\.)\d+(?=\.|$)|^\d+(?=\.|$)")
_PER_PROJECTION = ("linear", "merge", "fp8")
_NODE_NUMBER = re.compile(r"(%[a-z_]+?)(_\d+)+\b")


def render(heading: str, sites: list[Site], cached_by_graph: dict[str, bool], notes: list[Reason]) -> str:
    counts = Counter(site.status for site in sites)
    totals = ", ".join(f"{counts[status]} {status}" for status in ("fused", "delegated", "declined"))
    lines = [f"{heading}: {totals}"]
    blocks: dict[tuple[str, ...], list[str]] = {}  # graphs that read the same are shown once
    for graph in dict.fromkeys([*(site.graph for site in sites), *cached_by_graph]):
        own = [site for site in sites if site.graph == graph]
        name = f"{graph} (from the compile cache)" if cached_by_graph.get(graph) else graph
        blocks.setdefault(tuple(_graph_lines(own)) if own else ("  no sites",), []).append(name)
    for block, names in blocks.items():
        lines += [", ".join(names) + (", each" if len(names) > 1 else ""), *block]
    lines.extend(f"note: {note}" for note in notes)
    return "\n".join(lines)


def _graph_lines(sites: list[Site]) -> Iterator[str]:
    """Sites with the same outcome stand together, above that outcome's reasons."""
    outcomes: dict[tuple[str, ...], list[Site]] = {}
    for site in sites:
        key = (site.status, *(_NODE_NUMBER.sub(r"\1", line) for line in _reasons(site)))
        outcomes.setdefault(key, []).append(site)
    width = max(len(" + ".join(site.parts)) for site in sites)
    for alike in outcomes.values():
        layers: dict[tuple[object, ...], list[Site]] = {}
        for site in alike:
            layers.setdefault((site.parts, site.provider, site.check, _family(site)), []).append(site)
        for group in layers.values():
            site = group[0]
            place = _places(group)
            how = f"  ({site.provider}, check {site.check})" if site.provider else ""
            yield f"  {len(group):>3} x {site.status:<9}  {' + '.join(site.parts):<{width}}  {place}{how}"
        yield from (f"        {line}" for line in _reasons(alike[0]))


def _place(site: Site) -> str:
    return site.module or site.source or ""


def _any_layer(site: Site) -> str:
    return _LAYER_NUMBER.sub("*", _place(site))


def _family(site: Site) -> str:
    """The projections of one module share a line."""
    return _any_layer(site).rpartition(".")[0] if site.parts[0] in _PER_PROJECTION else _any_layer(site)


def _places(group: list[Site]) -> str:
    if len(group) == 1:
        return _place(group[0])
    names = dict.fromkeys(_any_layer(site).removeprefix(_family(site)).lstrip(".") for site in group)
    return (
        _any_layer(group[0]) if len(names) == 1 else f"{_family(group[0])}.{{{','.join(names)}}}".lstrip(".")
    )


def _reasons(site: Site) -> Iterator[str]:
    if site.reason:
        yield f"why: {site.reason}"
    for dropped in site.dropped_parts:
        yield f"without {dropped.part}: {dropped.reason}"
    for rejected in site.rejected_providers:
        yield f"not {rejected.provider}: {rejected.reason}"
