"""The ring and its reader, and where records go."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import phalanx
from phalanx.diagnose.doctor.formatting import render, to_json
from phalanx.diagnose.doctor.records import explain_records
from phalanx.diagnose.doctor.records.loading import RankRecord
from phalanx.errors import DataError
from phalanx.record import find_records, folders, ring
from phalanx.record.attempt import Identity
from phalanx.record.recorder import Recorder

FORMAT_1 = Path(__file__).parent / "format-1.tar.xz"
SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=60)


def recording(folder, rank=0, size=1):
    recorder = Recorder()
    recorder.ring = ring.Ring(folders.ring_path(Path(folder), rank), asdict(Identity(rank, size, rank, size)))
    return recorder


def unpacked(folder):
    shutil.unpack_archive(FORMAT_1, folder, filter="data")
    return find_records(Path(folder))


def test_a_record_of_format_1_opens_whole(tmp_path):
    """Two ranks at ZeRO-3, of which rank 1 entered an endless loop in step 4."""
    verdict = explain_records(folder := unpacked(tmp_path))
    [finding] = verdict.findings
    assert (finding.kind, finding.ranks, finding.step, len(verdict.remarks)) == ("missing_rank", (1,), 4, 1)
    assert "in endless_loop" in finding.evidence[0].text
    rank = RankRecord.read(folders.ring_path(folder, 0))
    [(operation, state)] = rank.unfinished.values()
    assert (operation.kind, operation.shape, operation.dtype, state) == ("reduce_scatter", [960], "float32", "wait")
    assert (operation.what, list(operation.members)) == ("reduction of 0.up.weight .. 5.down.bias", [0, 1])
    assert [step.number for step in rank.steps] == [1, 2, 3] and rank.heartbeat.memory > 2**20


def test_the_ring_keeps_its_size_and_its_newest_events(tmp_path):
    recorder, count = recording(tmp_path), 3 * ring.EVENTS.lines + 5
    for index in range(count):
        recorder.note("call", f"call {index}")
    path = folders.ring_path(tmp_path, 0)
    assert path.stat().st_size == ring.EVENTS.end
    assert [name for _, name in RankRecord.read(path).calls] == [
        f"call {n}" for n in range(count - ring.EVENTS.lines, count)
    ]


@SEEDED
@given(st.text(st.characters(), max_size=3000))
def test_any_text_is_kept_whole_or_by_its_ends(text):
    with tempfile.TemporaryDirectory() as folder:
        recorder = recording(folder)
        recorder.note("do", text)
        recorder.fail(ValueError(text * 9))
        rank = RankRecord.read(folders.ring_path(Path(folder), 0))
    assert rank.doing[1] == text or (len(text) > 15 and rank.doing[1].startswith(text[:3]) and "..." in rank.doing[1])
    assert rank.failure["type"] == "ValueError"


@pytest.mark.parametrize(("layer", "kinds"), [(10, []), (11, ["collective_mismatch"])])
def test_long_names_are_compared_as_far_as_both_lines_hold_them(layer, kinds, tmp_path):
    name = "base_model.model.model.layers.{}.self_attn.q_proj.lora_A.default.weight"
    for rank, number in enumerate((10, layer)):
        recorder, what = recording(tmp_path, rank, 2), f"reduction of {name.format(number)} .. {name.format(12)}"
        recorder.step = 10 ** (4 * rank)  # which leaves less of the line
        recorder.note("done", recorder.note("op", "data#1", "0:2:1", 1, "reduce_scatter", None, [9], "float32", what))
        recorder.end(left=True)
    assert [finding.kind for finding in explain_records(tmp_path).findings] == kinds


def test_a_lost_connection_of_the_scripts_own_is_no_secondary_error(tmp_path):
    recording(tmp_path, 0, 2).fail(RuntimeError("the upload failed: Connection reset by peer"))
    recording(tmp_path, 1, 2).end(left=True)
    assert [(each.kind, each.ranks) for each in explain_records(tmp_path).findings] == [("rank_exception", (0,))]


@SEEDED
@given(st.integers(0, 1), st.lists(st.tuples(st.integers(0, 90_000), st.binary(min_size=1, max_size=300)), max_size=8))
def test_damage_to_a_record_never_blames_the_rank_that_waited(number, damage):
    with tempfile.TemporaryDirectory() as scratch:
        with folders.ring_path(folder := unpacked(scratch), number).open("r+b") as file:
            for offset, garbage in damage:
                file.seek(offset)
                file.write(garbage)
        verdict = explain_records(folder)
    assert verdict.status != "healthy"
    assert number == 0 or all(finding.ranks in ((1,), ()) for finding in verdict.findings)


def crash_on_rank_1(folder):
    """Records a job in which rank 0 waits for rank 1, which has raised an error. Returns the ranks' recorders."""
    recorders = [recording(folder, rank, 2) for rank in range(2)]
    for recorder in recorders:
        recorder.note("call", "engine.train_step()")
        recorder.end_step(1, 0)
        recorder.heartbeat(0)
    recorders[0].note("op", "data#1", "0:2:1", 1, "all_reduce", None, [9], "float32", "reduction")
    recorders[1].fail(ValueError("a bad sample"))
    return recorders


REGIONS = {name: getattr(ring, name) for name in ("IDENTITY", "HEARTBEAT", "ENDING", "STEPS", "EVENTS")}


@pytest.mark.parametrize("nonsense", [7, [[]] * 11, "a text that is no line"], ids=["number", "list", "text"])
@pytest.mark.parametrize("region", REGIONS)
def test_a_whole_line_of_nonsense_costs_only_its_own_record(region, nonsense, tmp_path):
    crash_on_rank_1(tmp_path)[0].ring.write(REGIONS[region], 0, nonsense)
    verdict = explain_records(tmp_path)
    assert [(each.kind, each.ranks) for each in verdict.findings] == [("rank_exception", (1,))]
    assert verdict.remarks[:2] == (
        f"{folders.ring_path(tmp_path, 0)}: it is damaged",
        "there is no usable record of rank 0",
    )


@pytest.mark.parametrize("region", REGIONS)
def test_nonsense_in_any_field_gets_a_message_or_a_verdict_that_names_no_other_rank(region, tmp_path):
    """The lines keep their form and checksum, so the nonsense gets past the reader and into the analysis."""
    explained = 0
    for rank in range(2):
        crash_on_rank_1(tmp_path)
        lines = ring.read_region(ring.read_file(folders.ring_path(tmp_path, rank)), REGIONS[region])
        for line in lines:
            index = line[0] if region == "EVENTS" else 0
            for damaged in with_one_field_replaced(line):
                crash_on_rank_1(tmp_path)[rank].ring.write(REGIONS[region], index, damaged)
                try:
                    verdict = explain_records(tmp_path)
                except DataError as error:
                    assert str(error).startswith(f"{tmp_path}: its records are damaged"), damaged
                    continue
                assert render(verdict) and json.loads(to_json(verdict))["status"] != "healthy", damaged
                blamed = [each.ranks for each in verdict.findings]
                assert blamed == [(1,)] if rank == 0 else set(blamed) <= {(1,)}, damaged
                explained += bool(blamed)
    assert explained


def with_one_field_replaced(value):
    """Yields copies of a JSON list or object, each with one value at any depth replaced by nonsense."""
    for key in value if isinstance(value, dict) else range(len(value)):
        nested = with_one_field_replaced(value[key]) if isinstance(value[key], dict | list) else ()
        for nonsense in (None, -1, 1e308, "x", [[]], *nested):
            damaged = value.copy()
            damaged[key] = nonsense
            yield damaged


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "it is empty"),
        (b"phalanx rec", "it is cut short"),
        (b"phalanx record 1".ljust(40), "it is cut short or damaged"),
        (b"phalanx record 2".ljust(4000), "it has format '2', and this version of Phalanx reads format 1"),
        (b"\x80\x04 a pickle", "it is not a Phalanx record"),
        (b"phalanx record 1".ljust(ring.MOST_BYTES + 1), "it is larger than 16 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_record_gets_a_message(content, message, tmp_path):
    folders.ring_path(tmp_path, 0).write_bytes(content)
    done = subprocess.run([sys.executable, "-m", "phalanx", "doctor", tmp_path], capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1) and message in done.stderr


def test_only_old_attempts_that_have_ended_are_removed(tmp_path):
    attempts = [folders.attempt_folder(tmp_path, folders.new_attempt()) for _ in range(folders.KEPT + 2)]
    (mine := tmp_path / "records" / "0 my notes").mkdir()
    for folder in (mine, *attempts[1:]):
        os.utime(folder, (0, 0))
    folders.prune(tmp_path / "records")
    assert sorted((tmp_path / "records").iterdir()) == [mine, attempts[0], *attempts[2:]]


def test_a_run_dir_that_cannot_be_made_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(phalanx.ConfigError, match=r"run_dir: cannot write records in .*: Not a directory"):
        phalanx.Engine(torch.nn.Linear(1, 1), config={"run_dir": tmp_path / "file"})


def test_nodes_keep_their_own_records_where_the_working_folder_is_read_only(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert folders.default_run_dir(spans_hosts=True) == tmp_path / "phalanx-runs"
    monkeypatch.setattr(os, "access", lambda *_: False)  # no mode stops root
    assert folders.default_run_dir(spans_hosts=True) == folders.default_run_dir(spans_hosts=False)
