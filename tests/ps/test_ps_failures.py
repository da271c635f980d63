"""A dead or frozen process, or a tensor that never comes, ends the job with its name."""

import itertools
import os
import signal
import time
from functools import partial

import pytest
import torch
from failures.faults import hold_the_gil
from ps.cluster import run_job

import phalanx.ps as bps
from phalanx.diagnose.doctor.records import explain_records
from phalanx.errors import ClusterError, ConfigError, PhalanxWarning, UsageError
from phalanx.ps import progress_thread
from phalanx.ps.environment import PsCluster, PsSettings, ignored_variables, workers_to_start
from phalanx.ps.server import serve
from phalanx.record import recorder, watchdog
from phalanx.record.folders import find_records
from support.ranks import Died


def verdict_on(folder):
    first = explain_records(find_records(folder)).findings[0]
    return first.kind, first.ranks, first.summary


def _exchange(fault=None):
    try:
        for step in range(10**6):
            if (bps.rank(), step) == (1, 3) and fault:
                return fault()
            bps.push_pull(torch.ones(1 << 18), name="weights")
    except Exception as error:
        recorder.fail(error)  # as the hook for uncaught errors would
        raise


def _serve_until(action):
    watchdog._LAST_SECONDS = 3.0  # after which a frozen process is ended
    sums, sum_terms = itertools.count(), progress_thread.sum_terms
    progress_thread.sum_terms = lambda *terms: action() if next(sums) == 20 else sum_terms(*terms)
    serve()


KILL = partial(signal.raise_signal, signal.SIGKILL)
# Parts grow with the links' measured speed, and a tensor of one or two parts may never meet the server.
THROUGH_EVERY_REDUCER = {"BYTEPS_PARTITION_BYTES": "65536"}


def test_a_dead_server(tmp_path):
    env = {"PHALANX_RUN_DIR": str(tmp_path)} | THROUGH_EVERY_REDUCER
    *workers, server, scheduler = run_job(
        2, 2, 1, _exchange, on_server=partial(_serve_until, KILL), env=env, may_die=True
    )
    assert server.exit_code == -signal.SIGKILL
    for error in [*workers, scheduler]:
        assert isinstance(error, ClusterError) and "server 0 (rank 4, on " in str(error) and "is lost" in str(error)
    assert verdict_on(tmp_path)[:2] == ("rank_killed", (4,))


@pytest.mark.parametrize("layout", [(3, 1, 1), (2, 2, 0)], ids=str)
def test_a_dead_worker(layout, tmp_path):
    results = run_job(*layout, _exchange, KILL, env={"PHALANX_RUN_DIR": str(tmp_path)}, may_die=True)
    assert isinstance(results.pop(1), Died)
    assert all(isinstance(error, ClusterError) and "rank 1 is lost" in str(error) for error in results)
    assert verdict_on(tmp_path)[:2] == ("rank_killed", (1,))


@pytest.mark.parametrize("layout", [(3, 1, 1), (2, 2, 0)], ids=str)
def test_a_worker_that_leaves_without_pushing(layout, tmp_path):
    results = run_job(*layout, _exchange, int, env={"PHALANX_RUN_DIR": str(tmp_path)}, may_die=True)
    for error in [results[0], *results[2 : layout[0] * layout[1]]]:
        assert isinstance(error, UsageError) and str(error) == "rank 1 has left without pushing 'weights'"
    assert verdict_on(tmp_path)[:2] == ("missing_rank", (1,))


def test_a_worker_that_waits_for_another_tensor_is_named_at_once(tmp_path):
    skips = partial(bps.push_pull, torch.ones(1), name="loss")
    first, odd, third, *_ = run_job(3, 1, 1, _exchange, skips, env={"PHALANX_RUN_DIR": str(tmp_path)}, may_die=True)
    assert all(isinstance(error, UsageError) for error in (first, odd, third))
    assert any("has not pushed: it waits for" in str(error) for error in (first, odd, third))
    assert "'weights'" in str(first) and "rank 1" in str(first) and "'loss'" in str(odd)
    assert verdict_on(tmp_path)[1] == (1,)


@pytest.mark.parametrize("culprit", [1, 3], ids=["worker", "server"])
def test_a_process_that_hangs(culprit, tmp_path):
    env = {"PHALANX_RUN_DIR": str(tmp_path), "PHALANX_PS_TIMEOUT": "6"} | THROUGH_EVERY_REDUCER
    fault, on_server = (
        (partial(time.sleep, 100), serve) if culprit == 1 else (None, partial(_serve_until, hold_the_gil))
    )
    *processes, scheduler = run_job(3, 1, 1, _exchange, fault, on_server=on_server, env=env, may_die=True)
    assert all(isinstance(result, Died) for result in processes) and isinstance(scheduler, ClusterError)
    assert verdict_on(tmp_path)[:2] == ("missing_rank", (culprit,))
    assert "push_pull of 'weights'" in str(explain_records(find_records(tmp_path)).findings[0].evidence)


def _unasked():
    if bps.rank() == 0:
        bps.push_pull_async(torch.ones(1), name="stray")
        with pytest.warns(PhalanxWarning, match="rank 1 has left without pushing 'stray'"):
            bps.shutdown()
        with pytest.raises(UsageError, match="cannot follow shutdown"):
            bps.init()
    return bps.rank()


def test_a_result_that_nobody_asked_for_is_still_reported():
    assert run_job(2, 1, 1, _unasked)[:2] == [0, 1]


def test_a_server_that_never_comes():
    env = {"PHALANX_PS_TIMEOUT": "4"}
    *workers, _, scheduler = run_job(2, 1, 1, int, on_server=int, env=env, may_die=True)
    for error in [*workers, scheduler]:
        assert "rank 2 did not come within 4 s (ranks from 2 are servers)" in str(error)


@pytest.fixture
def environment(monkeypatch):
    def use(text):
        monkeypatch.setattr(os, "environ", dict(pair.split("=") for pair in text.split()))

    return use


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ("BYTEPS_ENABLE_ASYNC=1", "asynchronous training is not supported"),
        ("BYTEPS_PARTITION_BYTES=0", "BYTEPS_PARTITION_BYTES should be 1 or more"),
        ("BYTEPS_SCHEDULING_CREDIT=some", "BYTEPS_SCHEDULING_CREDIT"),
        ("DMLC_NUM_WORKER=2", "DMLC_NUM_SERVER is missing"),
        ("DMLC_NUM_WORKER=2 DMLC_NUM_SERVER=1", "DMLC_WORKER_ID is missing"),
        ("DMLC_NUM_WORKER=2 DMLC_NUM_SERVER=1 DMLC_WORKER_ID=2", "DMLC_WORKER_ID is 2 but DMLC_NUM_WORKER is 2"),
        ("DMLC_NUM_WORKER=2 DMLC_NUM_SERVER=1 DMLC_WORKER_ID=1", "DMLC_PS_ROOT_URI is missing"),
        ("BYTEPS_GLOBAL_RANK=1", "BYTEPS_GLOBAL_RANK is 1 but the number of workers is 1"),
        ("DMLC_PS_ROOT_PORT=70000", "not a port"),
    ],
)
def test_bad_variables(variables, message, environment):
    environment(variables)
    with pytest.raises(ConfigError, match=message):
        PsSettings.read()
        PsCluster.read().rank_and_size(0, 1)
        PsCluster.read().endpoint()


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ("BYTEPS_LOCAL_RANK=1", "BYTEPS_LOCAL_RANK is 1 but BYTEPS_LOCAL_SIZE is 1"),
        ("BYTEPS_LOCAL_RANK=1 RANK=0 WORLD_SIZE=1", "BYTEPS_LOCAL_RANK is 1 but BYTEPS_LOCAL_SIZE is 1"),
        ("BYTEPS_LOCAL_SIZE=2", "BYTEPS_LOCAL_RANK is missing"),
    ],
)
def test_one_of_several_workers_never_trains_alone(variables, message, environment):
    environment(variables)
    with pytest.raises(ConfigError, match=message):
        bps.init()


def test_good_variables(environment):
    environment(
        "DMLC_NUM_WORKER=3 DMLC_NUM_SERVER=0 DMLC_WORKER_ID=2 NVIDIA_VISIBLE_DEVICES=0,2 BYTEPS_SCHEDULING_CREDIT=4 "
        "BYTEPS_PARTITION_BYTES=100 BYTEPS_NCCL_GROUP_SIZE=4 DMLC_ENABLE_RDMA=1"
    )
    assert (PsCluster.read().rank_and_size(1, workers_to_start()), PsSettings.read().credit) == ((5, 6), 400)
    assert ignored_variables().endswith(": BYTEPS_NCCL_GROUP_SIZE, DMLC_ENABLE_RDMA")
    os.environ["BYTEPS_GLOBAL_RANK"] = "0"
    assert PsCluster.read().rank_and_size(1, 2) == (0, 6)
