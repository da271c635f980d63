import subprocess
import sys

import pytest

from phalanx import cli
from phalanx.cli import main
from phalanx.cli.launch.nodes import Nodes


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
        ("train --preview --check job.yaml", False, "give one of them"),
        ("train job.yaml --nprocs 2", False, "unknown option --nprocs"),
        ("run --server 1 script.py", False, "unknown option --server"),
        ("run --nproc 2 --run-dir=job.yaml/x job.yaml", False, "--run-dir job.yaml/x: Not a directory"),
        ("run --nproc-per-node 0 script.py", False, "--nproc should be a number from 1"),
        ("run --nnodes 2 script.py", False, "give --master-addr or --rdzv-endpoint"),
        ("train job.yaml --nnodes 4:1", False, "--nnodes should be a number from 1, or FEWEST:ALL"),
        ("run --nnodes 2 --node_rank 2 script.py", False, "--node-rank 2 needs --nnodes above it"),
        ("run --nnodes 2 --standalone script.py", False, "--standalone is for one node"),
        ("run --nnodes 2 --rdzv_endpoint localhost:0 script.py", False, "needs a port that every node knows"),
        ("run --rdzv-endpoint a:b script.py", False, "should be HOST or HOST:PORT"),
        ("run --rdzv-backend etcd script.py", False, "should be static or c10d"),
        ("run --rdzv-conf join_timeout=soon script.py", False, "not 'join_timeout=soon'"),
        ("train job.yaml --nnodes 2", True, "--nnodes would start a job inside each rank of another"),
        ("run script.py", False, "script.py: no such file"),
        ("run --nproc 2 script.py", True, "would start a job inside each rank of another"),
        ("train job.yaml --nproc 2", True, "--nproc would start a job inside each rank of another"),
    ],
)
def test_refusals_are_one_line(arguments, is_rank, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job.yaml").write_text("model: m\ndata: {path: org/name}\n")
    monkeypatch.setattr(sys, "argv", ["phalanx", *arguments.split()])
    if is_rank:
        monkeypatch.setenv("RANK", "0")
        monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(SystemExit) as caught:
        main()
    assert caught.value.code == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize(
    ("flags", "ranks", "nodes"),
    [
        ("--nproc 2", 2, Nodes()),
        ("--nnodes 1:1 --master-addr elsewhere --nproc_per_node=3", 3, Nodes()),
        ("--nnodes 2 --node_rank 1 --master_addr a", 1, Nodes(2, 1, "a", 29500, "a job of 2 nodes")),
        (
            "--nnodes 3 --node-rank 0 --rdzv-backend c10d --rdzv-endpoint [::1] --rdzv-id my_id --local-addr b",
            1,
            Nodes(3, None, "::1", 29400, "job 'my_id' of 3 nodes", local_address="b"),
        ),
        (
            "--nnodes 2 --rdzv_backend=c10d --rdzv_endpoint=a:7 --rdzv_conf=join_timeout=5,is_host=1,read_timeout=9",
            1,
            Nodes(2, 0, "a", 7, "a job of 2 nodes", timeout=5),
        ),
    ],
)
def test_torchruns_flags_stay_with_the_launcher_and_check_goes_to_the_ranks(flags, ranks, nodes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my_job.yaml").write_text("model: m\ndata: {path: org/name}\n")
    launches = []
    monkeypatch.setattr(cli, "launch", lambda *arguments, **_: launches.append(arguments[:3]) or 0)
    cli.app(["train", "my_job.yaml", "--check", *flags.split(), "max_steps=2"], standalone_mode=False)
    cli.app(["run", *flags.split(), "my_job.yaml", "--node_rank", "9"], standalone_mode=False)
    assert launches == [
        (["-P", "-m", "phalanx", "train", "my_job.yaml", "max_steps=2", "--check"], ranks, nodes),
        (["my_job.yaml", "--node_rank", "9"], ranks, nodes),
    ]
