"""Collects the sites of each compiled graph, and gives them their names."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from fusewright.reporting.report import GraphEntry, Report
from fusewright.reporting.site import Reason, Site


class Journal:
    def __init__(self) -> None:
        self.sites: list[Site] = []
        self.graphs: list[GraphEntry] = []
        self.notes: list[Reason] = []
        self._uses: Counter[str] = Counter()

    def add_graph(self, name: str, sites: Iterable[Site], *, cached: bool = False) -> None:
        """Each site's `id` arrives as its scope: a module's path, or failing that a function's name."""
        self._uses[name] += 1
        name = name if self._uses[name] == 1 else f"{name}.{self._uses[name]}"
        self.graphs.append(GraphEntry(name, cached))
        taken: Counter[str] = Counter()
        latest: dict[str, str] = {}  # a region's first site comes just before its others
        for site in sites:
            full, region = f"{name}/{site.id}/{taken[site.id]}", site.region and latest[site.region]
            self.sites.append(replace(site, id=full, graph=name, region=region))
            taken[site.id] += 1
            if not region:
                latest[site.id] = full

    def add_note(self, note: Reason) -> None:
        if note not in self.notes:
            self.notes.append(note)

    def report(self, target: str, config: dict[str, Any], more_notes: Iterable[Reason] = ()) -> Report:
        return Report(target, config, list(self.sites), list(self.graphs), [*self.notes, *more_notes])
