"""What the report makes of odd, damaged and very long input. No browser is needed."""

import json
import os
import random
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from report import made_up
from report.made_up import START
from report.traces import slices_of

from phalanx.diagnose.doctor import examine
from phalanx.diagnose.report import timelines, write_report
from phalanx.diagnose.report.series import thinned
from phalanx.diagnose.report.tracks import MICRO, read_tracks
from phalanx.errors import ConfigError, DataError
from phalanx.record import ring

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
ODD = [None, float("nan"), float("inf"), -1, 0, 1e308, 10**400, "1", True, [], {"a": 1}]


def figures(folder):
    return made_up.figures_of(write_report(folder, folder / "report.html")[0])


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.floats(-9, 9) | st.just(np.nan), min_size=1, max_size=300), st.integers(6, 40))
def test_thinning_keeps_the_ends_and_a_value_as_extreme_near_each_one(values, most):
    values = np.array(values)
    kept = thinned(values, most)
    assert len(kept) <= most and (kept[0], kept[-1]) == (0, len(values) - 1)
    for place in np.flatnonzero(np.isfinite(values)):
        near = values[kept[abs(kept - place) <= len(values) / (most // 2 - 1)]]
        assert np.nanmin(near) <= values[place] <= np.nanmax(near)


def test_metrics_as_a_crash_or_an_editor_leaves_them(tmp_path):
    lines = [
        '\ufeff{"step": 1, "loss": 3}',
        "",
        '{"step": 3, "loss": NaN}',
        '{"step": 2, "loss": 9}',
        '{"step": 2, "loss": 2}',
        "[1]",
        '{"step": 4, "loss": 1}',
        '{"step": 5, "lo',
    ]
    (tmp_path / "metrics.jsonl").write_text("\r\n".join(lines))
    (tmp_path / "metrics.1.jsonl").write_text('{"step": 1, "loss": 3, "lr": 9}\n')  # a job's with another learning rate
    found = figures(tmp_path)
    training, marks = found["loss"]["data"]
    assert (list(found), training["x"], training["y"], marks["x"]) == (["loss"], [1, 2, 3, 4], [3, 2, None, 1], [3])
    assert "left out: 2<" in (tmp_path / "report.html").read_text()
    assert not (tmp_path / "report.trace.json").exists()


@pytest.mark.parametrize("seed", range(8))
def test_odd_values_and_damaged_records_cost_only_themselves(tmp_path, seed):
    rng, names = random.Random(seed), ["loss", "grad_norm", "lr", "tokens", "seconds", "tflops", "peak_memory_bytes"]
    changes = {step: {name: rng.choice(ODD) for name in rng.sample(names, 3)} for step in range(2, 9)}
    made_up.write_metrics(tmp_path, 1 + seed, changes)
    made_up.write_records(tmp_path, 4, 1 + seed, recorded=2)
    _, cut, holed, empty = sorted(tmp_path.glob("records/*/*.record"))
    cut.write_bytes(cut.read_bytes()[: rng.randrange(ring.STEPS.end + 50_000)])
    with holed.open("r+b") as file:
        for _ in range(100):
            file.seek(rng.randrange(ring.STEPS.start, ring.STEPS.end + 50_000))
            file.write(b"\0")
    empty.write_bytes(b"")
    found = figures(tmp_path)
    assert found["loss"]["data"][0]["x"] == list(range(1, 2 + seed))
    lanes = [label for label in found["timeline"]["layout"]["yaxis"]["ticktext"] if "no record" not in label]
    assert {"rank 0", "rank 2"} <= set(lanes)
    assert f"have no timeline: {4 - len(lanes)}<" in (tmp_path / "report.html").read_text()
    slices_of(tmp_path / "report.trace.json", len(lanes))


def test_a_run_without_a_step_still_has_its_verdict(tmp_path):
    (tmp_path / "metrics.jsonl").touch()
    assert figures(tmp_path) == {}
    assert "No cause found" in (tmp_path / "report.html").read_text()


def test_a_wait_lasts_while_the_rank_is_blocked_and_not_while_it_overlaps(tmp_path):
    def operation(kind, what):
        return "op", "data#1", "0:2:1", 1, kind, 1, [8], "float32", what

    events = [
        (0, "do", "forward of micro-batch 0 on stage 1"),
        (1, *operation("all_gather", "weights")),
        (1, "issued", 2),
        (3, "wait", 2),
        (4, "done", 99),
        (5, "done", 2),
        (6, *operation("receive", "values")),
    ]
    made_up.write_record(
        tmp_path, 0, 2, [[START + at, 1, *rest] for at, *rest in events], ending={}, heartbeat=START + 9
    )
    [track] = read_tracks(tmp_path / "records" / made_up.ATTEMPT).values()
    work, waits = (
        [(s.start / MICRO - START, s.end / MICRO - START, s.kind) for s in its] for its in (track.work, track.waits)
    )
    assert work == [(0, 6, "forward"), (6, 9, "other engine work")]
    assert waits == [(1, 1, "waiting"), (3, 5, "waiting"), (6, 9, "wait that did not end")]
    assert "receive of float32 [8] from rank 1" in track.waits[-1].name


def test_steps_that_were_taken_again_replace_all_later_ones_and_no_step_is_made_up(tmp_path):
    taken = list(enumerate([1, 2, 3, 4, 5, 2, 3]))
    events = [[START + at, step, "do", "update"] for at, step in taken] + [[START + 6.9, 4, "call", "engine.export()"]]
    steps = [[step, 0, START + at + 1, 1.0, 0, 1, None, at, 1, 0.1] for at, step in taken]
    made_up.write_record(tmp_path, 0, 1, events, steps, heartbeat=START + 7)
    [loss] = figures(tmp_path)["loss"]["data"]
    assert (loss["x"], loss["y"]) == ([1, 2, 3], [0, 5, 6])
    assert "steps 2 to 3;" in (tmp_path / "report.html").read_text()


def test_the_records_of_a_running_job_are_drawn_up_to_the_one_that_was_read_first(tmp_path):
    for rank, last in enumerate((5, 9)):
        events = [[START + step, step, "do", "update"] for step in range(1, last + 1)]
        steps = [[step, 0, START + step + 1, 1.0, 0, 1, None] for step in range(1, last + 1)]
        made_up.write_record(tmp_path, rank, 2, events, steps, ending={}, heartbeat=time.time())
    figures(tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert "still running" in page and "steps 4 to 5;" in page
    assert examine([tmp_path]).status == "unknown"


def test_a_node_with_a_wrong_clock_is_drawn_in_step(tmp_path):
    made_up.write_records(tmp_path, 10, 5, recorded=1, clocks={8: 3600, 9: 3600})
    tracks = read_tracks(tmp_path / "records" / made_up.ATTEMPT)
    assert {track.work[0].start for track in tracks.values()} == {(START + 5) * MICRO}


def test_the_culprit_is_kept_where_ranks_are_left_out_even_without_a_record(tmp_path, monkeypatch):
    monkeypatch.setattr(timelines, "MOST_ROWS", 20)
    made_up.write_records(tmp_path, 64, 6, slow=37, recorded=1)
    assert len(rows := figures(tmp_path)["all_ranks"]["data"][0]["y"]) == 20 and "rank 37" in rows
    [record] = tmp_path.glob("records/*/rank-00011.record")
    record.unlink()
    note = {"format": 1, "size": 64, "exits": {"11": -9}, "ended": [], "signal": None}
    record.with_name("launcher-0.json").write_text(json.dumps(note))
    labels = str(figures(tmp_path)["timeline"]["layout"]["yaxis"]["ticktext"])
    assert "<b>rank 11 (no record)</b>" in labels and "'rank 37'" in labels


def test_what_is_no_run_or_no_page_is_refused_by_name(tmp_path):
    page, metrics = tmp_path / "report.html", tmp_path / "metrics.jsonl"
    with pytest.raises(DataError, match=r"has no metrics\.jsonl and no records"):
        write_report(tmp_path, page)
    made_up.write_metrics(tmp_path, 3)
    with pytest.raises(DataError, match="is a file"):
        write_report(metrics, page)
    with pytest.raises(ConfigError, match=r"does not end in \.html"):
        write_report(tmp_path, metrics)
    page.mkdir()
    with pytest.raises(ConfigError, match=r"cannot write .*report\.html: Is a directory; --output"):
        write_report(tmp_path, page)
    assert sorted(tmp_path.iterdir()) == [metrics, page]


def test_a_read_only_folder_on_a_node_without_shared_memory(tmp_path):
    (run := tmp_path / "a run").mkdir()
    made_up.write_metrics(run, 3)
    mounts = 'mount -t tmpfs -o ro tmpfs /dev/shm && mount --bind -o ro "$0" "$0" && exec "$@"'
    within = ["unshare", "--map-root-user", "--mount", "sh", "-c", mounts, run]
    if not shutil.which("unshare") or subprocess.run([*within, "true"], capture_output=True).returncode:
        pytest.skip("nothing can be mounted here")
    command = [*within, sys.executable, "-m", "phalanx", "report", run]
    refused = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert refused.returncode == 2 and "Read-only file system; --output names another place" in refused.stderr
    subprocess.run([*command, "-o", tmp_path / "page.html"], check=True, timeout=60)
    assert made_up.figures_of(tmp_path / "page.html")["loss"]["data"][0]["x"] == [1, 2, 3]


def test_the_command_writes_elsewhere_without_torch(tmp_path):
    def report(*arguments):
        command = [sys.executable, "-X", "importtime", "-m", "phalanx", "report", *arguments]
        return subprocess.run(command, capture_output=True, text=True, timeout=60, cwd=tmp_path)

    refused = report("absent")
    assert refused.returncode == 2 and "phalanx: absent: No such file or directory" in refused.stderr
    made_up.write_records(tmp_path, 2, 3)
    done = report(".", "-o", "pages/v1.2.html")
    assert (done.returncode, done.stdout) == (0, "pages/v1.2.html\npages/v1.2.trace.json\n")
    assert " plotly\n" in done.stderr and " torch\n" not in done.stderr


def test_a_record_that_is_cut_short_has_no_wait_that_did_not_end(tmp_path):
    made_up.write_records(tmp_path, 2, 3, recorded=1)
    cut, _ = sorted(tmp_path.glob("records/*/*.record"))
    cut.write_bytes(cut.read_bytes()[: ring.EVENTS.start + 6 * ring.EVENTS.width])  # between a wait and its end
    track = read_tracks(cut.parent)[0]
    assert (track.work[-1].kind, track.waits) == ("forward", [])
    assert track.work[-1].end < (START + 3.1) * MICRO


def test_a_record_of_a_rank_beyond_its_job_is_not_drawn(tmp_path):
    for rank in (0, 2):
        made_up.write_record(tmp_path, rank, 2, [[START, 1, "do", "update"]])
    assert list(read_tracks(tmp_path / "records" / made_up.ATTEMPT)) == [0]


def test_the_commands_escape_what_the_terminal_cannot_show(tmp_path):
    (run := tmp_path / "\u5b57").mkdir()
    made_up.write_records(run, 1, 2)

    def command(*arguments):
        environment = os.environ | {"PYTHONIOENCODING": "latin-1"}
        return subprocess.run([sys.executable, "-m", "phalanx", *arguments], capture_output=True, env=environment)

    for name in ("report", "doctor"):
        done, refused = command(name, run), command(name, run / "\x1b[2J")
        assert (done.returncode, rb"\u5b57" in done.stdout) == (0, True), done.stderr
        assert (refused.returncode, b"\x1b" in refused.stderr, refused.stderr.count(b"\n")) == (2, False, 1)
