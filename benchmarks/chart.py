"""The docs' charts, as SVG text that is the same on every machine."""

from typing import Any

from benchmarks.tables import LAYERS, Cases, contenders

_LEFT, _UNIT, _TOP, _ROW, _BAR = 230, 80, 56, 40, 14
_COLORS = {"stock torch.compile, at its best": "#9aa4af", "Fusewright": "#1f6feb"}
_ENGINES = {
    "fusewright": ("Fusewright", "#1f6feb"),
    "vllm": ("vLLM", "#e8a13a"),
    "vllm-marlin": ("vLLM, Marlin", "#c97f12"),
    "vllm-triton-experts": ("vLLM, Triton experts", "#c97f12"),
    "vllm-plugin": ("vLLM with our plug-in", "#79aaf7"),
    "stock": ("stock torch.compile", "#9aa4af"),
}
_PANELS = {"first_token_ms": "First token, ms", "step_ms": "Each later token, ms"}
_BARS, _PANEL = 310, 260


def _text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{words}</text>'


def _bar(x: float, y: float, width: float, color: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{_BAR}" fill="{color}"/>'


def roofline_chart(cases: Cases) -> str:
    """Each decode layer's time over its roofline."""
    decodes = {label: contenders(cases[name]) for name, label in LAYERS.items() if "decode" in name}
    bottom, longest = _TOP + _ROW * len(decodes), 0.0
    parts = [_text(12, 20, "A layer's time, in multiples of its roofline")]
    for place, (name, color) in enumerate(_COLORS.items()):
        parts += [_bar(12 + 240 * place, 30, _BAR, color), _text(32 + 240 * place, 42, name)]
    for line, (label, (*rows, floor)) in enumerate(decodes.items()):
        parts.append(_text(_LEFT - 8, _TOP + _ROW * line + _BAR + 5, label, "end"))
        for place, (row, color) in enumerate(zip(rows, _COLORS.values(), strict=True)):
            ratio, y = row["step_us"] / floor["step_us"], _TOP + _ROW * line + (_BAR + 1) * place
            parts += [
                _bar(_LEFT, y, _UNIT * ratio, color),
                _text(_LEFT + _UNIT * ratio + 5, y + 12, f"{ratio:.2f}"),
            ]
            longest = max(longest, ratio)
    parts.append(f'<path d="M{_LEFT + _UNIT} {_TOP - 4}V{bottom}" stroke="black" stroke-dasharray="3"/>')
    parts.append(_text(_LEFT + _UNIT, bottom + 14, "the roofline", "middle"))
    return _svg(_LEFT + _UNIT * longest + 50, bottom + 24, parts)


def engines_chart(stored: dict[str, Any]) -> str:
    """Each model that has a peer, with a prompt of 512 tokens or else its first. Bars scale by model."""
    by_model: dict[str, dict[str, Any]] = {}
    runs = [run for run in stored["runs"] if run["engine"] in _ENGINES]
    for run in sorted(runs, key=lambda run: (run["model"], list(_ENGINES).index(run["engine"]))):
        rows = {row["workload"]: row for row in run["rows"]}
        workload = "512" if "512" in rows else next(iter(rows))
        by_model.setdefault(run["model"], {})[run["engine"]] = rows[workload]
    parts, y = [_text(12, 20, f"{stored['gpu']}, prompt {workload}. Shorter is better.")], _TOP
    parts += [_text(_BARS + _PANEL * i, 44, title) for i, title in enumerate(_PANELS.values())]
    for model, engines in by_model.items():
        if len(engines) == 1:
            continue
        parts.append(_text(12, y + 12, model))
        for engine, row in engines.items():
            name, color = _ENGINES[engine]
            parts.append(_text(_BARS - 8, y + 12, name, "end"))
            for panel, key in enumerate(key for key in _PANELS if key in row):
                x = _BARS + _PANEL * panel
                width = (_PANEL - 60) * row[key] / max(other[key] for other in engines.values())
                parts += [_bar(x, y, width, color), _text(x + width + 5, y + 12, f"{row[key]:.3g}")]
            y += _BAR + 2
        y += _BAR
    return _svg(_BARS + 2 * _PANEL, y, parts)


def _svg(width: float, height: float, parts: list[str]) -> str:
    size = f'width="{width:.0f}" height="{height}"'
    heading = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([heading, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"])
