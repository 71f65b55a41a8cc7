"""The pass as Inductor sees it, and the report that outlives a compile-cache hit."""

import json
from collections.abc import Iterator
from typing import Any

from torch.fx import Graph

from fusewright.compat.inductor import CacheRemarks, CustomGraphPass
from fusewright.compiler.fingerprint import fingerprint
from fusewright.compiler.graph.nodes import is_tensor, value
from fusewright.compiler.pipeline import fuse
from fusewright.compiler.select import Selector
from fusewright.config import SWITCHES, ConfigLike, as_config
from fusewright.reporting.journal import Journal
from fusewright.reporting.report import Report, require_fused
from fusewright.reporting.site import Code, Reason, Site
from fusewright.target import default_device, detect_target


class FusionPass(CustomGraphPass):
    """For hosts that own the Inductor configuration: install it as `post_grad_custom_pre_pass`.

    A graph that fails `config.require` raises and is never cached, so a cache hit has met it.
    """

    def __init__(self, config: ConfigLike = None, *, never_run: bool = False) -> None:
        self.config = as_config(config)
        self.journal = Journal()
        self._selector = Selector(self.config, never_run=never_run)
        self._remarks = CacheRemarks()
        self._target: str | None = None
        self._graphs_seen = 0

    def __call__(self, graph: Graph) -> None:
        sites = fuse(graph, self.config, self._selector)
        targets = [detect_target(value(node).device) for node in graph.nodes if is_tensor(node)]
        target = max(targets, key=lambda candidate: candidate.is_gpu).name if targets else None
        self._graphs_seen += 1
        self._remarks.leave(
            self.uuid(), json.dumps({"target": target, "sites": [s.to_dict() for s in sites]})
        )
        require_fused(sites, self.config.require)

    def uuid(self) -> str:
        return fingerprint(self.config)

    def __deepcopy__(self, memo: Any) -> "FusionPass":
        """Inductor copies its configuration, and the report must stay with the object that the user holds."""
        return self

    @property
    def report(self) -> Report:
        """Every graph compiled with this configuration since the pass was made, cache hits included."""
        self.collect("graph")
        return self.collected_report()

    def skip_remarks(self) -> None:
        """Leave out whatever others have compiled so far with an equal configuration."""
        self._remarks = CacheRemarks()

    def collect(self, name: str) -> None:
        """Move the graphs compiled or replayed since the last call into the journal, under `name`."""
        for text in self._remarks.take(self.uuid()):
            remark = json.loads(text)
            if self._target in (None, "cpu"):
                self._target = remark["target"]
            self.journal.add_graph(name, map(Site.from_dict, remark["sites"]), cached=self._graphs_seen == 0)
            self._graphs_seen = max(self._graphs_seen - 1, 0)

    def collected_report(self) -> Report:
        target = self.config.target or self._target or detect_target(default_device()).name
        return self.journal.report(target, self.config.to_dict(), self._idle_switches())

    def _idle_switches(self) -> Iterator[Reason]:
        """A fusion that was asked for by name must not look active when it matched nothing."""
        found = [
            {*site.parts, *(dropped.part for dropped in site.dropped_parts)} for site in self.journal.sites
        ]
        for switch, facts in SWITCHES.items():
            wanted = [set(part.split("|")) for part in facts["parts"]]
            asked = getattr(self.config, switch) and wanted and self.journal.graphs
            if asked and not any(all(parts & choices for choices in wanted) for parts in found):
                yield Reason(Code.NO_MATCH, f"{switch} is on, but no site holds {' + '.join(facts['parts'])}")
