"""SIGTERM, SIGUSR1 and SIGHUP become `engine.should_stop`."""

import os
import signal
import time
from unittest import mock

import pytest
import torch.distributed as dist
from torch.utils.data import DataLoader

from phalanx.runtime import signals
from support.ranks import run_ranks
from support.resuming import DATA, start


def stop_when_one_rank_is_told(number, folder):
    signal.signal(number, signal.SIG_DFL)  # the tests may run under nohup
    engine, _ = start(zero={"stage": 3})
    batches = iter(engine.loader(DATA, 2, num_workers=1, multiprocessing_context="fork"))
    for batch in batches:
        if engine.steps == 2 and dist.get_rank() == 1:
            signal.raise_signal(number)
        engine.train_step(*batch)
        if engine.should_stop:
            engine.save(folder)
            break
    engine.close()
    return engine.steps, signal.getsignal(number)


@pytest.mark.parametrize("number", signals.SIGNALS)
def test_all_ranks_stop_at_the_same_step(number, tmp_path):
    assert run_ranks(2, stop_when_one_rank_is_told, number, tmp_path) == [(3, signal.SIG_DFL)] * 2
    assert os.listdir(tmp_path) == ["000001-step-3"]


def worker_pid(rows):
    return os.getpid()


def signal_the_workers_during_evaluation(own):
    engine, _ = start()
    options = {"num_workers": 1, "collate_fn": worker_pid, "multiprocessing_context": "fork"}
    loader = engine.batches(DataLoader(DATA, 2, **options)) if own else engine.loader(DATA, 2, **options)
    fetched = 0
    for worker in loader:
        for number in (*signals.SIGNALS, signal.SIGINT) if not fetched else ():
            if not (child := os.fork()):  # a worker obeys its own rank, which is how a loader ends it
                os.kill(worker, number)
                os._exit(0)
            os.waitpid(child, 0)
            signal.raise_signal(signal.SIGTERM)
        engine.eval_step(*DATA[:2])
        fetched += 1
    return fetched, engine.should_stop


@pytest.mark.parametrize("own", [False, True])
def test_hazard_21_a_signal_to_the_whole_job_spares_the_loaders_workers(own):
    assert run_ranks(1, signal_the_workers_during_evaluation, own) == [(11, True)]


def ignore_should_stop():
    start()
    with mock.patch.object(signals, "GRACE_SECONDS", 0.1):
        signal.raise_signal(signal.SIGTERM)
    time.sleep(60)


def test_a_script_that_never_asks_can_still_be_ended():
    assert run_ranks(1, ignore_should_stop, may_die=True)[0].exit_code == -signal.SIGTERM


def hang_up_under_nohup():
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    engine, loader = start()
    signal.raise_signal(signal.SIGHUP)
    engine.train_step(*next(iter(loader)))
    return engine.should_stop


def test_under_nohup_sighup_asks_for_nothing():
    assert run_ranks(1, hang_up_under_nohup) == [False]


def keep_own_handler():
    heard = []
    signal.signal(signal.SIGUSR1, lambda *_: heard.append(True))
    engine, loader = start()
    signal.raise_signal(signal.SIGUSR1)
    engine.train_step(*next(iter(loader)))
    return heard, engine.should_stop


def test_the_scripts_own_handler_still_runs():
    assert run_ranks(1, keep_own_handler) == [([True], True)]
