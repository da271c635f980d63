"""What an error or Ctrl-C cuts short is never saved as if it were whole."""

import signal
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import phalanx
from phalanx.optim import adam
from support.ranks import run_ranks
from support.resuming import DATA, Noisy, assert_same_bits, start, train

STAGE_3 = {"stage": 3}


def after_each_bucket(event):
    update = adam.adam_update
    return mock.patch.object(adam, "adam_update", lambda *args: (update(*args), event()))


def press_ctrl_c_once():
    pressed = []
    return lambda *_: pressed or (pressed.append(True), signal.raise_signal(signal.SIGINT))


def save_after_ctrl_c(folder, moment):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    unbroken, rows = start(zero=STAGE_3)
    train(unbroken, rows, 4)
    engine, loader = start(zero=STAGE_3)

    def arm():
        if moment == "update":
            after_each_bucket(press_ctrl_c_once()).start()
        else:
            engine.model.register_forward_hook(press_ctrl_c_once())

    try:
        for batch in loader:
            engine.train_step(*batch)
            arm()
    except KeyboardInterrupt:
        engine.save(folder)
    resumed, loader = start(zero=STAGE_3, seed=1)
    resumed.load(folder)
    assert resumed.steps == engine.steps == 1 + (moment == "update")
    train(resumed, loader, 4)
    assert_same_bits(resumed.full_state_dict(), unbroken.full_state_dict())


@pytest.mark.parametrize("moment", ["forward", "update"])
def test_a_save_after_ctrl_c_resumes_as_the_unbroken_run(moment, tmp_path):
    run_ranks(1, save_after_ctrl_c, tmp_path, moment)


def fail_in_one_ranks_update(folder):
    engine, loader = start(zero=STAGE_3)
    engine.save(folder)
    expected = train(engine, loader, 2)
    engine.load(folder)
    with (
        after_each_bucket(lambda: 1 / 0) if dist.get_rank() else nullcontext(),
        pytest.raises(ZeroDivisionError) if dist.get_rank() else nullcontext(),
    ):
        train(engine, loader, 1)
    engine.zero_grad()
    refused = [lambda: engine.save(folder, keep=1), lambda: engine.export(folder / "model"), engine.full_state_dict]
    for call in [*refused, lambda: engine.train_step(*DATA[:2]), lambda: engine.eval_step(*DATA[:2]), engine.step]:
        with pytest.raises(phalanx.UsageError, match="partly old and partly new"):
            call()
    engine.load(folder)
    assert train(engine, loader, 2) == expected


def test_a_torn_update_is_refused_on_all_ranks_until_a_load(tmp_path):
    run_ranks(2, fail_in_one_ranks_update, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["000001-step-0"]


def test_closing_after_a_torn_update_says_so():
    engine, loader = start()
    with pytest.warns(UserWarning, match="partly old"), pytest.raises(ZeroDivisionError):  # noqa: SIM117
        with engine, after_each_bucket(lambda: 1 / 0):
            train(engine, loader, 1)


def test_an_overflow_in_forward_spares_the_running_statistics():
    engine, loader = start(Noisy, precision="fp16", loss_scale={"initial": 8})
    with engine:
        train(engine, loader, 1)
        before, (inputs, target) = engine.model.norm.running_var.clone(), DATA[:4]
        with pytest.warns(UserWarning, match="skipped"):
            assert engine.train_step(torch.full_like(inputs, torch.inf), target).skipped
        assert_same_bits(engine.model.norm.running_var, before)
        assert engine.eval_step(inputs, target).loss < 100
