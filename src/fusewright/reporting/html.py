"""The report as one page that loads nothing. Equal layers are drawn once, as their regions."""

import re
from collections import defaultdict
from dataclasses import dataclass
from importlib import resources

import jinja2

from fusewright.reporting import text
from fusewright.reporting.report import Report
from fusewright.reporting.site import Site

_LAYER = re.compile(r"^(?:(.*?)\.)??(\d+)(?:\.|$)")


@dataclass(frozen=True)
class _Layer:
    title: str
    prefix: str  # of its sites' modules
    regions: list[list[Site]]  # each is the sites that one op serves


def render_page(report: Report) -> str:
    graphs: dict[str, list[Site]] = defaultdict(list)
    for site in report.sites:
        graphs[site.graph].append(site)
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    template = environment.from_string((resources.files(__package__) / "page.html").read_text("utf-8"))
    drawn = [(name, sites, _layers(sites)) for name, sites in graphs.items()]
    drawn.sort(key=lambda graph: graph[0] == "prepare")
    return template.render(report=report, graphs=drawn, totals=text.totals, savings=text.savings)


def _layers(sites: list[Site]) -> list[_Layer]:
    regions: dict[str, list[Site]] = defaultdict(list)
    for site in sites:
        regions[site.region or site.id].append(site)
    numbered: dict[tuple[str, int], list[list[Site]]] = defaultdict(list)
    rest: list[list[Site]] = []
    for region in sorted(regions.values(), key=lambda region: min(site.position for site in region)):
        found = _LAYER.match(region[0].module or "")
        (numbered[found[1] or "", int(found[2])] if found else rest).append(region)
    alike: dict[object, list[tuple[str, int]]] = defaultdict(list)
    for key in sorted(numbered):
        look = [[(text.any_layer(s), s.parts, s.provider, text.outcome(s)) for s in r] for r in numbered[key]]
        alike[key[0], repr(look)].append(key)
    layers = []
    for keys in alike.values():
        path, first = keys[0]
        title = f"{path} {_ranges([number for _, number in keys])}"
        layers.append(_Layer(title, f"{path}.{first}.".lstrip("."), numbered[keys[0]]))
    return layers + [_Layer("outside the layers" if layers else "all", "", rest)] * bool(rest)


def _ranges(numbers: list[int]) -> str:
    starts = [number for number in numbers if number - 1 not in numbers]
    ends = [number for number in numbers if number + 1 not in numbers]
    return ", ".join(f"{a}" if a == b else f"{a} to {b}" for a, b in zip(starts, ends, strict=True))
