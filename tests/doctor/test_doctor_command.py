import gzip
import json
import os
import random
import subprocess
import sys
import tarfile
import threading
from pathlib import Path

import pytest

from phalanx import DataError
from phalanx.diagnose.doctor import examine, inputs
from phalanx.diagnose.doctor.records import explain_records

pytestmark = pytest.mark.timeout(60)

SHARED = Path(__file__).parents[3] / "shared"
FAILED = b"step 4/9 loss 2.0\n[rank3]: OSError: [Errno 28] No space left on device: '\x1b]0;title\x07\xc2\x9b\xff'\n"
EXPECTED = [
    pytest.param(path.parent / each["file"], each, id=each["file"])
    for path in SHARED.glob("*/expected.json")
    for each in json.loads(path.read_text())
]


def doctor(*arguments, given=b"", python=()):
    command = [sys.executable, *python, "-m", "phalanx", "doctor", *map(str, arguments)]
    return subprocess.run(command, input=given, capture_output=True, timeout=50)


@pytest.mark.parametrize(("path", "expected"), EXPECTED)
def test_public_samples(path, expected):
    verdict = examine([path])
    kinds = [finding.kind for finding in verdict.findings]
    assert verdict.status in expected["status"]
    assert set(expected.get("includes", ())) <= set(kinds)
    if "first" in expected:
        first = verdict.findings[0]
        assert first.kind == expected["first"]
        assert list(first.ranks) == expected.get("ranks", list(first.ranks))
        assert set(first.ranks) <= set(expected.get("ranks_within", first.ranks))
        if "step_between" in expected:
            assert expected["step_between"][0] <= first.step <= expected["step_between"][1]


def test_a_piped_gzip_gives_json_and_imports_no_torch():
    result = doctor("-", "--json", given=gzip.compress(FAILED), python=["-X", "importtime"])
    (finding,) = json.loads(result.stdout)["findings"]
    assert result.returncode == 1
    assert finding.keys() == {"kind", "ranks", "step", "summary", "advice", "evidence"}
    assert (finding["kind"], finding["ranks"], finding["step"]) == ("disk_full", [3], 4)
    assert (finding["evidence"][0]["file"], finding["evidence"][0]["line"]) == ("<stdin>", 2)
    assert not [line for line in result.stderr.splitlines() if line.endswith(b" torch")]


def test_no_control_character_reaches_the_terminal():
    text = doctor("-", given=FAILED).stdout.decode()
    assert text.startswith("problem: disk_full on rank 3 at step 4\n")
    assert text.replace("\n", "").isprintable()


def test_exit_codes(tmp_path):
    assert doctor("-", given=b"step 9/9 loss 2.0\n").returncode == 0
    result = doctor(tmp_path / "absent.log")
    assert (result.returncode, result.stdout) == (2, b"")
    assert result.stderr.decode() == f"phalanx: {tmp_path}/absent.log: No such file or directory\n"


def test_a_named_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=(FAILED,), daemon=True).start()
    assert examine([pipe]).findings[0].kind == "disk_full"


def test_a_gzip_that_is_cut_short_is_read_as_far_as_it_goes(tmp_path):
    packed = gzip.compress(FAILED + random.Random(0).randbytes(9000).hex().encode())
    (path := tmp_path / "job.log").write_bytes(packed[:-2000])
    verdict = examine([path])
    assert verdict.findings[0].kind == "disk_full"
    assert "cut short" in verdict.remarks[0]


REFUSED = {
    "job.log": (b" \n", "is empty"),
    "model.bin": (random.Random(0).randbytes(5000), "is not a log"),
    "ds_config.json": (b'{"zero_optimization": {"stage": 3}}', "is not a log"),
    "state.pkl": (b"\x80\x02}q\x00.", "no Flight Recorder dump"),
    "trace_0": (b'{"entries": [{"pg_id"', "cut short"),
    "trace_1": (b'{"entries": [{"state": "started"}]}', "it lacks the field 'pg_id'"),
    "trace_2": (b'{"entries": [{"pg_id": 0, "seq_id": "n/a"}]}', "not of the type that torch writes"),
    "damaged.gz": (b"\x1f\x8b\x08\x00", "damaged gzip"),
    "endless.log": (gzip.compress(b"a" * 2**20) * 4096, "has a line of over 16 MiB"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_read_is_refused_with_the_reason(tmp_path, name):
    data, reason = REFUSED[name]
    (tmp_path / name).write_bytes(data)
    with pytest.raises(DataError, match=reason):
        examine([tmp_path / name])


def test_a_gzip_bomb_is_refused_by_its_ratio(tmp_path):
    (path := tmp_path / "job.log").write_bytes(gzip.compress((b"a" * 2**20 + b"\n") * 4) * 1000)
    with pytest.raises(DataError, match="unpacks to over 400 times"):
        examine([path])


def test_a_huge_file_is_refused_by_its_size(tmp_path):
    (path := tmp_path / "job.log").write_bytes(FAILED)
    os.truncate(path, inputs.MOST_LOG + 1)
    with pytest.raises(DataError, match="over the limit of 4,096 MiB"):
        examine([path])


def test_an_output_dir_is_explained_by_its_records_and_its_metrics(tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "failures" / "format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    folder = next(tmp_path.rglob("rank-*.record")).parent
    of_records = examine([folder]).findings
    lines = (json.dumps({"step": step, "loss": 2.0 if step < 40 else 8.0}) for step in range(1, 80))
    (folder / "metrics.jsonl").write_text("\n".join(lines))
    rise, *rest = examine([folder]).findings
    assert (rise.kind, rise.step) == ("divergence", 40)
    assert tuple(rest) == of_records == explain_records(folder).findings


def test_a_folder_with_nothing_to_read(tmp_path):
    with pytest.raises(DataError, match="there is no log, dump or record"):
        examine([tmp_path])
