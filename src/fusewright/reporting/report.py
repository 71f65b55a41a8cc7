"""The report and its stored format."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from fusewright.errors import FusionError
from fusewright.files import PathLike, write_atomically
from fusewright.reporting.site import Reason, Site
from fusewright.reporting.text import render

FORMAT = 1


@dataclass(frozen=True)
class GraphEntry:
    name: str
    cached: bool = False  # replayed from the compile cache, so line numbers may be old


@dataclass(frozen=True)
class Report:
    target: str
    config: dict[str, Any]
    sites: list[Site] = field(default_factory=list)
    graphs: list[GraphEntry] = field(default_factory=list)
    notes: list[Reason] = field(default_factory=list)
    subject: dict[str, Any] = field(default_factory=dict)  # what was explained, and with which options

    def to_dict(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "target": self.target,
            "config": self.config,
            "sites": [site.to_dict() for site in self.sites],
            "graphs": [asdict(graph) for graph in self.graphs],
            "notes": [asdict(note) for note in self.notes],
        } | ({"subject": self.subject} if self.subject else {})

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2)

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        version = data.get("format") if isinstance(data, dict) else None
        if type(version) is int and version > FORMAT:
            raise ValueError(f"it has format {version}, but this release reads format {FORMAT}; upgrade")
        if version != FORMAT:
            raise ValueError(f"it is no report of format {FORMAT}, since its format is {version!r}")
        try:
            for name, kind in (("target", str), ("config", dict), ("sites", list), ("subject", dict)):
                if not isinstance(data.get(name, kind()), kind):
                    raise TypeError(f"{name} is no {kind.__name__}")
            return cls(
                data["target"],
                data["config"],
                [Site.from_dict(site) for site in data["sites"]],
                [GraphEntry(**graph) for graph in data.get("graphs", ())],
                [Reason(**note) for note in data.get("notes", ())],
                data.get("subject", {}),
            )
        except KeyError as error:
            raise ValueError(f"the report is damaged: the field {error} is missing") from error
        except TypeError as error:
            raise ValueError(f"the report is damaged: {error}") from error

    def require(self, *parts: str) -> None:
        """Raise `FusionError` unless each part was found, and fused wherever it was found."""
        require_fused(self.sites, parts)
        require_found(self.sites, parts)

    @property
    def heading(self) -> str:
        return f"Fusewright on {self.target}, level {self.config.get('level')}"

    def __str__(self) -> str:
        cached = {graph.name: graph.cached for graph in self.graphs}
        return render(self.heading, self.sites, cached, self.notes)


def require_fused(sites: list[Site], parts: Iterable[str]) -> None:
    for part in parts:
        missed = [(site, reason) for site in sites if (reason := site.why_unfused(part))]
        if missed:
            site, reason = missed[0]
            where = site.module or site.source or "an unnamed site"
            raise FusionError(
                f"{part!r} is required but was not fused at {len(missed)} site(s), first at {where}: {reason}"
            )


def require_found(sites: list[Site], parts: Iterable[str]) -> None:
    for part in parts:
        if not any(part in site.parts or site.why_unfused(part) for site in sites):
            raise FusionError(f"{part!r} is required but none was found in the compiled code")


def save_report(report: Report, path: PathLike) -> None:
    write_atomically(path, report.to_json() + "\n")
