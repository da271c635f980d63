"""A checkpoint is whole or invisible, is checked when loaded, and holds no code."""

import json
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import threading
import warnings
from collections import Counter
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn

import phalanx
from phalanx.checkpoint import loading, saving
from phalanx.checkpoint.tree import decode, encode
from support.models import Mlp
from support.parity import adamw, sgd
from support.ranks import Died, run_ranks
from support.resuming import assert_same_bits, start, train

STAGE_3 = {"stage": 3}


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.fixture
def saved(tmp_path):
    """An open engine, with checkpoints of steps 1 and 2 in `tmp_path`."""
    engine, loader = start()
    with engine:
        train(engine, loader, 2, lambda: engine.save(tmp_path, {"step": engine.steps}))
        yield engine


def test_the_files_are_safetensors_and_json(saved, tmp_path):
    assert names(tmp_path) == ["000001-step-1", "000002-step-2"]
    newest = tmp_path / "000002-step-2"
    assert names(newest) == ["index.json", "rank-00000.safetensors"]
    assert json.loads((newest / "index.json").read_text())["format"] == 2
    tensors = load_file(newest / "rank-00000.safetensors")
    assert_same_bits({name: tensors[f"weights/{name}"] for name in saved.model.state_dict()}, saved.full_state_dict())


def test_load_takes_the_last_saved_a_step_or_a_named_checkpoint(saved, tmp_path):
    assert [saved.load(tmp_path), saved.load(tmp_path / "000001-step-1")] == [{"step": 2}, {"step": 1}]
    saved.save(tmp_path, "rolled back", keep=2)
    assert names(tmp_path) == ["000002-step-2", "000003-step-1"]
    assert [saved.load(tmp_path), saved.steps, saved.load(tmp_path, step=2)] == ["rolled back", 1, {"step": 2}]
    with pytest.raises(phalanx.UsageError, match="no checkpoint of step 5, only of 1, 2"):
        saved.load(tmp_path, step=5, missing_ok=True)
    with pytest.raises(phalanx.UsageError, match="there is no checkpoint"):
        saved.load(tmp_path / "absent")
    assert saved.load(tmp_path / "absent", missing_ok=True) is None


def die_while_saving(folder, victim):
    engine, loader = start(zero=STAGE_3)
    train(engine, loader, 1, lambda: engine.save(folder, "whole", keep=1))
    train(engine, loader, 2)
    whole = saving.RankFile.pieces

    def half(file):
        yield from list(whole(file))[:5]
        os.kill(os.getpid(), signal.SIGKILL)

    if dist.get_rank() == victim:
        mock.patch.object(saving.RankFile, "pieces", half).start()
    with pytest.raises(phalanx.ClusterError):
        engine.save(folder, "cut short", keep=1)


@pytest.mark.parametrize("victim", [0, 1])
def test_hazard_15_a_rank_dies_while_saving(victim, tmp_path):
    assert isinstance(run_ranks(2, die_while_saving, tmp_path, victim, may_die=True)[victim], Died)
    engine, _ = start()
    with engine:
        assert engine.load(tmp_path) == "whole"
        engine.save(tmp_path)
    assert names(tmp_path) == ["000001-step-1", "000002-step-1"]


def cut_short(path):
    os.truncate(path, path.stat().st_size - 1)


def flip_a_bit(path, draw=random):
    content = bytearray(path.read_bytes())
    content[draw.randrange(len(content))] ^= 1 << draw.randrange(8)
    path.write_bytes(content)


def fall_back(folder):
    engine, loader = start(zero=STAGE_3)
    train(engine, loader, 2, lambda: engine.save(folder, engine.steps))
    if engine.is_main:
        cut_short(folder / "000002-step-2" / "rank-00001.safetensors")
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        assert engine.load(folder) == engine.steps == 1
    engine.save(folder, keep=2)
    return [str(warning.message) for warning in said]


def test_hazard_15_a_shard_is_cut_short(tmp_path):
    (message,), silent = run_ranks(2, fall_back, tmp_path)
    assert "000002-step-2 is damaged: rank-00001.safetensors has" in message and "000001-step-1 instead" in message
    assert not silent and "000001-step-1" in names(tmp_path)


def test_any_flipped_bit_or_missing_file_is_found(saved, tmp_path):
    draw, newest = random.Random(0), tmp_path / "000002-step-2"
    for path in sorted(newest.iterdir()):
        whole = path.read_bytes()
        for damage in (os.unlink, cut_short, *[lambda path: flip_a_bit(path, draw)] * 60):
            damage(path)
            with pytest.warns(UserWarning, match="is damaged"):
                assert saved.load(tmp_path) == {"step": 1}
            path.write_bytes(whole)


def test_a_folder_of_damaged_checkpoints_never_starts_anew(saved, tmp_path):
    for checkpoint in tmp_path.iterdir():
        flip_a_bit(checkpoint / "rank-00000.safetensors", random.Random(0))
    with pytest.raises(phalanx.ClusterError, match="no whole checkpoint was found"):
        saved.load(tmp_path, missing_ok=True)


def test_a_newer_format_is_refused_and_never_pruned(saved, tmp_path):
    from phalanx.checkpoint import catalog

    with mock.patch.object(catalog, "FORMAT", 3):
        saved.save(tmp_path)
    with pytest.raises(phalanx.UsageError, match="has format 3, and this Phalanx reads up to 2"):
        saved.load(tmp_path)
    (tmp_path / "notes.txt").touch()
    saved.save(tmp_path, keep=1)
    assert names(tmp_path) == ["000003-step-2", "000004-step-2", "notes.txt"]


class Wider(Mlp):
    def __init__(self):
        super().__init__()
        self.layers[-1] = nn.Linear(2, 6)


@pytest.mark.parametrize(
    ("build", "make_optimizer", "message"),
    [
        (Wider, adamw, r"it holds layers.5.weight with shape \(5, 2\), and this model with \(6, 2\)"),
        (lambda: nn.Linear(7, 5), adamw, "it has no weight"),
        (Mlp, sgd, "it was trained with AdamW"),
        (Mlp, lambda parameters: adamw(list(parameters)[1:]), "it trained gain in group 0"),
    ],
)
def test_another_runs_checkpoint_is_refused_before_anything_changes(build, make_optimizer, message, saved, tmp_path):
    engine, _ = start(build, make_optimizer, seed=9)
    with engine:
        before = engine.full_state_dict()
        with pytest.raises(phalanx.UsageError, match=f"is of another run: {message}"):
            engine.load(tmp_path)
        assert_same_bits(engine.full_state_dict(), before)


LEAVES = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.recursive(
        LEAVES,
        lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(LEAVES, inner) | st.sets(LEAVES),
        max_leaves=10,
    )
)
def test_nested_values_come_back_as_they_were(value):
    assert decode(json.loads(json.dumps(encode(value, "extra", {}), allow_nan=False)), {}.get) == value


def test_extra_holds_tensors_of_any_type_and_refuses_objects(saved, tmp_path):
    tensors = [torch.rand(2, 3).T.bfloat16(), torch.tensor(True), torch.empty(0, 2), torch.arange(3)]
    saved.save(tmp_path, {"tensors": tensors, "counts": Counter("aab")})
    extra = saved.load(tmp_path)
    assert_same_bits(extra["tensors"], tensors)
    assert extra["counts"] == Counter("aab")
    with pytest.raises(phalanx.UsageError, match=r"extra\['model'\]\[0\] is of type ReLU"):
        saved.save(tmp_path, {"model": [nn.ReLU()]})
    assert len(names(tmp_path)) == 3


def train_beside_a_stalled_save(folder):
    for zero in ({"stage": 0}, {"stage": 2}, STAGE_3):
        engine, loader = start(zero=zero)
        train(engine, loader, 1)
        then, gate, pieces = engine.full_state_dict(), threading.Event(), saving.RankFile.pieces
        with mock.patch.object(saving.RankFile, "pieces", lambda f, g=gate, p=pieces: g.wait() and p(f)):
            engine.save(mine := folder / str(zero["stage"]), extra := [torch.zeros(1)], wait=False)
            extra[0] += 1
            train(engine, loader, 3)
            assert not [name for name in names(mine) if not name.startswith(".")]
            dist.barrier()
            gate.set()
            assert engine.load(mine) == [0]
        assert_same_bits(engine.full_state_dict(), then)
        engine.close()


def test_a_background_save_holds_its_own_step_while_training_goes_on(tmp_path):
    run_ranks(2, train_beside_a_stalled_save, tmp_path)


def save_to_a_full_disk(folder):
    engine, loader = start(zero=STAGE_3)
    engine.save(folder, "first", keep=1)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    if dist.get_rank() == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, resource.RLIM_INFINITY))
    message = r"engine.save\(\) on rank 1: cannot write .*rank-00001.safetensors: File too large"
    with pytest.raises(phalanx.ClusterError, match=message):
        engine.save(folder, keep=1)
    for later in (lambda: engine.save(folder), lambda: train(engine, loader, 10_000), engine.close):
        engine.save(folder, keep=1, wait=False)
        with pytest.raises(phalanx.ClusterError, match=f"a background save failed: {message}"):
            later()


def test_a_failed_save_is_raised_on_every_rank_and_costs_no_checkpoint(tmp_path):
    run_ranks(2, save_to_a_full_disk, tmp_path)
    assert names(tmp_path) == ["000001-step-0"]


def save_slowly(folder):
    on_disk = {**STAGE_3, "offload_optimizer": "disk", "offload_dir": str(folder)}
    engine, loader = start(zero=on_disk, timeout=1)
    pieces = saving.RankFile.pieces

    def slow(file):
        for piece in pieces(file):
            threading.Event().wait(0.15 * dist.get_rank())
            yield piece

    with mock.patch.object(saving.RankFile, "pieces", slow):
        engine.save(folder)
        engine.save(folder, wait=False)
        train(engine, loader, 2)  # the first update waits for the writer
        engine.close()


def test_a_save_that_is_moving_may_outlast_the_timeout(tmp_path):
    run_ranks(2, save_slowly, tmp_path)
    assert names(tmp_path) == ["000001-step-0", "000002-step-0"]


def save_to_separate_folders(folder):
    engine, _ = start(zero=STAGE_3)
    with pytest.raises(phalanx.ClusterError, match="all ranks must share that folder"):
        engine.save(folder / str(dist.get_rank()))
    engine.save(folder / "0")
    with pytest.raises(phalanx.ClusterError, match="all ranks must share that folder"):
        engine.load(folder / str(dist.get_rank()))


def test_ranks_that_do_not_share_the_folder_are_told(tmp_path):
    run_ranks(2, save_to_separate_folders, tmp_path)


SAVE_AND_LEAVE = """
import resource, signal, sys, torch, phalanx
engine = phalanx.Engine(torch.nn.Linear(300, 300), config={"device": "cpu"})
engine.save(sys.argv[1], wait=False)
engine.load(sys.argv[1])
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
engine.save(sys.argv[1], wait=False)
"""


def test_a_script_that_ends_during_a_failing_save_does_not_succeed(tmp_path):
    ended = subprocess.run([sys.executable, "-B", "-c", SAVE_AND_LEAVE, tmp_path], capture_output=True, text=True)
    assert ended.returncode == 1 and "a background save failed" in ended.stderr
    assert names(tmp_path) == ["000001-step-0"]


def test_a_moved_folder_still_loads(saved, tmp_path):
    shutil.copytree(tmp_path / "000001-step-1", tmp_path / "best")
    assert saved.load(tmp_path / "best") == {"step": 1}


def test_an_exit_inside_a_with_block_does_not_hide_a_failed_save(tmp_path):
    run_ranks(2, exit_during_a_failing_save, tmp_path)


def exit_during_a_failing_save(folder):
    engine, _ = start(zero=STAGE_3)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, resource.RLIM_INFINITY))
    with pytest.raises(phalanx.ClusterError, match="a background save failed"), engine:
        engine.save(folder, wait=False)
        sys.exit(0)


def save_a_parameter_of_rank_0(folder):
    engine, _ = start(lambda: nn.Linear(7, 3), zero=STAGE_3)
    engine.save(folder, engine.model.weight if engine.is_main else None, wait=engine.is_main)
    assert_same_bits(engine.load(folder), engine.full_state_dict()["weight"])


def test_one_ranks_extra_may_hold_a_sharded_parameter(tmp_path):
    run_ranks(2, save_a_parameter_of_rank_0, tmp_path)


def test_a_slip_in_naming_a_checkpoint_never_starts_anew(saved, tmp_path):
    with pytest.raises(phalanx.UsageError, match="there is no checkpoint 000009-step-9"):
        saved.load(tmp_path / "000009-step-9", missing_ok=True)
    with pytest.raises(phalanx.UsageError, match="a whole number, not '1'"):
        saved.load(tmp_path, step="1")


def test_a_file_larger_than_memory_loads(saved, tmp_path):
    """It is padded with a hole, whose checksum would take too long to find."""
    file, hole = tmp_path / "000002-step-2/rank-00000.safetensors", 2 * psutil.virtual_memory().total
    stored, expected = file.read_bytes(), saved.full_state_dict()
    end = 8 + int.from_bytes(stored[:8], "little")
    padding = {"dtype": "U8", "shape": [hole], "data_offsets": [len(stored) - end, len(stored) - end + hole]}
    header = json.dumps(json.loads(stored[8:end]) | {"hole": padding}).encode()
    saved.load(tmp_path, step=1)
    index = loading.read_index(file.parent)
    file.write_bytes(len(header).to_bytes(8, "little") + header + stored[end:])
    os.truncate(file, file.stat().st_size + hole)
    with mock.patch.object(loading, "read_index", lambda _: {**index, "files": {file.name: None}}):  # noqa: SIM117
        with mock.patch.object(loading, "size_and_checksum", lambda _: iter(())):
            saved.load(tmp_path)
    file.unlink()
    assert_same_bits(saved.full_state_dict(), expected)
