"""A rank that fails ends the job, even where ending the default process group would block as NCCL's does."""

import subprocess
import sys

import pytest

SCRIPT = """
import sys, threading, torch, torch.distributed as dist, phalanx
api, fault, blocks = sys.argv[1:]
dist.destroy_process_group = lambda *_: print("destroyed", flush=True) or fault == "none" or threading.Event().wait()
if "abort" in blocks:
    dist.distributed_c10d._abort_process_group = lambda *_: threading.Event().wait()

model, x = torch.nn.Linear(4, 4), torch.ones(2, 4)
if api == "ps":
    import phalanx.ps
    phalanx.ps.init()
    step = lambda: phalanx.ps.push_pull(x, name="x")
else:
    optimizer, config = torch.optim.SGD(model.parameters(), 0.1), {"device": "cpu", "timeout": 600}
    engine = phalanx.Engine(model, optimizer, config, loss_fn=torch.nn.MSELoss())
    step = lambda: engine.train_step(x, x)
step()
if "threads" in blocks:  # as in the exit handlers of some releases of Python 3.12
    def refuse(_):
        raise RuntimeError("can't create new thread at interpreter shutdown")
    threading.Thread.start = refuse
if dist.get_rank() == 1 and fault == "exit":
    sys.exit(3)
if dist.get_rank() == 1 and fault == "exception":
    raise ValueError("row 17 makes no sense")
step()
"""


def launch(folder, *arguments):
    (script := folder / "script.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "phalanx", "run", "--nproc", "2", "--run-dir", folder, script, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize(
    ("api", "fault", "blocks", "words"),
    [
        ("engine", "exception", "abort", "rank_exception on rank 1"),
        ("ps", "exit", "", "on rank 1"),
        pytest.param("engine", "exit", "", "on rank 1", marks=pytest.mark.full),
        pytest.param("ps", "exception", "abort", "rank_exception on rank 1", marks=pytest.mark.full),
        pytest.param("engine", "exception", "abort, threads", "rank_exception on rank 1", marks=pytest.mark.full),
    ],
)
def test_hazard_42_a_rank_that_fails_destroys_no_group(api, fault, blocks, words, tmp_path):
    done = launch(tmp_path, api, fault, blocks)
    assert done.returncode and "destroyed" not in done.stdout and words in done.stderr, done.stderr


def test_a_clean_end_destroys_the_group_on_every_rank(tmp_path):
    done = launch(tmp_path, "engine", "none", "abort")
    assert done.returncode == 0 and done.stdout.count("destroyed") == 2, done.stderr
