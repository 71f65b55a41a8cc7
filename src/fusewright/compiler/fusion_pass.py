"""The pass as Inductor sees it, and the report that outlives a compile-cache hit."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from typing import Any, Self
from uuid import uuid4

from torch.fx import Graph

from fusewright.compat.inductor import CacheRemarks, CustomGraphPass
from fusewright.compiler.details import Details
from fusewright.compiler.fingerprint import fingerprint
from fusewright.compiler.pipeline import fuse, prune
from fusewright.compiler.select import Selector
from fusewright.config import SWITCHES, ConfigLike, as_config
from fusewright.files import fresh_path, write_atomically
from fusewright.graph.listing import listing
from fusewright.graph.nodes import is_all_reduce_op, is_tensor, value
from fusewright.ops.all_reduce.communicator import fallback_notes
from fusewright.ops.all_reduce.spec import AllReduceSpec
from fusewright.reporting.journal import Journal
from fusewright.reporting.report import Report, require_fused
from fusewright.reporting.site import Code, Reason, Site
from fusewright.target import default_device, detect_target


@dataclass(frozen=True)
class Findings:
    """Of one graph."""

    sites: list[Site]
    groups: list[str]  # the process groups of its fused all-reduces
    target: str | None
    cached: bool

    @classmethod
    def merged(cls, parts: list[Self]) -> Self:
        targets = [part.target for part in parts if part.target]
        return cls(
            [site for part in parts for site in part.sites],
            [group for part in parts for group in part.groups],
            max(targets, key=lambda name: name != "cpu", default=None),
            all(part.cached for part in parts),
        )


class FusionPass(CustomGraphPass):
    """For hosts that own the Inductor configuration: install it as `post_grad_custom_pre_pass`.

    A graph that fails `config.require` raises and is never cached, so a cache hit has met it.
    """

    def __init__(self, config: ConfigLike = None, *, never_run: bool = False) -> None:
        self.config = as_config(config)
        self.journal = Journal()
        self._selector = Selector(self.config, never_run=never_run)
        self.groups: set[str] = set()  # the process groups of the fused all-reduces
        self.graph_name = "graph"  # of the files that `config.dump` asks for
        self._never_run = never_run
        self._remarks = CacheRemarks()
        self._target: str | None = None
        self._graphs_seen = 0
        self._salt = uuid4().hex if self.config.dump else ""

    def __call__(self, graph: Graph) -> None:
        dump = fresh_path(self.config.dump, self.graph_name, ".before.txt") if self.config.dump else None
        if dump:
            write_atomically(dump, listing(graph, with_lines=True))
        sites = self._rewrite(graph)
        if dump:
            write_atomically(
                dump.with_name(dump.name.replace(".before.", ".after.")), listing(graph, with_lines=True)
            )
        targets = [detect_target(value(node).device) for node in graph.nodes if is_tensor(node)]
        target = max(targets, key=lambda candidate: candidate.is_gpu).name if targets else None
        self._graphs_seen += 1
        groups = sorted({AllReduceSpec.decode(n.args[-1]).group for n in graph.nodes if is_all_reduce_op(n)})
        remark = {"target": target, "sites": list(map(asdict, sites)), "groups": groups}
        self._remarks.leave(self.uuid(), json.dumps(remark))
        require_fused(sites, self.config.require)

    def _rewrite(self, graph: Graph) -> list[Site]:
        details = Details(graph) if self._never_run else None
        prune(graph, self.config)
        return fuse(graph, self.config, self._selector, details)

    def uuid(self) -> str:
        """A hit in the compile cache would dump nothing, so a pass that dumps is always a new one."""
        return fingerprint(self.config) + self._salt

    def __deepcopy__(self, memo: Any) -> "FusionPass":
        """Inductor copies its configuration, and the report must stay with the object that the user holds."""
        return self

    @property
    def report(self) -> Report:
        """Every graph compiled with this configuration since the pass was made, cache hits included."""
        self.enter("graph", self.take())
        return self.collected_report()

    def skip_remarks(self) -> None:
        """Leave out whatever others have compiled so far with an equal configuration."""
        self._remarks = CacheRemarks()

    def take(self) -> list[Findings]:
        """Of each graph that was compiled, or replayed from Inductor's cache, since the last call."""
        taken = []
        for remark in map(json.loads, self._remarks.take(self.uuid())):
            cached, self._graphs_seen = self._graphs_seen == 0, max(self._graphs_seen - 1, 0)
            sites = list(map(Site.from_dict, remark["sites"]))
            taken.append(Findings(sites, remark["groups"], remark["target"], cached))
        return taken

    def enter(self, name: str, graphs: Iterable[Findings]) -> None:
        for graph in graphs:
            self.groups.update(graph.groups)
            self._target = graph.target if self._target in (None, "cpu") else self._target
            self.journal.add_graph(name, graph.sites, cached=graph.cached)

    def collected_report(self) -> Report:
        target = self.config.target or self._target or detect_target(default_device()).name
        notes = list(self._idle_switches())
        for group in () if self._never_run else sorted(self.groups):
            notes += fallback_notes(group, self.config.allreduce_max_bytes)
        return self.journal.report(target, self.config.to_dict(), notes)

    def _idle_switches(self) -> Iterator[Reason]:
        """A fusion that was asked for by name must not look active when it matched nothing."""
        found = [
            {*site.parts, *(dropped.part for dropped in site.dropped_parts)} for site in self.journal.sites
        ]
        for switch, facts in SWITCHES.items():
            asked = getattr(self.config, switch) and facts["parts"] and self.journal.graphs
            if asked and not _matches_any(switch, found):
                yield Reason(Code.NO_MATCH, f"{switch} is on, but no site holds {' + '.join(facts['parts'])}")


def switches_in_use(report: Report) -> list[str]:
    """Those behind its fused sites."""
    fused = [set(site.parts) for site in report.sites if site.status == "fused"]
    used = [switch for switch in SWITCHES if _matches_any(switch, fused)]
    return used + ["merge_projections"] * ({"merge"} in fused)


def _matches_any(switch: str, sites: list[set[str]]) -> bool:
    """Whether one of these sites, each given as its parts, holds all that `switch` fuses."""
    wanted = [set(part.split("|")) for part in SWITCHES[switch]["parts"]]
    return bool(wanted) and any(all(parts & choices for choices in wanted) for parts in sites)
