"""One entry of a report."""

from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import Any, Literal, Self

# What can be required. "merge" and "fp8", the steps of `prepare`, skip some layers on purpose.
PARTS = (
    "all_reduce",
    "add",
    "rms_norm",
    "swiglu",
    "geglu",
    "quant",
    "pad",
    "linear",
    "moe",
    "route",
    "rope",
    "cache_write",
    "attention",
)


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
    SLOW_PATH = "slow_path"
    OWN_ALL_REDUCE = "own_all_reduce"


@dataclass(frozen=True)
class Reason:
    code: str
    message: str

    def __post_init__(self) -> None:
        object.__setattr__(self, "code", str(self.code))

    def __str__(self) -> str:
        return f"{self.message} [{self.code}]"


@dataclass(frozen=True)
class DroppedPart:
    part: str
    reason: Reason


@dataclass(frozen=True)
class RejectedProvider:
    provider: str
    reason: Reason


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

    def to_dict(self) -> dict[str, Any]:
        return {
            key: list(value) if isinstance(value, tuple) else value for key, value in asdict(self).items()
        }

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> Self:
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
        }
        return cls(**(data | nested))

    def why_unfused(self, part: str) -> Reason | None:
        """The reason, if `part` was found here and not fused."""
        for dropped in self.dropped_parts:
            if dropped.part == part:
                return dropped.reason
        return self.reason if part in self.parts and self.status != "fused" else None
