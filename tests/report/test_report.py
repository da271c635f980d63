"""`phalanx report` on real runs, as Chromium shows it."""

import atexit
import json
import signal
import subprocess
import sys
import tarfile
import time
from functools import partial
from multiprocessing.util import Finalize
from pathlib import Path

import pytest
from finetune import tiny
from finetune.jobs import Running, before_call, run
from finetune.test_guard import poisoned, write_job
from report import browser, made_up
from report.traces import slices_of

from phalanx.diagnose.doctor import examine

CURVES = ["loss", "grad_norm", "lr", "throughput", "memory"]
MARKUP = '</script><!--<script>window.ran=1</script><img src=x onerror="window.ran=1"><a href="#a">é</a>&lt;%{x}$x$'
SCRIPT = """
import json, sys, torch, phalanx
model = torch.nn.Linear(4, 1)
engine = phalanx.Engine(model, torch.optim.SGD(model.parameters(), lr=0.05), loss_fn=torch.nn.functional.mse_loss)
results = [engine.train_step(torch.randn(6, 4), torch.ones(6, 1)) for _ in range(5)]
if engine.is_main:
    print(json.dumps([[result.loss, result.grad_norm] for result in results]))
"""


@pytest.fixture(scope="module")
def chromium():
    if not browser.CHROMIUM:
        pytest.skip("there is no chromium on PATH")
    with browser.started() as started:
        yield started


def phalanx(*arguments):
    return subprocess.run([sys.executable, "-m", "phalanx", *arguments], capture_output=True, text=True, timeout=120)


def opened(chromium, folder):
    done = phalanx("report", folder)
    assert (done.returncode, done.stderr) == (0, "")
    page = Path(done.stdout.splitlines()[0])
    tab = browser.Tab(chromium, page)
    assert tab.faults == []
    return tab, made_up.figures_of(page)


def named(figure, name):
    [found] = [trace for trace in figure["data"] if trace.get("name", "").startswith(name)]
    return found


def exit_as_python_does():
    """A forked rank would skip the hooks in which it notes that it has left."""
    Finalize(None, atexit._run_exitfuncs, exitpriority=0)


def fail():
    raise ValueError(MARKUP)


def test_a_finished_job_shows_its_own_numbers_also_after_a_start_that_had_nothing_to_do(chromium, tmp_path):
    job = tiny.write_job(tmp_path, rows=18, data={"validation": 2, "packed": False}, batch_size=4, epochs=2)
    for _ in range(2):
        run(job, first=[exit_as_python_does])
    tab, figures = opened(chromium, out := tmp_path / "out")
    assert tab.drawn == [*CURVES, "timeline", "waits"]
    assert "No problem found" in tab.text("#verdict") and "the job finished" in tab.text("#verdict")
    assert tab.page.locator("#verdict").bounding_box()["y"] < tab.page.locator("#loss").bounding_box()["y"]
    lines = tiny.read_metrics(out)
    for line in lines:
        line |= {"throughput": line["tokens"] / line["seconds"], "memory": line["peak_memory_bytes"] / 2**30}
    for name in CURVES:
        assert figures[name]["data"][0]["x"] == list(range(1, 9))
        assert figures[name]["data"][0]["y"] == pytest.approx([line[name] for line in lines], rel=1e-5)
    assert named(figures["loss"], "validation")["x"] == [4, 8]
    assert all(set(named(figures["timeline"], kind)["y"]) == {0, 1} for kind in ("forward", "backward", "waiting"))
    for slices in slices_of(out / "report.trace.json", ranks=2):
        assert [each["name"] for each in slices if each["cat"] == "step"][-3:] == ["step 6", "step 7", "step 8"]

    (chart := tab.page.locator("#loss")).scroll_into_view_if_needed()
    chart.drag_to(chart, source_position={"x": 300, "y": 150}, target_position={"x": 600, "y": 150}, force=True)
    tab.page.wait_for_function("() => lr.layout.xaxis.range[0] > 2 && lr.layout.xaxis.range[1] < 6")
    tab.page.click("[data-log=loss]")
    tab.page.wait_for_function("() => loss.layout.yaxis.type == 'log'")
    assert tab.faults == []


def test_a_crash_after_a_restart_names_its_rank_and_shows_who_waited(chromium, tmp_path):
    job = write_job(tmp_path, checkpoint={"every": "1h"})
    run(job, first=[partial(before_call, "train_step", 3, signal.SIGTERM)], code=75)
    run(job, first=[partial(before_call, "train_step", 5, fail, 1)], code=None)
    tab, figures = opened(chromium, out := tmp_path / "out")
    assert "rank_exception on rank 1 at step 8" in tab.text("#verdict h2")
    assert tab.text("#verdict .summary") == examine([out]).findings[0].summary == f"rank 1 raised ValueError: {MARKUP}"
    assert "stopped by SIGTERM" in tab.text("#starts")
    assert figures["loss"]["data"][0]["x"] == list(range(1, 8))
    error, (start, end) = named(figures["timeline"], "error"), figures["timeline"]["layout"]["xaxis"]["range"]
    assert 1 in error["y"] and start < error["x"][error["y"].index(1)] <= end
    assert 0 in named(figures["timeline"], "wait that did not end")["y"]
    assert len(slices_of(out / "report.trace.json", ranks=2)) == 2


@pytest.mark.parametrize("schedule", ["1f1b", pytest.param("zbv", marks=pytest.mark.full)])
def test_a_pipelines_schedule_is_drawn_as_it_ran(chromium, tmp_path, schedule):
    engine = {"pipeline": {"size": 2, "schedule": schedule}, "micro_batch_size": 1, "zero": {"stage": 0}}
    model = tiny.save(tmp_path / "base", num_hidden_layers=4)
    job = tiny.write_job(tmp_path, model=model, data={"packed": False, "validation": 2}, batch_size=4, engine=engine)
    run(job, "max_steps=2", first=[exit_as_python_does])
    tab, figures = opened(chromium, tmp_path / "out")
    assert tab.drawn[-1] == "schedule"
    assert f"{schedule}, step 2 as it ran: 4 micro-batches" in tab.text("figure:has(#schedule) figcaption")
    boxes = sorted(
        (start, lane, trace["name"][0] + text)
        for trace in figures["schedule"]["data"]
        for start, lane, text in zip(trace["base"], trace["y"], trace["text"], strict=True)
    )
    orders = [" ".join(name for _, its, name in boxes if its == lane) for lane in (0, 1)]
    if schedule == "1f1b":
        assert orders == ["f0 f1 b0 f2 b1 f3 b2 b3", "f0 b0 f1 b1 f2 b2 f3 b3"]
    else:
        assert [sorted(order.split()) for order in orders] == [sorted([k + n for k in "fbw" for n in "0123"] * 2)] * 2
        assert figures["schedule"]["layout"]["yaxis"]["ticktext"] == ["rank 0, stages 0, 3", "rank 1, stages 1, 2"]


def test_a_rollback_shows_the_rise_that_was_given_up(chromium, tmp_path):
    run(write_job(tmp_path), "guard.action=rollback", first=[poisoned(9), exit_as_python_does], ranks=1)
    _, figures = opened(chromium, tmp_path / "out")
    training, given_up = figures["loss"]["data"]  # and no mark for a loss that is not finite
    assert given_up["x"] == [step for step, loss in enumerate(training["y"], 1) if loss is None] == list(range(9, 20))
    assert [(shape["x0"], shape["x1"]) for shape in figures["loss"]["layout"]["shapes"]] == [(8.5, 19.5)]


@pytest.mark.full
def test_a_job_that_still_runs(chromium, tmp_path):
    pause = partial(before_call, "train_step", 4, partial(time.sleep, 100))
    with Running(write_job(tmp_path), first=[pause], ranks=1) as job:
        assert job.wait_for(
            lambda: (path := tmp_path / "out/metrics.jsonl").exists() and '"step": 3' in path.read_text()
        )
        tab, figures = opened(chromium, tmp_path / "out")
    assert "still running" in tab.text("#verdict")
    assert (figures["loss"]["data"][0]["x"], tab.drawn) == ([1, 2, 3], [*CURVES, "timeline"])


def test_a_script_has_its_last_steps_from_its_records(chromium, tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    done = phalanx("run", "--nproc", "2", "--run-dir", tmp_path / "run", script)
    tab, figures = opened(chromium, tmp_path / "run")
    assert tab.drawn == [*CURVES, "timeline", "waits"]
    for name, values in zip(CURVES, zip(*json.loads(done.stdout), strict=True), strict=False):
        assert figures[name]["data"][0]["y"] == pytest.approx(values, rel=1e-4)


def test_the_stored_records_of_a_hang(chromium, tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "failures/format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    tab, figures = opened(chromium, tmp_path)
    [finding] = examine([tmp_path]).findings
    assert finding.summary == tab.text("#verdict .summary")
    assert tab.text("#verdict p code") == "timeout"
    assert tab.drawn[:3] == ["throughput", "memory", "timeline"]
    assert named(figures["timeline"], "wait that did not end")["y"] == [1 - finding.ranks[0]]


def test_text_from_the_run_stays_text(chromium, tmp_path):
    (folder := tmp_path / MARKUP.replace("/", "")).mkdir()
    (folder / "resolved.yaml").write_text(f"model: {MARKUP}\n")
    events = [
        [made_up.START, 1, "do", MARKUP],
        [made_up.START + 1, 1, "op", "g", "0:1:1", 1, "k", None, [], "t", MARKUP],
    ]
    failure = {"time": made_up.START + 2, "step": 1, "type": "E", "message": MARKUP, "frames": [[MARKUP, 1, "\udc80"]]}
    made_up.write_record(folder, 0, 1, events, ending={"failure": failure}, host=MARKUP)
    tab, figures = opened(chromium, folder)
    assert tab.text("h1") == folder.name
    assert all(MARKUP in tab.text(part) for part in ("header p", "#verdict .summary", "#verdict pre", "#settings"))
    assert len(figures["timeline"]["data"]) == 3
    for curve in range(3):
        tab.page.evaluate("curveNumber => Plotly.Fx.hover('timeline', [{curveNumber, pointNumber: 0}])", curve)
        tab.page.wait_for_function(
            "text => timeline.querySelector('.hovertext')?.textContent.includes(text)", arg=MARKUP
        )
        assert tab.page.locator("a, img").count() == 0
        tab.page.evaluate("() => Plotly.Fx.unhover('timeline')")
    assert (tab.page.evaluate("() => window.ran"), tab.faults) == (None, [])
    assert slices_of(folder / "report.trace.json", ranks=1)[0][0]["name"] == MARKUP


def test_a_large_run_stays_small_and_keeps_its_spike_and_its_culprit(chromium, tmp_path):
    ranks, steps = 40, 10_000  # benchmarks/report.py checks the same of 512 and 100,000
    made_up.write_metrics(tmp_path, steps, {7777: {"loss": 9.5, "grad_norm": None}, 8888: {"seconds": 100}})
    made_up.write_records(tmp_path, ranks, steps, slow=ranks - 3)
    tab, figures = opened(chromium, tmp_path)
    assert tab.drawn == [*CURVES, "all_ranks", "timeline", "waits"]
    loss, speed = figures["loss"]["data"][0], figures["throughput"]["data"][0]
    assert (loss["y"][loss["x"].index(7777)], speed["y"][speed["x"].index(8888)]) == (9.5, 10485.8)
    assert named(figures["grad_norm"], "not finite")["x"] == [7777]
    assert all(tab.text(f"#{name} .ytick:has(tspan)") == f"rank {ranks - 3}" for name in tab.drawn[-3:])
    waits = [sum(row) for row in figures["waits"]["data"][0]["z"]]
    assert (len(waits), waits.index(min(waits))) == (ranks, ranks - 3)
    assert (tmp_path / "report.html").stat().st_size < 7e6 and (tmp_path / "report.trace.json").stat().st_size < 30e6
    slices_of(tmp_path / "report.trace.json", ranks)
