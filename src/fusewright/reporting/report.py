"""The report and its stored format."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from fusewright.errors import FusionError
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

    def to_dict(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "target": self.target,
            "config": self.config,
            "sites": [site.to_dict() for site in self.sites],
            "graphs": [asdict(graph) for graph in self.graphs],
            "notes": [asdict(note) for note in self.notes],
        }

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2)

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        version = data.get("format") if isinstance(data, dict) else None
        if version != FORMAT:
            raise ValueError(f"this release reads reports of format {FORMAT}, but the format is {version!r}")
        try:
            return cls(
                data["target"],
                data["config"],
                [Site.from_dict(site) for site in data["sites"]],
                [GraphEntry(**graph) for graph in data.get("graphs", ())],
                [Reason(**note) for note in data.get("notes", ())],
            )
        except (KeyError, TypeError) as error:
            raise ValueError(f"the report is damaged: missing or unexpected field {error}") from error

    def require(self, *parts: str) -> None:
        """Raise `FusionError` unless each part was found, and fused wherever it was found."""
        require_fused(self.sites, parts)
        require_found(self.sites, parts)

    def __str__(self) -> str:
        heading = f"Fusewright on {self.target}, level {self.config.get('level')}"
        return render(heading, self.sites, {graph.name: graph.cached for graph in self.graphs}, self.notes)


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
