"""The chart of docs/benchmarks.md, as SVG text that is the same on every machine."""

from benchmarks.tables import LAYERS, Cases, contenders

_LEFT, _UNIT, _TOP, _ROW, _BAR = 230, 80, 56, 40, 14
_COLOURS = {"stock torch.compile, at its best": "#9aa4af", "Fusewright": "#1f6feb"}


def _text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{words}</text>'


def _bar(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{_BAR}" fill="{colour}"/>'


def floor_chart(cases: Cases) -> str:
    """Each decode layer's time over its memory floor."""
    decodes = {label: contenders(cases[name]) for name, label in LAYERS.items() if "decode" in name}
    bottom, longest = _TOP + _ROW * len(decodes), 0.0
    parts = [_text(12, 20, "A layer's time, in multiples of its memory floor")]
    for place, (name, colour) in enumerate(_COLOURS.items()):
        parts += [_bar(12 + 240 * place, 30, _BAR, colour), _text(32 + 240 * place, 42, name)]
    for line, (label, (*rows, floor)) in enumerate(decodes.items()):
        parts.append(_text(_LEFT - 8, _TOP + _ROW * line + _BAR + 5, label, "end"))
        for place, (row, colour) in enumerate(zip(rows, _COLOURS.values(), strict=True)):
            ratio, y = row["step_us"] / floor["step_us"], _TOP + _ROW * line + (_BAR + 1) * place
            parts += [
                _bar(_LEFT, y, _UNIT * ratio, colour),
                _text(_LEFT + _UNIT * ratio + 5, y + 12, f"{ratio:.2f}"),
            ]
            longest = max(longest, ratio)
    parts.append(f'<path d="M{_LEFT + _UNIT} {_TOP - 4}V{bottom}" stroke="black" stroke-dasharray="3"/>')
    parts.append(_text(_LEFT + _UNIT, bottom + 14, "the floor", "middle"))
    size = f'width="{_LEFT + _UNIT * longest + 50:.0f}" height="{bottom + 24}"'
    heading = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">'
    return "\n".join([heading, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>\n"])
