"""A folder that is too small, read-only, not shared or in use, and a model that does not read back."""

import os
import re
import shutil
import signal
import socket
import subprocess
import time
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import transformers
from finetune import tiny
from finetune.jobs import Running, SmallDisk, before_call, fill, rank_runs, results, run, saved_steps

from phalanx.finetune.output import disk_space, lease
from phalanx.finetune.output.folder import OutputFolder
from phalanx.finetune.output.readback import read_back
from support.ranks import run_ranks

FULL = pytest.mark.full


@pytest.fixture
def disk(tmp_path):
    with SmallDisk(tmp_path / "disk", "16m") as disk:
        if not disk.is_mounted:
            pytest.skip("mounting a tmpfs in a namespace is not permitted here")
        yield disk


def job_on_disk(tmp_path, **keys):
    model = tiny.save(tmp_path / "base", hidden_size=64, intermediate_size=256)
    keys = {"max_steps": 4, "checkpoint": {"every": 1}, "output_dir": f"{tmp_path}/disk/out", **keys}
    return tiny.write_job(tmp_path, model=model, **keys)


def say_exact_sizes():
    disk_space.decimal = str


@pytest.mark.parametrize(
    "keys",
    [
        {},
        pytest.param({"lora": {"merge": True}}, marks=FULL),
        pytest.param({"lora": {}, "checkpoint": {"keep": 1, "every": "0.001s"}}, marks=FULL),
        pytest.param({"optimizer": {"name": "sgd"}, "checkpoint": {"every": 100}}, marks=FULL),
    ],
)
def test_a_small_disk_is_refused_and_the_space_that_is_asked_for_is_enough(tmp_path, disk, keys):
    again = partial(run, job_on_disk(tmp_path, **keys), first=[disk.enter, say_exact_sizes])
    fill(disk.outside, but=100_000)
    refused = again(code=2)
    assert (refused.err.count("\n"), "step 1/" in refused.out) == (1, False)
    needed = int(re.search(r"free and needs (\d+)", refused.err)[1])
    (disk.outside / "ballast").unlink()
    fill(disk.outside, but=needed + 8192)  # a page for the lock, and rounding
    assert "warning" not in again().out
    used = sum(path.stat().st_size for path in (disk.outside / "out").rglob("*"))
    assert needed < 2.1 * used


def test_a_resumed_job_does_without_its_last_checkpoint_and_keep_is_offered_only_if_it_helps(tmp_path, disk):
    job = job_on_disk(tmp_path)

    def again(*overrides, **options):
        shutil.rmtree(disk.outside / "out/records")  # so that each run finds the same space
        return run(job, *overrides, ranks=1, first=[disk.enter], **options)

    run(job, ranks=1, first=[disk.enter, partial(before_call, "train_step", 3, signal.SIGTERM)], code=75)
    fill(disk.outside, but=1_200_000)
    assert again("max_steps=9", code=2).err.endswith("free some space\n")
    assert again("max_steps=9", "checkpoint.keep=5", code=2).err.endswith("or lower checkpoint.keep\n")
    assert "the model is exported without the last checkpoint" in again().out
    assert (saved_steps(disk.outside / "out"), len(results(disk.outside / "out")[0])) == ([2, 3], 4)


def test_a_job_whose_export_failed_only_exports_again(tmp_path, disk):
    job = job_on_disk(tmp_path)
    filled = partial(before_call, "export", 1, partial(fill, tmp_path / "disk", but=50_000), rank=0)
    failed = run(job, first=[disk.enter, filled], code=2)
    assert (failed.err.count("\n"), "No space left on device" in failed.err) == (1, True)
    assert not (disk.outside / "out/model").exists()
    (disk.outside / "ballast").unlink()
    done = run(job, first=[disk.enter, partial(before_call, "train_step", 1, signal.SIGKILL)])
    assert "resuming after step 4 of 4; only the export is left" in done.out
    run(job, f"output_dir={tmp_path}/unbroken")
    assert results(disk.outside / "out") == results(tmp_path / "unbroken")


@FULL
def test_the_model_is_exported_when_only_the_last_checkpoint_does_not_fit(tmp_path, disk):
    filled = partial(before_call, "save", 4, partial(fill, tmp_path / "disk", but=1_000_000), rank=0)
    done = run(job_on_disk(tmp_path), first=[disk.enter, filled])
    assert "the last checkpoint could not be saved" in done.out
    assert saved_steps(disk.outside / "out") == [2, 3]
    assert len(results(disk.outside / "out")[0]) == 4


@FULL
def test_a_read_only_disk_is_refused(tmp_path, disk):
    remount = partial(subprocess.check_call, ["mount", "-o", "remount,ro", "tmpfs", tmp_path / "disk"])
    refused = run(job_on_disk(tmp_path), ranks=1, first=[disk.enter, remount], code=2)
    assert refused[1:] == ("", f"phalanx: output_dir: cannot write in {tmp_path}/disk/out: Read-only file system\n")


def in_a_folder_of_its_own(job, folder):
    os.makedirs(own := folder / os.environ["LOCAL_RANK"] / "run")
    os.chdir(own.parent)
    return rank_runs([job, "output_dir=run"])[0]


def test_a_folder_that_the_ranks_do_not_share_is_refused(tmp_path):
    (code, out, err), _ = run_ranks(2, in_a_folder_of_its_own, tiny.write_job(tmp_path), tmp_path)
    assert (code, "step 1/" in out) == (2, False)
    assert err == "phalanx: rank 1: output_dir: run is not the folder that rank 0 has; all ranks must share it\n"


def on_host(name, seconds=1.0):
    socket.gethostname = lambda: name
    lease.LEASE_SECONDS, lease.HEARTBEAT_SECONDS = seconds, seconds / 20


def pause(flag):
    """Until the file is removed."""
    flag.touch()
    while flag.exists():
        time.sleep(0.01)


def test_hazard_22_a_live_owner_blocks_and_a_dead_nodes_job_is_taken_over(tmp_path):
    job = tiny.write_job(tmp_path, max_steps=4, checkpoint={"every": 1})
    paused = partial(before_call, "train_step", 3, partial(pause, tmp_path / "paused"))
    elsewhere = partial(run, job, ranks=1, first=[partial(on_host, "second")])
    with Running(job, ranks=1, first=[partial(on_host, "first"), paused]) as owner:
        assert owner.wait_for((tmp_path / "paused").exists)
        assert f"is in use by process {owner.processes[0].pid} on first" in elsewhere(code=2).err
        assert len(tiny.read_metrics(tmp_path / "out")) == 2
    assert (tmp_path / "out/.lock").exists()
    heir = elsewhere()
    assert ("taking over after 1 s of silence" in heir.out, "resuming after step 2" in heir.out) == (True, True)
    assert not (tmp_path / "out/.lock").exists()


def test_a_job_whose_lock_is_deleted_takes_it_again_and_saves(tmp_path):
    job, lock = tiny.write_job(tmp_path, max_steps=9), tmp_path / "out/.lock"
    events = [(2, lock.unlink), (3, lock.stat), (4, lock.unlink), (4, signal.SIGTERM)]
    run(job, ranks=1, first=[partial(before_call, "train_step", *event) for event in events], code=75)
    assert (saved_steps(tmp_path / "out"), lock.exists()) == ([4], False)


def test_checkpoints_that_diverged_in_two_runs_are_all_kept(tmp_path):
    output = OutputFolder(str(tmp_path))
    output.claim(print)
    for mark in ("first", "second"):
        (output.checkpoints / "000007-step-5" / mark).mkdir(parents=True)
        assert output.set_aside(3, keep=True) == (0, None, True)
    output.release()
    kept = sorted(str(path.relative_to(output.diverged)) for path in output.diverged.glob("*/*"))
    assert kept == ["000007-step-5/first", "000008-step-5/second"]


@FULL
def test_an_owner_that_was_suspended_and_replaced_writes_nothing_more(tmp_path):
    job = tiny.write_job(tmp_path, max_steps=4, checkpoint={"every": 1})
    paused = partial(before_call, "train_step", 3, partial(pause, tmp_path / "paused"))
    with Running(job, ranks=1, first=[partial(on_host, "first"), paused]) as owner:
        assert owner.wait_for((tmp_path / "paused").exists)
        os.kill(owner.processes[0].pid, signal.SIGSTOP)
        run(job, ranks=1, first=[partial(on_host, "second")])
        (tmp_path / "paused").unlink()
        os.kill(owner.processes[0].pid, signal.SIGCONT)
        codes, _, err = owner.wait()
    assert (codes, "this job no longer holds" in err) == ([2], True)
    assert [line["step"] for line in tiny.read_metrics(tmp_path / "out")] == [1, 2, 3, 4]


@FULL
def test_a_signal_ends_the_wait_for_a_silent_owner(tmp_path):
    job = tiny.write_job(tmp_path)
    (tmp_path / "out").mkdir()
    (tmp_path / "out/.lock").touch()
    with Running(job, ranks=1) as heir:
        assert heir.wait_for(lambda: "taking over after 60 s" in heir.out)
        heir.processes[0].terminate()
        assert heir.wait().codes == [75]
    assert os.listdir(tmp_path / "out") == [".lock"]


@pytest.mark.parametrize("left", ["", "filelock/2\npi"])
def test_a_lock_whose_owner_died_while_writing_it_is_taken_over(tmp_path, monkeypatch, left):
    monkeypatch.setattr(lease, "LEASE_SECONDS", 0.2)
    monkeypatch.setattr(lease, "HEARTBEAT_SECONDS", 0.05)
    (tmp_path / ".lock").write_text(left)
    heir = lease.Lease(tmp_path)
    heir.acquire(print)
    assert heir.token in (tmp_path / ".lock").read_text()
    heir.release()


def cut_the_tokenizer_short():
    usual = transformers.PreTrainedTokenizerBase.save_pretrained

    def save_pretrained(tokenizer, folder, **options):
        usual(tokenizer, folder, **options)
        os.truncate(folder / "tokenizer.json", 100)

    transformers.PreTrainedTokenizerBase.save_pretrained = save_pretrained


@pytest.mark.parametrize(
    ("first", "lr", "message"),
    [([cut_the_tokenizer_short], 0.1, "cannot be read back"), ([], 1e39, "has a loss of nan on samples")],
)
def test_a_model_that_does_not_read_back_is_no_success(tmp_path, first, lr, message):
    failed = run(tiny.write_job(tmp_path, max_steps=1, optimizer={"lr": lr}), ranks=1, first=first, code=2)
    assert (message in failed.err, "saved" in failed.out, (tmp_path / "out/model").exists()) == (True, False, False)


@pytest.mark.parametrize("prefix", ["", "base_model.model."])
def test_a_buffer_may_be_infinite_but_no_parameter_that_shares_its_last_name(tmp_path, prefix):
    """As GPT-Neo's mask is called `bias`. peft's wrapper has the prefix, which a merged export lacks."""
    model, tokenizer = tiny.model("gpt2"), tiny.tokenizer()
    model.transformer.register_buffer("bias", torch.full([2], -torch.inf))
    trained = torch.nn.ModuleDict({"base_model": torch.nn.ModuleDict({"model": model})}) if prefix else model
    source = SimpleNamespace(config=model.config, tokenizer=tokenizer)
    inputs = SimpleNamespace(source=source, job=SimpleNamespace(lora=None))
    tokenizer.save_pretrained(tmp_path)
    model.save_pretrained(tmp_path)
    assert read_back(tmp_path, inputs, trained) is None
    model.transformer.ln_f.bias.data[0] = torch.nan
    model.save_pretrained(tmp_path)
    assert read_back(tmp_path, inputs, trained) == "transformer.ln_f.bias"
