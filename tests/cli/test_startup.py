"""What `phalanx train` checks and prints before it imports torch."""

import os
import subprocess
import sys

import pytest

from phalanx import cli
from phalanx.cli.startup import require_data
from phalanx.errors import DataError
from phalanx.finetune.data.config import DataConfig

# Ends the command at its first import of torch, without a flush, so only what was written by then is seen.
UNTIL_TORCH = """
import os, sys
sys.addaudithook(lambda event, args: event == "import" and args[0].partition(".")[0] == "torch" and os._exit(9))
from phalanx.cli import main
try:
    main()
finally:
    assert "torch" not in sys.modules
"""
RANK = {"WORLD_SIZE": "2", "LOCAL_RANK": "0"}
TWO_NODES = ["--nnodes=2", "--master-addr=127.0.0.1"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "job.yaml").write_text("model: m\ndata: {path: 'data/deep/a[1].jsonl'}\n")
    (tmp_path / "data/deep").mkdir(parents=True)
    (tmp_path / "empty/inner").mkdir(parents=True)
    os.mkfifo(tmp_path / "data/deep/a[1].jsonl")  # opening it would block


def until_torch(*arguments):
    command = [sys.executable, "-c", UNTIL_TORCH, "train", "job.yaml", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=100)
    return done.returncode, done.stdout, done.stderr


@pytest.mark.parametrize("flags", [[], ["--nproc=2"], ["--nproc=auto"], ["--preview"]])
def test_missing_data_is_refused_before_torch_is_imported(flags, tmp_path):
    assert until_torch("data.path=b.jsonl", *flags) == (2, "", f"phalanx: b.jsonl: no such file in {tmp_path}\n")


@pytest.mark.parametrize("flags", [[], ["--nproc=auto"]])
def test_the_first_line_comes_before_torch_is_imported(flags):
    assert until_torch(*flags) == (9, "starting job.yaml\n", "")


@pytest.mark.parametrize("path", ["data", "~/data", "data/deep/a[1].jsonl", "data/**/*.jsonl", "org/name", "name"])
def test_files_folders_patterns_and_hub_names_pass(path):
    require_data(DataConfig(path=path))


@pytest.mark.parametrize(
    ("path", "message"),
    [
        *((path, "no such file") for path in ("a.csv.gz", "org/a.jsonl", "data/absent", "~/absent", "/absent/a")),
        *((pattern, "no such file") for pattern in ("data/*.csv", "empty/*")),
        ("empty", "it holds no data files"),
    ],
)
def test_a_path_that_leads_to_no_file_is_refused(path, message):
    with pytest.raises(DataError, match=message):
        require_data(DataConfig(path=path))


@pytest.fixture
def start(monkeypatch, capfd):
    """Runs the command up to the point where it would launch or train, and returns its output."""
    monkeypatch.setattr(cli, "launch", lambda *_, **__: 7)
    monkeypatch.setattr("phalanx.cli.rank.run_job", lambda *_, **__: 7)

    def run(arguments, variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        assert cli.app(["train", "job.yaml", *arguments], standalone_mode=False) == 7
        return capfd.readouterr()

    return run


@pytest.mark.parametrize(
    ("flags", "variables", "speaks"),
    [
        (["--nproc=2"], {}, True),
        ([], RANK | {"RANK": "0", "PHALANX_LAUNCHER": "folder"}, False),
        ([], RANK | {"RANK": "0"}, True),
        ([], RANK | {"RANK": "1"}, False),
        ([], {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "0"}, True),
        ([], {"SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": "1"}, False),
        ([], {"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_RANK": "1", "SLURM_PROCID": "0"}, False),
        ([*TWO_NODES, "--node-rank=0"], {}, True),
        ([*TWO_NODES, "--node-rank=1"], {}, False),
    ],
)
def test_one_process_of_a_job_prints_the_first_line(start, flags, variables, speaks):
    assert start(flags, variables).out == ("starting job.yaml\n" if speaks else "")


def test_a_node_without_the_data_says_so_and_does_not_leave_the_others_waiting(start):
    errors = start(["data.path=b.jsonl", *TWO_NODES, "--node-rank=1"], {}).err
    assert errors.startswith("phalanx: b.jsonl: no such file") and "still joins the others" in errors
