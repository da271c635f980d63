import subprocess
import sys

import pytest

from phalanx.cli import main


@pytest.mark.parametrize("arguments", [["--help"], ["train", "--help"], ["train", "absent.yaml", "--nproc", "2"]])
def test_help_and_a_bad_job_import_no_torch(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "phalanx", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == (0 if "--help" in arguments else 2)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert "torch" not in imported


@pytest.mark.parametrize(
    ("arguments", "is_rank", "message"),
    [
        (
            "train job.yaml --nproc 2 batch_sise=2",
            False,
            "job.yaml: batch_sise: unknown key; did you mean 'batch_size'",
        ),
        ("train job.yaml epochs", False, "'epochs' is not an override"),
        ("train job.yaml --check", False, "does not support --check"),
        ("train --preview job.yaml", False, "does not support --preview"),
        ("train job.yaml --nprocs 2", False, "unknown option --nprocs"),
        ("run --servers 1 script.py", False, "does not support --servers"),
        ("run --nproc 2 --run-dir=x script.py", False, "does not support --run-dir"),
        ("run --nnodes 2 script.py", False, "does not support --nnodes; for several hosts, use torchrun"),
        ("run --rdzv_endpoint x script.py", False, "does not support --rdzv_endpoint"),
        ("run script.py", False, "script.py: no such file"),
        ("run --nproc 2 script.py", True, "would start a job inside each rank of another"),
        ("train job.yaml --nproc 2", True, "--nproc would start a job inside each rank of another"),
    ],
)
def test_refusals_are_one_line(arguments, is_rank, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job.yaml").write_text("model: m\ndata: {path: d.jsonl}\n")
    monkeypatch.setattr(sys, "argv", ["phalanx", *arguments.split()])
    if is_rank:
        monkeypatch.setenv("RANK", "0")
        monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(SystemExit) as caught:
        main()
    assert caught.value.code == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
