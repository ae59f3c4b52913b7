"""Draws results as an SVG of bars: a row for each workload, a colour for each server."""

from collections.abc import Callable
from html import escape

from baton.bench.results import Result

COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00")
LABEL_WIDTH, PANEL_WIDTH, BAR_WIDTH, LINE = 90, 290, 180, 20

# Each panel's values for a result. The first is a solid bar, and a second a pale one behind it.
PANELS: dict[str, Callable[[Result], list[float]]] = {
    "Tokens/s": lambda result: [result.tokens_per_second],
    "First token, ms (p50 / p99)": lambda result: [*result.first_token_ms.values()][:2],
    "Between tokens, ms (p50 / p99)": lambda result: [*result.between_tokens_ms.values()][:2],
}


def _text(x: float, y: float, text: str, weight: str = "normal") -> str:
    return f'<text x="{x:.0f}" y="{y + 13:.0f}" font-weight="{weight}">{escape(text)}</text>'


def _bar(x: float, y: float, width: float, colour: str, opacity: float = 1) -> str:
    place = f'x="{x:.0f}" y="{y:.0f}" width="{width:.1f}" height="{LINE - 4}"'
    return f'<rect {place} fill="{colour}" opacity="{opacity}"/>'


def draw(results: list[Result]) -> str:
    """Workloads differ a hundredfold, so each has scales of its own."""
    servers = dict.fromkeys(result.server for result in results)
    colours = {server: COLOURS[i % len(COLOURS)] for i, server in enumerate(servers)}
    shapes, y = [], 10
    for server, colour in colours.items():
        shapes += [_bar(10, y, LINE - 4, colour), _text(10 + LINE, y, server)]
        y += LINE
    lefts = [LABEL_WIDTH + i * PANEL_WIDTH for i in range(len(PANELS))]
    shapes += [_text(x, y + 10, title, "bold") for x, title in zip(lefts, PANELS, strict=True)]
    y += 2 * LINE
    for workload in dict.fromkeys(result.workload for result in results):
        group = [result for result in results if result.workload == workload]
        shapes.append(_text(10, y, workload, "bold"))
        for x, values_of in zip(lefts, PANELS.values(), strict=True):
            most = max(value for result in group for value in [*values_of(result), 1e-9])
            for row, result in enumerate(group):
                values, top = values_of(result), y + row * LINE
                for value, opacity in zip(values, (1, 0.35), strict=False):
                    width = value / most * BAR_WIDTH
                    shapes.append(_bar(x, top, width, colours[result.server], opacity))
                label = " / ".join(f"{value:,.{int(value < 100)}f}" for value in values)
                shapes.append(_text(x + max(values, default=0) / most * BAR_WIDTH + 5, top, label))
        y += (len(group) + 1) * LINE
    size = f'width="{lefts[-1] + PANEL_WIDTH}" height="{y}"'
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    )
    return "\n".join([head, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])
