"""Defines what all charts share. A chart is a Plotly figure as plain data; the page adds fonts and theme colours."""

import html
from dataclasses import dataclass, field
from typing import Any

from phalanx.diagnose.doctor.formatting import printable, shorten

PlotlyDict = dict[str, Any]

BLUE, GREEN, MINT, PURPLE, ORANGE = "#3f7fdb", "#1f9d7a", "#8fd3b6", "#8f6bd6", "#e8833a"
SLATE, GREY, AMBER, RED = "#8494ab", "#c9cfd8", "#f6c667", "#e0454f"


@dataclass(frozen=True)
class Chart:
    name: str  # its element's id
    title: str
    note: str
    data: list[PlotlyDict]
    layout: PlotlyDict = field(default_factory=dict)
    height: int = 220
    is_wide: bool = True


def literal(text: str) -> str:
    """Escapes text for Plotly, which interprets tags and links in whatever it shows."""
    return html.escape(printable(shorten(text, 160)), quote=False)


def duration(seconds: float) -> str:
    for unit, size, up_to in (("µs", 1e-6, 999.5), ("ms", 1e-3, 999.5), ("s", 1, 120), ("min", 60, 120)):
        if seconds / size < up_to:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds / 3600:,.1f} h"
