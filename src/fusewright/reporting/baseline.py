"""A stored report as a baseline: reading it, writing it, and what has been lost since."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from fusewright.errors import ConfigError
from fusewright.files import PathLike, json_object, read_text, write_atomically
from fusewright.reporting.report import Report
from fusewright.reporting.site import Code, Reason, Site
from fusewright.reporting.text import any_layer, without_node_numbers

_NOT_FOUND = "that pattern is no longer found there; --dump shows the graph"


def read_baseline(path: PathLike) -> Report:
    if not Path(path).expanduser().exists():
        raise ConfigError(f"there is no baseline at {path}; --update writes one")
    data = json_object(read_text(path, "baseline"), f"the baseline {path}")
    try:
        report = Report.from_dict(data)
        if not _guards_anything(report):
            raise ValueError("it holds no fused site")
    except ValueError as error:
        raise ConfigError(f"cannot use {path} as a baseline: {error}") from None
    return report


def _guards_anything(report: Report) -> bool:
    return any(site.status == "fused" and site.graph != "prepare" for site in report.sites)


def write_baseline(report: Report, path: PathLike) -> None:
    """One site to a line, for short diffs."""
    if not _guards_anything(report):
        raise ConfigError(
            f"nothing fuses on {report.target}, so a baseline would guard nothing; give a target"
        )
    data = report.to_dict()
    sites = ",\n".join(json.dumps(site, ensure_ascii=False) for site in data.pop("sites"))
    write_atomically(path, f'{json.dumps(data, ensure_ascii=False)[:-1]}, "sites": [\n{sites}\n]}}\n')


@dataclass(frozen=True)
class Loss:
    before: Site
    now: Site | None
    what: str
    causes: tuple[str, ...]


def losses(baseline: Report, report: Report) -> list[Loss]:
    """The sites that were fused, and have lost a part or their provider."""
    pairs = list(_paired(baseline.sites, report.sites))
    grown = [(old, now) for old, now in pairs if now and _fused(old)]
    growth = Counter(
        (_phase(now), part) for old, now in grown for part in _fused(now) if part not in old.parts
    )
    found = []
    for old, now in pairs:
        lost = [part for part in _fused(old) if now is None or part not in _fused(now)]
        taken = Counter((_phase(old), part) for part in lost)
        if now is None and taken <= growth:  # a larger site does its work now
            growth -= taken
        elif lost:
            causes = _causes(old, now, lost, report) or _switched_off(baseline, report) or [_NOT_FOUND]
            found.append(Loss(old, now, " + ".join(lost), tuple(causes)))
        elif now and _fused(old) and now.provider != old.provider:
            passed_over = [item.reason for item in now.rejected_providers if item.provider == old.provider]
            causes = _explained(passed_over) or [f"{now.provider} is chosen before it, or it is not listed"]
            found.append(Loss(old, now, f"its provider {old.provider}", tuple(causes)))
    return found


def _fused(site: Site) -> tuple[str, ...]:
    return site.parts if site.status == "fused" else ()


def _phase(site: Site) -> str:
    """A graph break makes `decode.2` of the second half of `decode`."""
    return site.graph.partition(".")[0]


def _paired(before: list[Site], after: list[Site]) -> Iterator[tuple[Site, Site | None]]:
    """Within a module by their parts, since a site's number there shifts when another comes or goes."""
    places: dict[tuple[str, str], tuple[list[Site], list[Site]]] = defaultdict(lambda: ([], []))
    for side, sites in enumerate((before, after)):
        for site in sites:
            places[_phase(site), site.id.partition("/")[2].rpartition("/")[0]][side].append(site)
    for olds, news in places.values():
        ranked = sorted(
            (-_likeness(old, new), i, j)
            for i, old in enumerate(olds)
            for j, new in enumerate(news)
            if set(old.parts) & set(new.parts)
        )
        partners: dict[int, int] = {}
        for _, i, j in ranked:
            if i not in partners and j not in partners.values():
                partners[i] = j
        yield from ((old, news[partners[i]] if i in partners else None) for i, old in enumerate(olds))


def _likeness(old: Site, new: Site) -> float:
    kept = len(set(_fused(old)) & set(_fused(new)))
    return kept + (old.provider == new.provider) / 2 + (old.parts == new.parts) / 4


def _explained(reasons: list[Reason]) -> list[str]:
    return [
        f"{reason}; {reason.remedy}" if reason.remedy else str(reason) for reason in dict.fromkeys(reasons)
    ]


def _causes(old: Site, now: Site | None, lost: list[str], report: Report) -> list[str]:
    if now is not None:
        reasons = [reason for part in lost if (reason := now.why_unfused(part) or now.reason)]
        passed_over = [item.reason for item in now.rejected_providers]
        if causes := _explained(reasons or passed_over) + list(_new_neighbors(old, now)):
            return causes
    hiding = [note for note in report.notes if note.code in (Code.GRAPH_BREAK, Code.SKIPPED, Code.SLOW_PATH)]
    prepared = [s.reason for s in report.sites if (s.graph, s.module) == ("prepare", old.module) and s.reason]
    return _explained(prepared or hiding)


def _switched_off(baseline: Report, report: Report) -> list[str]:
    """A fusion that only joins two sites leaves both fused when it is off, and so no reason."""
    off = [
        name for name, now in report.config.items() if now is False and baseline.config.get(name) is not False
    ]
    return [f"{name} is off, and was not in the baseline" for name in off]


def _new_neighbors(old: Site, now: Site) -> Iterator[str]:
    """Lines may have moved, so they only tell apart neighbors that run the same op."""
    surplus = Counter((n.role, n.op) for n in now.neighbours) - Counter(
        (n.role, n.op) for n in old.neighbours
    )
    for neighbour in now.neighbours if old.neighbours else ():
        if surplus[neighbour.role, neighbour.op] and neighbour not in old.neighbours:
            how = "its input now comes from" if neighbour.role == "input" else "its output is now read by"
            yield f"{how} {neighbour.op}" + (f" at {neighbour.source}" if neighbour.source else "")


def describe(found: list[Loss], path: PathLike) -> str:
    """Equal layers share an entry."""
    groups: dict[tuple[str, ...], list[Loss]] = defaultdict(list)
    for loss in found:
        causes = map(without_node_numbers, loss.causes)
        groups[_phase(loss.before), any_layer(loss.before), loss.what, *causes].append(loss)
    lines = [f"{len(found)} of the sites in {path} lost a fusion:"]
    for first, *others in groups.values():
        source = (first.now or first.before).source
        place = first.before.id + f" and {len(others)} like it" * bool(others) + f" ({source})" * bool(source)
        lines += [f"{place} lost {first.what}", f"    was: {_state(first.before)}"]
        lines += [f"    now: {_state(first.now)}", *(f"    why: {cause}" for cause in first.causes)]
    return "\n".join(lines)


def _state(site: Site | None) -> str:
    if site is None:
        return "no site"
    return f"{site.status} {' + '.join(site.parts)}" + f" ({site.provider})" * bool(site.provider)
