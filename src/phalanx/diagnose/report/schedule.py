"""Draws the pipeline schedule as it ran: one step of one pipeline, with a bar for each instruction."""

from phalanx.diagnose.report.charts import Chart, duration
from phalanx.diagnose.report.run import RunData
from phalanx.diagnose.report.series import known
from phalanx.diagnose.report.timelines import MOST_BARS, bars, lanes_layout, time_axis
from phalanx.diagnose.report.tracks import BACKWARD, FORWARD, INSTRUCTION, MICRO, WEIGHTS, Span, Track


def schedule(run: RunData) -> Chart | None:
    tracks = _first_pipeline(run)
    staged = [track for track in tracks if any(INSTRUCTION.fullmatch(span.name) for span in track.work)]
    if not staged:
        return None
    steps = [_training_steps(track) for track in staged]
    whole = set.intersection(*({step for step, (_, is_whole) in each.items() if is_whole} for each in steps))
    step = max(whole or {step for each in steps for step in each}, default=None)
    if step is None:
        return None
    lanes = [each[step][0][-(MOST_BARS // len(steps)) :] if step in each else [] for each in steps]
    spans = [span for lane in lanes for span in lane]
    start, end = min(span.start for span in spans), max(span.end for span in spans)
    time, unit = time_axis((start, end + 1))
    data, stages = bars(lanes, start, unit), [sorted({_place(span)[1] for span in lane}) for lane in lanes]
    for trace in data:
        placed = [(_place(span), lane) for lane, its in enumerate(lanes) for span in its if span.kind == trace["name"]]
        trace["text"] = [str(micro_batch) for (micro_batch, _), _ in placed]
        trace["marker"]["opacity"] = [0.65 if stages[lane].index(stage) % 2 else 1 for (_, stage), lane in placed]
        trace |= {"textposition": "inside", "insidetextanchor": "middle", "textangle": 0, "width": 0.8}
        trace["marker"]["line"] = {"width": 1, "color": "rgba(0,0,0,.25)"}
    labels = [_label(track.rank, its) for track, its in zip(staged, stages, strict=True)]
    name = next((f"{track.schedule}, " for track in staged if track.schedule), "")
    if whole and sum(len(each[step][0]) for each in steps) == len(spans):
        bubble = 1 - sum(span.end - span.start for span in spans) / (len(lanes) * (end - start + 1))
        count, length = 1 + max(_place(span)[0] for span in spans), duration((end - start) / MICRO)
        note = f"step {step:,} as it ran: {count} micro-batches in {length}, {bubble:.0%} idle"
    else:
        note = f"a part of step {step:,}, as it ran"
    note += "; numbers are micro-batches"
    if any(len(its) > 1 for its in stages):
        note += ", and shades are stages"
    layout = lanes_layout(labels, time) | {"uniformtext": {"minsize": 9, "mode": "hide"}}
    return Chart(
        "schedule", "Pipeline schedule", name + note, data, layout, 80 + len(lanes) * (44 if len(lanes) < 9 else 22)
    )


def _label(rank: int, stages: list[int]) -> str:
    if not stages:
        return f"rank {rank}"
    return f"rank {rank}, {'stages' if len(stages) > 1 else 'stage'} {', '.join(map(str, stages))}"


def _first_pipeline(run: RunData) -> list[Track]:
    """Returns the first rank at each position in the pipeline. Before any step has ended, its stages tell that."""
    firsts: dict[object, Track] = {}
    for track in run.tracks.values():
        roles = known(track.steps["role"])
        stages = (_place(span)[1] for span in track.work if INSTRUCTION.fullmatch(span.name))
        firsts.setdefault(roles[-1] if len(roles) else min(stages, default=None), track)
    return list(firsts.values())


def _training_steps(track: Track) -> dict[int, tuple[list[Span], bool]]:
    """Returns the instructions of each step, and whether the record holds the step from its call to its update."""
    steps: dict[int, tuple[list[Span], bool]] = {}
    spans: list[Span] = []
    call = None
    for span in track.work:
        if span.name.startswith("engine."):
            spans, call = [], span.name
        elif span.kind in (FORWARD, BACKWARD, WEIGHTS) and INSTRUCTION.fullmatch(span.name):
            spans.append(span)
            if span.kind == BACKWARD or call == "engine.train_step()":
                steps[span.step] = spans, False
        elif span.name == "update" and spans:
            steps[span.step] = spans, call is not None
    return steps


def _place(span: Span) -> tuple[int, int]:
    """Returns an instruction's micro-batch and stage."""
    found = INSTRUCTION.fullmatch(span.name)
    assert found
    return int(found[1]), int(found[2])
