"""The text view of a report, in which equal layers share a line."""

import re
from collections import Counter
from collections.abc import Iterator

from fusewright.reporting.site import Reason, Site

_LAYER_NUMBER = re.compile(r"(?<=\.)\d+(?=\.|$)|^\d+(?=\.|$)")
_UNITS = ((10**9, "GB"), (10**6, "MB"), (10**3, "kB"))
_PER_PROJECTION = ("linear", "merge", "fp8", "int4", "int8", "mxfp4", "nvfp4")
_NODE_NUMBER = re.compile(r"(%[a-z_]+?)(_\d+)+\b")


def render(heading: str, sites: list[Site], cached_by_graph: dict[str, bool], notes: list[Reason]) -> str:
    lines = [f"{heading}: {totals(sites)}"]
    blocks: dict[tuple[str, ...], list[str]] = {}  # graphs that read the same are shown once
    for graph in dict.fromkeys([*(site.graph for site in sites), *cached_by_graph]):
        own = [site for site in sites if site.graph == graph]
        name = f"{graph} (from the compile cache)" if cached_by_graph.get(graph) else graph
        blocks.setdefault(tuple(_graph_lines(own)) if own else ("  no sites",), []).append(name)
    for block, names in blocks.items():
        lines += [", ".join(names) + (", each" if len(names) > 1 else ""), *block]
    for note in notes:
        lines += [f"note: {note}", *([f"      remedy: {note.remedy}"] if note.remedy else [])]
    return "\n".join(lines)


def totals(sites: list[Site]) -> str:
    counts = Counter(site.status for site in sites)
    return ", ".join(f"{counts[status]} {status}" for status in ("fused", "delegated", "declined"))


def savings(sites: list[Site]) -> str:
    """Empty where nothing is saved, or nothing is known."""
    launches = sum(site.saved.launches for site in sites if site.saved)
    size = sum(site.saved.bytes for site in sites if site.saved)
    unit, name = next(((unit, name) for unit, name in _UNITS if abs(size) >= unit), (1, "B"))
    return f"saves {launches} launch{'es' * (launches != 1)}, {size / unit:.3g} {name}" * bool(
        launches or size
    )


def outcome(site: Site) -> tuple[str, ...]:
    """Equal for sites that fared alike for the same reasons, whatever their nodes are called."""
    return site.status, *map(without_node_numbers, _reasons(site))


def without_node_numbers(message: str) -> str:
    return _NODE_NUMBER.sub(r"\1", message)


def _graph_lines(sites: list[Site]) -> Iterator[str]:
    """Sites with the same outcome stand together, above that outcome's reasons."""
    outcomes: dict[tuple[str, ...], list[Site]] = {}
    for site in sites:
        outcomes.setdefault(outcome(site), []).append(site)
    width = max(len(" + ".join(site.parts)) for site in sites)
    for alike in outcomes.values():
        layers: dict[tuple[object, ...], list[Site]] = {}
        for site in alike:
            layers.setdefault((site.parts, site.provider, site.check, _family(site)), []).append(site)
        for group in layers.values():
            site = group[0]
            how = f"({site.provider}, check {site.check})" if site.provider else ""
            facts = "  ".join(
                filter(None, (_places(group), how, site.module and site.source, savings(group)))
            )
            yield f"  {len(group):>3} x {site.status:<9}  {' + '.join(site.parts):<{width}}  {facts}"
        yield from (f"        {line}" for line in _reasons(alike[0]))
    if saved := savings(sites):
        yield f"  In all it {saved}, against one kernel for each traced op."


def _place(site: Site) -> str:
    return site.module or site.source or ""


def any_layer(site: Site) -> str:
    return _LAYER_NUMBER.sub("*", _place(site))


def _family(site: Site) -> str:
    """The projections of one module share a line."""
    return any_layer(site).rpartition(".")[0] if site.parts[0] in _PER_PROJECTION else any_layer(site)


def _places(group: list[Site]) -> str:
    if len(group) == 1:
        return _place(group[0])
    names = dict.fromkeys(any_layer(site).removeprefix(_family(site)).lstrip(".") for site in group)
    return (
        any_layer(group[0]) if len(names) == 1 else f"{_family(group[0])}.{{{','.join(names)}}}".lstrip(".")
    )


def _reasons(site: Site) -> Iterator[str]:
    yield from (f"{label}: {reason}" for label, reason in site.reasons())
    remedies = dict.fromkeys(reason.remedy for _, reason in site.reasons() if reason.remedy)
    yield from (f"remedy: {remedy}" for remedy in remedies)
