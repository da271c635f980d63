"""Renders the report's HTML page. The verdict is plain HTML, so it can be read without scripts.

Invariant: the run's text passes through the template's escaping, or through `charts.literal`.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape
from plotly.offline import get_plotlyjs

from phalanx.diagnose.doctor.formatting import printable
from phalanx.diagnose.report.charts import duration
from phalanx.diagnose.report.curves import curves, throughput
from phalanx.diagnose.report.run import RunData
from phalanx.diagnose.report.schedule import schedule
from phalanx.diagnose.report.series import known
from phalanx.diagnose.report.timelines import timelines
from phalanx.diagnose.report.tracks import by_step
from phalanx.errors import name_ranks

_SCORES = {"loss": "Loss", "validation_loss": "Validation loss", "validation_rewards/accuracies": "Validation accuracy"}


def render(run: RunData, trace: Path | None) -> str:
    environment = Environment(loader=PackageLoader(__package__, "assets"), autoescape=True, undefined=StrictUndefined)
    environment.filters |= {"text": _text, "prose": _prose, "ranks": name_ranks, "started": _started}
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    over_steps, over_ranks = curves(run), [*timelines(run), *filter(None, [schedule(run)])]
    figures = {chart.name: {"data": chart.data, "layout": chart.layout} for chart in over_steps + over_ranks}
    model = re.search(r"(?m)^model: (.+)", run.settings)
    return environment.get_template("page.html").render(
        run=run,
        model=model and model[1],
        tiles=list(_tiles(run)),
        over_steps=over_steps,
        over_ranks=over_ranks,
        figures=figures,
        trace=trace and trace.name,
        plotly=get_plotlyjs() if figures else "",
    )


def _text(value: Any) -> str:
    return "\n".join(map(printable, str(value).split("\n")))


def _prose(text: str) -> Markup:
    """Escapes text, and renders the doctor's backquoted commands as code."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(_text(text)))))


def _started(attempt: Path) -> str:
    return re.sub(r"^(\d{4})(\d\d)(\d\d)-(\d\d)(\d\d)(\d\d)-.*", r"\1-\2-\3 \4:\5:\6 UTC", attempt.name)


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _tiles(run: RunData) -> Iterator[tuple[str, str, str]]:
    """Yields the headline tiles, each as a title, a figure and a caption."""
    metrics, tracks = run.metrics, list(run.tracks.values())
    if len(steps := metrics["step"]):
        seconds, skipped = known(metrics["seconds"][metrics["left_out"] != 1]), int((metrics["skipped"] == 1).sum())
        pace = [f"{duration(np.median(seconds))} each"] if len(seconds) else []
        if skipped:
            pace.append(f"{skipped:,} skipped")
        yield "Steps", f"{steps[-1]:,.0f}", ", ".join(pace)
    for name, title in _SCORES.items():
        if len(values := known(metrics[name])):
            first, last = steps[np.isfinite(metrics[name])][[0, -1]]
            more = f"from {values[0]:.4g}" if last == steps[-1] and first < last else f"at step {last:,.0f}"
            yield title, f"{values[-1]:.4g}", more
    speeds, unit = throughput(metrics)
    if len(speeds := known(speeds)):
        speed, tflops = np.median(speeds), known(metrics["tflops"])
        more = f"{_figure(np.median(tflops))} TFLOP/s" if len(tflops) else "the median"
        yield unit.capitalize(), _figure(speed), more
    if len(memory := known(metrics["peak_memory_bytes"])):
        peak = memory.max() / 2**20
        yield "Peak memory", f"{peak:,.0f} MiB" if peak < 1024 else f"{peak / 1024:,.1f} GiB", "on one rank"
    if tracks:
        nodes = len({track.host for track in tracks})
        yield "Ranks", f"{len(tracks):,}", f"recorded on {nodes:,} {'nodes' if nodes > 1 else 'node'}"
        waited, total = (np.nansum(by_step(tracks, name)[1][:, 1:]) for name in ("waited", "seconds"))
        if len(tracks) > 1 and total > 0:
            yield "Waiting", f"{waited / total:.0%}", "of the last steps' time"
