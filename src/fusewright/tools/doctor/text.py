"""An examination, for reading."""

from collections import Counter
from typing import Any


def as_text(found: dict[str, Any]) -> str:
    target = found["target"]
    fp8 = target["fp8_dtype"] or "none"
    facts = {
        "Versions": ", ".join(f"{name} {version}" for name, version in found["versions"].items()),
        "Platform": found["platform"],
        "GPUs": ", ".join(f"{n} x {name}" for name, n in Counter(c["name"] for c in found["cards"]).items()),
        "Target": f"{target['name']} ({target['arch']}) on {found['device']}, FP8: {fp8}",
        "Settings": " ".join(f"{name}={value}" for name, value in found["environment"].items()),
    }
    lines = [f"{name:<10} {fact or 'none'}" for name, fact in facts.items()]
    lines += ["", *(f"{own['name']:<10} {own['reason'] or 'available'}" for own in found["providers"]), ""]
    lines += [_line(check) for check in found["checks"] if check["status"] != "declined"]
    counts = Counter(check["status"] for check in found["checks"])
    summary = ", ".join(f"{count} {status}" for status, count in sorted(counts.items(), reverse=True))
    return "\n".join([*lines, "", f"{summary}{' (--json says why)' if counts['declined'] else ''}"])


def _line(check: dict[str, Any]) -> str:
    start = f"{check['provider']:<10} {check['name']:<36}"
    if check["status"] != "passed":
        return f"{start} {check['status'].upper()}: {check['reason']}"
    timing = "" if check["seconds"] is None else f" {check['seconds'] * 1e6:>10,.1f} us"
    return f"{start} passed  error {check['error']:.1e}{timing}"
