"""One entry of a report."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import Any, Literal, Self, get_args

Status = Literal["fused", "delegated", "declined"]
Verdict = Literal["passed", "failed", "unchecked"]


class Code(StrEnum):
    """Stable reason codes. Each is explained in docs/report.md."""

    DISABLED = "disabled"
    TRAINING = "training"
    NO_GAIN = "no_gain"
    NO_PROVIDER = "no_provider"
    UNAVAILABLE = "unavailable"
    UNSUPPORTED = "unsupported"
    UNRECOGNIZED = "unrecognized"
    NOT_ROW_LOCAL = "not_row_local"
    INTERMEDIATE_USED = "intermediate_used"
    CYCLE = "cycle"
    COLLECTIVE_ORDER = "collective_order"
    CHECK_FAILED = "check_failed"
    UNCHECKED = "unchecked"
    NO_MATCH = "no_match"
    SKIPPED = "skipped"
    GRAPH_BREAK = "graph_break"
    ASSUMED = "assumed"
    SLOW_PATH = "slow_path"
    OWN_ALL_REDUCE = "own_all_reduce"
    NOT_STORED = "not_stored"


_REMEDIES: dict[str, str] = {
    Code.NO_GAIN: "none is needed; naming providers fuses it all the same",
    Code.NO_PROVIDER: "none is needed; --target plans for a GPU",
    Code.UNAVAILABLE: "install what is missing, or choose other providers",
    Code.UNSUPPORTED: "change what is named, or choose other providers",
    Code.UNRECOGNIZED: "write it as docs/ops.md defines it, or call fusewright.ops; --dump shows the nodes",
    Code.NOT_ROW_LOCAL: "reduce over the last dimension alone: scale per token, or statically",
    Code.INTERMEDIATE_USED: "remove the other reader; --dump shows the nodes",
    Code.CYCLE: "compute that operand without the op's result",
    Code.COLLECTIVE_ORDER: "compute the residual before the all-reduce",
    Code.CHECK_FAILED: "tell the provider's authors; with dump=DIR, a script there reproduces it",
    Code.UNCHECKED: "free some memory, and compile again",
    Code.NO_MATCH: "see whether the model holds that pattern",
    Code.GRAPH_BREAK: "remove the break; TORCH_LOGS=graph_breaks says more",
}


@dataclass(frozen=True)
class Reason:
    code: str
    message: str

    def __post_init__(self) -> None:
        object.__setattr__(self, "code", str(self.code))

    def __str__(self) -> str:
        return f"{self.message} [{self.code}]"

    @property
    def remedy(self) -> str | None:
        """What to do, unless the message says so itself, after a semicolon."""
        return None if "; " in self.message else _REMEDIES.get(self.code)


@dataclass(frozen=True)
class DroppedPart:
    part: str
    reason: Reason


@dataclass(frozen=True)
class RejectedProvider:
    provider: str
    reason: Reason


@dataclass(frozen=True)
class Saving:
    """Against the traced ops run as one kernel each."""

    launches: int
    bytes: int


@dataclass(frozen=True)
class Neighbor:
    role: Literal["input", "reader"]
    op: str
    source: str | None


@dataclass(frozen=True)
class Listing:
    before: str
    after: str


_ONLY_FOR_THE_PAGE = ("listing", "position")
_ONLY_IF_KNOWN = ("saved", "region", "neighbours")


@dataclass(frozen=True, kw_only=True)
class Site:
    id: str = ""
    graph: str = ""
    status: Status
    parts: tuple[str, ...]
    provider: str | None = None
    check: Verdict = "unchecked"
    reason: Reason | None = None
    dropped_parts: tuple[DroppedPart, ...] = ()
    rejected_providers: tuple[RejectedProvider, ...] = ()
    source: str | None = None
    module: str | None = None
    saved: Saving | None = None
    region: str | None = None  # the id of the site whose op does this one's work too, and holds the saving
    neighbours: tuple[Neighbor, ...] = ()
    listing: Listing | None = None
    position: int = 0  # in the graph's order

    def to_dict(self) -> dict[str, Any]:
        return {
            key: list(value) if isinstance(value, tuple) else value
            for key, value in asdict(self).items()
            if key not in _ONLY_FOR_THE_PAGE and (value or key not in _ONLY_IF_KNOWN)
        }

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
        names = [data["id"], data["graph"], *data["parts"], data["module"] or "", data["source"] or ""]
        if not isinstance(data["parts"], list) or not all(isinstance(name, str) for name in names):
            raise TypeError(f"a name of site {data['id']!r} is no text")
        if data["status"] not in get_args(Status) or not data["parts"]:
            raise TypeError(f"site {data['id']!r} has no parts, or the unknown status {data['status']!r}")
        nested: dict[str, Any] = {
            "parts": tuple(data["parts"]),
            "reason": Reason(**data["reason"]) if data["reason"] else None,
            "dropped_parts": tuple(
                DroppedPart(item["part"], Reason(**item["reason"])) for item in data["dropped_parts"]
            ),
            "rejected_providers": tuple(
                RejectedProvider(item["provider"], Reason(**item["reason"]))
                for item in data["rejected_providers"]
            ),
            "saved": Saving(**data["saved"]) if data.get("saved") else None,
            "neighbours": tuple(Neighbor(**item) for item in data.get("neighbours", ())),
            "listing": Listing(**data["listing"]) if data.get("listing") else None,
        }
        return cls(**(data | nested))

    def reasons(self) -> Iterator[tuple[str, Reason]]:
        """Each with what it accounts for."""
        if self.reason:
            yield "why", self.reason
        yield from ((f"without {dropped.part}", dropped.reason) for dropped in self.dropped_parts)
        yield from ((f"not {rejected.provider}", rejected.reason) for rejected in self.rejected_providers)

    def why_unfused(self, part: str) -> Reason | None:
        """The reason, if `part` was found here and not fused."""
        for dropped in self.dropped_parts:
            if dropped.part == part:
                return dropped.reason
        return self.reason if part in self.parts and self.status != "fused" else None
