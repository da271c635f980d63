"""Builds the charts over steps: loss, gradient norm, rewards, expert load, learning rate, throughput and memory."""

import numpy as np

from phalanx.diagnose.report.charts import BLUE, GREEN, ORANGE, PURPLE, RED, SLATE, Chart, PlotlyDict, literal
from phalanx.diagnose.report.run import RunData
from phalanx.diagnose.report.series import MOST_POINTS, Column, Columns, known, plain, thinned, trend

_FEW_POINTS, _NOISY_POINTS, _TREND_POINTS = 40, 400, 100
_MOST_MARKS, _MOST_BANDS = 500, 50
_WITH_LEGEND = ("loss", "accuracy", "margin", "rewards", "expert_load")
_SPIKE = 30  # times the median, above which a linear axis would flatten the rest


def curves(run: RunData) -> list[Chart]:
    metrics, steps = run.metrics, run.metrics["step"]
    speed, unit = throughput(metrics)
    memory = "the highest of any rank" + (", at each step's end" if run.is_from_records else " so far")
    charts = [
        _curve(run, "loss", "Loss", "", metrics["loss"], BLUE, has_trend=True),
        _curve(run, "grad_norm", "Gradient norm", "before clipping", metrics["grad_norm"], PURPLE, has_trend=True),
        *_preference_curves(run),
        _load_curve(run),
        _curve(run, "lr", "Learning rate", "", metrics["lr"], ORANGE),
        _curve(run, "throughput", "Throughput", f"{unit}, over all ranks", speed, GREEN, has_trend=True),
        _curve(run, "memory", "Memory", f"GiB, {memory}", metrics["peak_memory_bytes"] / 2**30, SLATE),
        _curve(run, "loss_scale", "Loss scale", "", metrics["loss_scale"], SLATE),
    ]
    loss, norm = charts[:2]
    loss.data.extend(_validation_line(metrics, "loss", "validation", ORANGE))
    for chart in (loss, norm):
        for name, columns in run.given_up.items():
            if len(known(columns[chart.name])):
                chart.data.append(_line(f"given up ({name})", columns["step"], columns[chart.name], RED, dash="dot"))
        # A script's records may lack both values, and a step that is left out has neither.
        is_known = np.isfinite(metrics["lr"]) if run.is_from_records else len(known(metrics[chart.name])) > 0
        is_expected = (is_known | np.isfinite(metrics["skipped"])) & (metrics["left_out"] != 1)
        if len(absent := steps[is_expected & np.isnan(metrics[chart.name])]):
            chart.data.append(_marks(absent, steps[-1] - steps[0]))
    for chart in charts:
        chart.layout["showlegend"] = chart.name in _WITH_LEGEND and len(chart.data) > 1
    return [chart for chart in charts if chart.data]


def throughput(metrics: Columns) -> tuple[Column, str]:
    """Returns each step's throughput, and its unit."""
    seconds = np.where((metrics["seconds"] > 1e-9) & (metrics["left_out"] != 1), metrics["seconds"], np.nan)
    return (metrics["tokens"] / seconds, "tokens/s") if len(known(metrics["tokens"])) else (1 / seconds, "steps/s")


def _preference_curves(run: RunData) -> list[Chart]:
    """Returns the charts of a DPO job. Those of another job are empty."""
    metrics, charts = run.metrics, []
    for name, title, note, column in (
        ("accuracy", "Preference accuracy", "the share of pairs with a positive margin", "rewards/accuracies"),
        ("margin", "Reward margin", "chosen minus rejected", "rewards/margins"),
    ):
        charts.append(chart := _curve(run, name, title, note, metrics[column], BLUE, has_trend=True))
        chart.data.extend(_validation_line(metrics, column, "validation", ORANGE))
    charts.append(rewards := _curve(run, "rewards", "Rewards", "", np.full_like(metrics["step"], np.nan), BLUE))
    for side, colour in (("chosen", GREEN), ("rejected", PURPLE)):
        if len(known(values := metrics[f"rewards/{side}"])):
            rewards.data.append(_line(side, metrics["step"], values, colour))
        rewards.data.extend(_validation_line(metrics, f"rewards/{side}", f"{side}, validation", colour, dash="dot"))
    return charts


def _load_curve(run: RunData) -> Chart:
    """Returns the chart of a mixture of experts. That of another model is empty."""
    metrics, note = run.metrics, "an expert's tokens over its layer's mean"
    chart = _curve(run, "expert_load", "Expert load", note, np.full_like(metrics["step"], np.nan), BLUE)
    for name, column, colour in (("busiest", "expert_load_max", ORANGE), ("idlest", "expert_load_min", BLUE)):
        if len(known(metrics[column])):
            chart.data.append(_line(name, metrics["step"], metrics[column], colour))
    return chart


def _validation_line(metrics: Columns, column: str, name: str, colour: str, **style: str) -> list[PlotlyDict]:
    """Returns the line of a column's validation values, if there are any."""
    values = metrics[f"validation_{column}"]
    if not (validated := np.isfinite(values)).any():
        return []
    line = _line(name, metrics["step"][validated], values[validated], colour, **style)
    return [line | {"mode": "lines+markers" if len(line["x"]) <= _TREND_POINTS else "lines"}]


def _curve(
    run: RunData, name: str, title: str, note: str, values: Column, colour: str, has_trend: bool = False
) -> Chart:
    steps, finite = run.metrics["step"], np.isfinite(values)
    data = [_line("training" if name in _WITH_LEGEND else title.lower(), steps, values, colour)] if finite.any() else []
    if has_trend and finite.sum() > _NOISY_POINTS:
        data[0] |= {"opacity": 0.55, "line": {"color": colour, "width": 1}}
        data.append(
            _line("median", *trend(steps[finite], values[finite], _TREND_POINTS), colour) | {"hoverinfo": "skip"}
        )
    axis: PlotlyDict = {"exponentformat": "e" if name == "lr" else "SI", "minorloglabels": "complete", "nticks": 7}
    if name in ("loss", "grad_norm", "loss_scale"):
        shown = known(np.concatenate([values, *(columns[name] for columns in run.given_up.values())]))
        if len(shown) and shown.min() >= 0 and shown.max() > _SPIKE * np.median(shown) > 0:
            axis["type"] = "log"
    else:
        axis["rangemode"] = "tozero"
    if len(steps) > MOST_POINTS and name == "loss":
        note = "each stretch of steps keeps its highest and its lowest value"
    layout = {
        "xaxis": {
            "tickformat": ",d",
            "hoverformat": ",d",
            **({"dtick": 1} if len(steps) < 10 and _is_dense(steps) else {}),
        },
        "yaxis": axis,
        "yaxis2": {"overlaying": "y", "range": [0, 1], "visible": False, "fixedrange": True},
        "hovermode": "x unified",
        **_annotations(run, has_labels=name == "loss"),
    }
    return Chart(name, title, note, data, layout, 320 if name == "loss" else 200, is_wide=name == "loss")


def _is_dense(steps: Column) -> bool:
    return bool((np.diff(steps) == 1).all())


def _line(name: str, steps: Column, values: Column, colour: str, **style: str) -> PlotlyDict:
    kept = thinned(values)
    absent = np.pad(np.isnan(values[kept]), 1, constant_values=True)
    has_lone_points = (absent[:-2] & ~absent[1:-1] & absent[2:]).any()  # which no line would reach
    return {
        "name": name,
        "x": steps[kept].round().tolist(),
        "y": plain(values[kept]),
        "mode": "lines+markers" if len(kept) <= _FEW_POINTS or has_lone_points else "lines",
        "line": {"color": colour, "width": 2, **style},
        "marker": {"size": 5 if len(kept) <= _NOISY_POINTS else 2},
    }


def _marks(steps: Column, span: float) -> PlotlyDict:
    """Marks the steps whose value is not finite, along the top of the chart."""
    _, firsts = np.unique(steps // max(span / _MOST_MARKS, 1), return_index=True)
    return {
        "name": "not finite",
        "x": steps[firsts].tolist(),
        "y": [0.97] * len(firsts),
        "yaxis": "y2",
        "mode": "markers",
        "marker": {"color": RED, "symbol": "x", "size": 7},
        "hovertemplate": "not finite<extra></extra>",
    }


def _annotations(run: RunData, *, has_labels: bool) -> PlotlyDict:
    """Marks the steps that a rollback left out, and the step that the verdict names."""
    left_out = run.metrics["step"][run.metrics["left_out"] == 1]
    stretches = np.split(left_out, np.flatnonzero(np.diff(left_out) > 1) + 1) if len(left_out) else []
    band = {"type": "rect", "fillcolor": "rgba(132,148,171,.18)", "line": {"width": 0}}
    events = [(each[0] - 0.5, each[-1] + 0.5, "left out", SLATE, band) for each in stretches[:_MOST_BANDS]]
    line = {"type": "line", "line": {"color": RED, "width": 1, "dash": "dash"}}
    events += [(each.step, each.step, literal(each.kind), RED, line) for each in run.verdict.findings[:1] if each.step]
    label = {"yref": "paper", "y": 1, "yanchor": "bottom", "xanchor": "right", "showarrow": False}
    return {
        "shapes": [
            {"x0": first, "x1": last, "yref": "paper", "y0": 0, "y1": 1, "layer": "below", **style}
            for first, last, _, _, style in events
        ],
        "annotations": [
            label | {"x": last, "text": text, "font": {"color": colour}}
            for _, last, text, colour, _ in events
            if has_labels
        ],
    }
