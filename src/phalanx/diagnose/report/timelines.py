"""Builds the charts over ranks: who worked and who waited, around the end of the run or the moment of its fault.

Invariant: however many ranks there are, those that the verdict names and those that worked longest are drawn.
"""

import math

import numpy as np

from phalanx.diagnose.report import tracks as kinds
from phalanx.diagnose.report.charts import (
    AMBER,
    BLUE,
    GREEN,
    GREY,
    MINT,
    PURPLE,
    RED,
    SLATE,
    Chart,
    PlotlyDict,
    duration,
    literal,
)
from phalanx.diagnose.report.run import RunData
from phalanx.diagnose.report.series import known
from phalanx.diagnose.report.tracks import MICRO, Span, Track, by_step

COLOURS = {
    **{kinds.FORWARD: BLUE, kinds.BACKWARD: GREEN, kinds.WEIGHTS: MINT, kinds.UPDATE: PURPLE},
    **{kinds.ENGINE: SLATE, kinds.OWN: GREY, kinds.WAIT: AMBER, kinds.STUCK: RED},
}
MOST_LANES, MOST_ROWS, MOST_BARS = 16, 512, 4000
_COLUMNS = 400
_STEPS_BEFORE, _STEPS_AFTER = 2, 0.6

Window = tuple[int, int]


def timelines(run: RunData) -> list[Chart]:
    if not run.tracks:
        return []
    window, rows = _window(run), [rank for rank in _chosen(run, MOST_ROWS) if rank in run.tracks]
    charts = [_in_detail(run, window)]
    if len(run.tracks) > MOST_LANES:
        charts.insert(0, _all_ranks(run, rows, window))
    if len(rows) > 1 and any(len(run.tracks[rank].steps["number"]) > 1 for rank in rows):
        charts.append(_waits_by_step(run, rows))
    return charts


def bars(lanes: list[list[Span]], origin: int, unit: int) -> list[PlotlyDict]:
    """Returns a Plotly trace for each kind of span. Waits come last, and so cover the work that they are part of."""
    data = []
    for kind, colour in COLOURS.items():
        if found := [(lane, span) for lane, spans in enumerate(lanes) for span in spans if span.kind == kind]:
            data.append(
                {
                    **{"type": "bar", "orientation": "h", "name": kind, "width": 0.72, "hoverinfo": "text"},
                    "marker": {"color": colour, "line": {"width": 0}},
                    "y": [lane for lane, _ in found],
                    "base": [(span.start - origin) / unit for _, span in found],
                    "x": [(span.end - span.start) / unit for _, span in found],
                    "hovertext": [_hover_text(span) for _, span in found],
                }
            )
    return data


def time_axis(window: Window) -> tuple[PlotlyDict, int]:
    """Returns the time axis for a window, and the microseconds in its unit."""
    suffix, unit = (" s", MICRO) if window[1] - window[0] > 2 * MICRO else (" ms", 1000)
    return {"range": [0, (window[1] - window[0]) / unit], "ticksuffix": suffix, "exponentformat": "none"}, unit


def lanes_layout(labels: list[str], time: PlotlyDict) -> PlotlyDict:
    ticks = {"tickvals": list(range(len(labels))), "ticktext": labels, "range": [len(labels) - 0.5, -0.5]}
    return {
        "barmode": "overlay",
        "showlegend": True,
        "xaxis": time,
        "yaxis": ticks | {"fixedrange": True, "showgrid": False},
    }


def _hover_text(span: Span) -> str:
    waits = "waits in " if span.kind in (kinds.WAIT, kinds.STUCK) else ""
    return f"{waits}{literal(span.name)}<br>{duration((span.end - span.start) / MICRO)}, step {span.step:,}"


def _window(run: RunData) -> Window:
    """Returns the time span of the last steps, or of those before the fault, without a hang's long wait."""
    tracks = list(run.tracks.values())
    first, last = min(track.work[0].start for track in tracks), max(track.work[-1].end for track in tracks)
    if not len(lengths := known(np.concatenate([track.steps["seconds"][1:][-8:] for track in tracks]))):
        return first, max(last, first + 1)
    step = float(np.median(lengths)) * MICRO
    faults = [finding for finding in run.verdict.findings if finding.kind != "straggler"]
    ends = [(times[-1], track.has_left) for track in tracks if len(times := known(track.steps["time"]))]
    # A running job moves on while its records are read, so only the earliest end is in them all.
    running = [time for time, has_left in ends if not (has_left or faults)]
    moment = end = round(min(running, default=max(ends, default=[0])[0]) * MICRO)
    named = [run.tracks[rank] for fault in faults[:1] for rank in fault.ranks if rank in run.tracks]
    if at_fault := named or [track for track in tracks if faults and not track.has_left]:
        moment = min(track.last_move for track in at_fault)
        end = round(moment + _STEPS_AFTER * step)
    start, end = max(first, round(moment - _STEPS_BEFORE * step)), min(end, last)
    return (start, end) if start < end else (first, max(last, first + 1))


def _chosen(run: RunData, most: int) -> list[int]:
    """Picks the ranks to draw: the culprits, then the slowest in any step, then an even spread of the rest."""
    tracks, ranks = list(run.tracks.values()), list(run.tracks)
    own = np.nan_to_num(by_step(tracks, "seconds")[1] - by_step(tracks, "waited")[1])[:, 1:]  # the first step starts up
    excess = (own - np.median(own, 0)).max(1, initial=0) if own.size else np.zeros(len(ranks))
    slowest = [ranks[index] for index in np.argsort(-excess, kind="stable")[: most // 4]]
    chosen = dict.fromkeys([*run.culprits[: most // 2], *slowest])
    rest = [rank for rank in ranks if rank not in chosen]
    spread = np.linspace(0, len(rest) - 1, min(len(rest), most - len(chosen))).round().astype(int)
    return sorted([*chosen, *(rest[index] for index in spread)])


def _label(run: RunData, rank: int) -> str:
    label = f"rank {rank}" if rank in run.tracks else f"rank {rank} (no record)"
    return f'<span style="color:{RED}"><b>{label}</b></span>' if rank in run.culprits else label


def _in_detail(run: RunData, window: Window) -> Chart:
    ranks, (time, unit) = _chosen(run, MOST_LANES), time_axis(window)
    tracks = [run.tracks.get(rank) for rank in ranks]
    lanes = [_longest(track, window, MOST_BARS // len(ranks)) if track else [] for track in tracks]
    data = bars(lanes, window[0], unit)
    if failed := [(lane, track.failure) for lane, track in enumerate(tracks) if track and track.failure]:
        data.append(
            {
                **{"name": "error", "mode": "markers", "hoverinfo": "text", "cliponaxis": False},
                "marker": {"symbol": "x", "size": 12, "color": RED, "line": {"color": "white", "width": 1}},
                "x": [(failure.start - window[0]) / unit for _, failure in failed],
                "y": [lane for lane, _ in failed],
                "hovertext": [literal(failure.name) for _, failure in failed],
            }
        )
    steps = next(iter(run.tracks.values())).steps
    ends = (steps["time"] * MICRO - window[0]) / unit
    layout = lanes_layout([_label(run, rank) for rank in ranks], time)
    layout["shapes"] = [
        {
            **{"type": "line", "x0": end, "x1": end, "yref": "paper", "y0": 0, "y1": 1},
            "line": {"color": SLATE, "width": 1, "dash": "dot"},
        }
        for end in ends[(ends > 0) & (ends < time["range"][1])].tolist()
    ]
    # What follows the last step, such as the export, bears the number of one that never comes.
    taken = {*steps["number"].tolist(), *(finding.step for finding in run.verdict.findings)}
    shown = [span.step for lane in lanes for span in lane if span.step in taken and window[0] <= span.start < window[1]]
    note = f"steps {min(shown):,} to {max(shown):,}; " if len(set(shown)) > 1 else ""
    note += "dotted lines end a step; drag to zoom"
    if len(ranks) < len(run.tracks):
        note = f"{len(ranks)} of {len(run.tracks):,} ranks, with any that is named or stands out; {note}"
    return Chart("timeline", "Timeline", note, data, layout, 80 + len(ranks) * (40 if len(ranks) <= 4 else 24))


def _longest(track: Track, window: Window, most: int) -> list[Span]:
    """Returns the longest spans, those in the window first. Later ones are there for whoever zooms out."""
    spans = [span for span in track.work + track.waits if span.end > window[0]]
    spans.sort(key=lambda span: (span.start >= window[1], span.kind != kinds.STUCK, span.start - span.end))
    return spans[:most]


def _all_ranks(run: RunData, rows: list[int], window: Window) -> Chart:
    """Draws a heatmap of all ranks. A cell samples a random moment, since a regular grid could alias with the waits."""
    width, codes = (window[1] - window[0]) / _COLUMNS, {kind: code for code, kind in enumerate(COLOURS)}
    cells, rng = np.full((len(rows), _COLUMNS), -1), np.random.default_rng(0)
    for row, rank in zip(cells, rows, strict=True):
        moments = window[0] + (np.arange(_COLUMNS) + rng.random(_COLUMNS)) * width
        for spans in (run.tracks[rank].work, run.tracks[rank].waits):
            if inside := [(s.start, s.end, codes[s.kind]) for s in spans if s.end > window[0] and s.start < window[1]]:
                starts, ends, found = np.array(inside).T
                last = np.searchsorted(starts, moments, "right") - 1
                row[:] = np.where((last >= 0) & (moments < ends[last]), found[last], row)
    colours = ["rgba(0,0,0,0)", *COLOURS.values()]
    time, unit = time_axis(window)
    image = {
        **{"type": "heatmap", "z": cells.tolist(), "zmin": -1.5, "zmax": len(COLOURS) - 0.5, "showscale": False},
        **{"x0": width / unit / 2, "dx": width / unit},
        "colorscale": [[(n + edge) / len(colours), colour] for n, colour in enumerate(colours) for edge in (0, 1)],
    }
    legend = [
        {"type": "bar", "x": [None], "y": [None], "name": kind, "marker": {"color": colour}}
        for kind, colour in COLOURS.items()
        if (cells == codes[kind]).any()
    ]
    layout = {"xaxis": time, "showlegend": True}
    return _by_rank(run, rows, Chart("all_ranks", "All ranks", "what each was doing", [image, *legend], layout), "%{x}")


def _waits_by_step(run: RunData, rows: list[int]) -> Chart:
    tracks = [run.tracks[rank] for rank in rows]
    (steps, seconds), (_, waited) = by_step(tracks, "seconds"), by_step(tracks, "waited")
    shares = (100 * waited / np.where(seconds > 0, seconds, np.nan)).clip(0, 100).round()
    image = {
        **{"type": "heatmap", "x": steps.tolist(), "zmin": 0, "zmax": 100, "hoverongaps": False},
        "z": [[None if math.isnan(share) else int(share) for share in row] for row in shares.tolist()],
        "colorscale": [[0, "#24559c"], [0.35, "#8fb5ea"], [0.6, "#fbe7bb"], [1, "#e9a21f"]],
        "colorbar": {"thickness": 10, "outlinewidth": 0, "ticksuffix": "%", "lenmode": "pixels", "len": 110},
    }
    note = "the share of each step that a rank waited; one that holds the others up is a dark row among light ones"
    layout = {"xaxis": {"tickformat": ",d", **({"dtick": 1} if len(steps) < 10 else {})}}
    return _by_rank(run, rows, Chart("waits", "Waits by step", note, [image], layout), "step %{x:,d}: %{z}%")


def _by_rank(run: RunData, rows: list[int], chart: Chart, hover: str) -> Chart:
    """Gives a heatmap a row for each rank, at least a pixel high."""
    named = [row for row, rank in enumerate(rows) if rank in run.culprits][:8]
    even = range(0, len(rows), -(-len(rows) // MOST_LANES))
    ticks = sorted({*named, *(row for row in even if all(abs(row - each) > len(rows) // 32 for each in named))})
    chart.data[0] |= {"y": [f"rank {rank}" for rank in rows], "hovertemplate": f"%{{y}}, {hover}<extra></extra>"}
    axis = {"type": "category", "tickvals": ticks, "ticktext": [_label(run, rows[row]) for row in ticks]}
    chart.layout["yaxis"] = axis | {"range": [len(rows) - 0.5, -0.5], "showgrid": False, "ticks": "outside"}
    pointer = {"xref": "paper", "x": 1, "ax": 18, "ay": 0, "text": "", "arrowcolor": RED, "arrowhead": 2}
    if len(rows) > MOST_LANES:  # whose row is too thin to find
        chart.layout.update(annotations=[pointer | {"y": row} for row in named], margin={"r": 24})
    note = chart.note
    if len(rows) < len(run.tracks):
        note += f"; {len(rows)} of {len(run.tracks):,} ranks"
    height = 80 + min(max(len(rows) * 20, 70), MOST_ROWS)
    return Chart(chart.name, chart.title, note, chart.data, chart.layout, height)
