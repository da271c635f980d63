"""The process's hooks are ours only while something of Phalanx's is open, and no crash goes unreported for that."""

import faulthandler
import os
import signal
import subprocess
import sys
from contextlib import suppress

import pytest
import torch
from failures.unwatched import unwatched

import phalanx
from phalanx.diagnose.doctor import examine
from phalanx.record import exits, folders


def open_engine(folder):
    return phalanx.Engine(torch.nn.Linear(1, 1), config={"run_dir": folder, "device": "cpu"})


def run(size, folder, script):
    with unwatched(size, folder, script, folder) as job:
        return job.wait(), job.said


def open_and_close_engines(folder):
    faulthandler.disable()
    original = sys.excepthook
    for _ in range(2):
        first, second = open_engine(folder), open_engine(folder)
        first.close()
        assert sys.excepthook is not original and faulthandler.is_enabled()
        second.close()
        assert sys.excepthook is original and not faulthandler.is_enabled()
    if sys.platform == "linux":
        assert not faulthandler.unregister(signal.SIGRTMIN + 9)


def catch_an_error(folder):
    original = sys.excepthook
    with suppress(KeyError), open_engine(folder):
        raise KeyError
    with pytest.raises(phalanx.ConfigError):
        open_engine(folder / "log")
    assert sys.excepthook is original


def set_hooks_of_its_own(folder):
    faulthandler.enable(sys.__stderr__)
    calls = []
    sys.excepthook = lambda *_: calls.append("original")
    with open_engine(folder):
        ours = sys.excepthook
        sys.excepthook = chained = lambda *error: ours(*error)
    assert sys.excepthook is chained and faulthandler.is_enabled()
    chained(KeyError, KeyError(), None)
    assert calls == ["original"] and examine([folder]).status == "healthy"


def wrap_and_unwrap_exit(_):
    original = sys.exit
    exits.note_exit_codes()
    exits.note_exit_codes()
    assert sys.exit is not original
    exits.stop_noting_exit_codes()
    assert sys.exit is original


@pytest.mark.parametrize(
    ("size", "script"),
    [
        (1, open_and_close_engines),
        (2, open_and_close_engines),
        (1, catch_an_error),
        (1, set_hooks_of_its_own),
        (1, wrap_and_unwrap_exit),
    ],
)
def test_a_script_gets_its_hooks_back(size, script, tmp_path):
    codes, said = run(size, tmp_path, script)
    assert codes == [0] * size and "Traceback" not in said, said


def crash_after_closing(folder):
    with open_engine(folder) as engine:
        rank = engine.rank
    if rank == 1:
        raise ValueError("a bad sample")


def crash_in_a_with_block(folder):
    with open_engine(folder) as engine:
        if engine.rank == 1:
            raise ValueError("a bad sample")
        engine.predict(torch.ones(1, 1))


@pytest.mark.parametrize("script", [crash_after_closing, crash_in_a_with_block])
def test_a_crash_is_reported_with_one_traceback_after_the_engine_has_closed(script, tmp_path):
    codes, said = run(2, tmp_path, script)
    assert codes[1] == 1 and "problem: rank_exception on rank 1" in said, said
    assert said.count("Traceback") == 1, said


def crash_in_native_code_in_a_second_engine(folder):
    faulthandler.disable()
    open_engine(folder).close()
    with open_engine(folder):
        signal.raise_signal(signal.SIGSEGV)


def test_a_segmentation_fault_leaves_its_stack(tmp_path):
    assert run(1, tmp_path, crash_in_native_code_in_a_second_engine)[0] == [-signal.SIGSEGV]
    [finding] = examine([tmp_path]).findings
    assert "crash_in_native_code_in_a_second_engine" in finding.evidence[-1].text


CRASHES_AFTER_CLOSING = """
import sys, torch, phalanx
phalanx.Engine(torch.nn.Linear(1, 1), config={"device": "cpu"}).close()
assert not type(sys.excepthook).__module__.startswith("phalanx")
raise phalanx.ConfigError("a bad setting")
"""


def test_the_launcher_reports_a_crash_after_the_hook_was_removed_and_does_not_restart(tmp_path):
    (script := tmp_path / "script.py").write_text(CRASHES_AFTER_CLOSING)
    flags = ["--nproc", "1", "--max-restarts", "1", "--run-dir", tmp_path]
    command = [sys.executable, "-m", "phalanx", "run", *flags, script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=170)
    assert done.returncode == 1 and "rank 0 raised ConfigError: a bad setting" in done.stderr, done.stderr
    assert "restart 1" not in done.stderr


def test_the_launcher_hears_of_a_bad_config_before_any_engine_exists(tmp_path):
    command = [sys.executable, "-c", "import phalanx; raise phalanx.ConfigError('a bad setting')"]
    subprocess.run(command, env=os.environ | {folders.LAUNCHER: str(tmp_path)}, capture_output=True, timeout=60)
    assert (tmp_path / folders.REPEATS).exists()
