"""Each test plants one ordering fault in the engine's stream code, and the simulated device must catch it."""

import math
import signal
import sys
from contextlib import contextmanager, suppress
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from gpu.test_cuda_streams import MLP, OFFLOADED, Forked

from phalanx.distributed import connection
from phalanx.distributed.transports.torch_backends import NcclTransport
from phalanx.errors import Error
from phalanx.optim import adam
from simulated_cuda import REPORTS
from simulated_cuda.reports import collecting_reports
from support.gpus import on_backend, on_gpus
from support.models import Case
from support.parity import adamw, engine_for, share
from support.ranks import Died, run_ranks

pytestmark = [pytest.mark.gpu_core, pytest.mark.simulated_gpu]
FORKED = Case(Forked, MLP.batch, MLP.loss_fn)
PIPELINE = {"pipeline": {"size": 2}, "micro_batch_size": 2}


@contextmanager
def left_out(method, caller):
    """Skips the calls of `method` that come from the function named `caller`, and requires that there are some."""
    owner, skipped = torch.cuda.Event if method == "synchronize" else torch.cuda.Stream, []
    usual = getattr(owner, method)

    def call(*arguments):
        if sys._getframe(1).f_code.co_qualname == caller:
            return skipped.append(method)
        return usual(*arguments)

    with mock.patch.object(owner, method, call):
        yield
    assert skipped, f"{caller} no longer calls {method}"


def train(case, config):
    config = {"device": "cuda", **config}
    with (
        mock.patch.object(adam, "WINDOW", 40),
        engine_for(case, adamw, transport="torch", unit=100, config=config) as engine,
    ):
        return [engine.train_step(*share(batch, engine)).loss for batch in case.batches([6, 6])]


def reports_without(method, caller, case, config):
    with collecting_reports() as reports, left_out(method, caller):
        with suppress(Error):  # The engine may notice the NaN that a fault leaves.
            train(case, config)
        return reports.take()


def train_every_workload():
    for case, config in ((MLP, {"zero": OFFLOADED}), (FORKED, {"zero": {"stage": 3}}), (MLP, PIPELINE)):
        with collecting_reports() as reports:
            train(case, config)
            assert reports.take() == []


def test_without_a_fault_nothing_is_reported():
    on_gpus("nccl", train_every_workload)


@pytest.mark.parametrize(
    ("method", "caller", "case", "zero", "fault"),
    [
        ("wait_stream", "Copier.start", MLP, OFFLOADED, "a download reads on stream"),
        ("wait_event", "_Upload.__call__", MLP, OFFLOADED, "what an upload writes"),
        ("wait_event", "Copy.order", MLP, OFFLOADED, "unordered free"),
        ("synchronize", "Copy.finish", MLP, OFFLOADED, "unordered free"),
        ("wait_stream", "call_on", FORKED, {"stage": 3}, "unordered access"),
    ],
    ids=["a copy's start", "an upload's end", "a buffer's release", "the host's wait", "a model's own stream"],
)
def test_a_missing_wait_is_reported(method, caller, case, zero, fault):
    [found] = on_gpus("alone", reports_without, method, caller, case, {"zero": zero})
    assert any(fault in report and "/phalanx/" in report for report in found), found[:5]


def read_downloads_too_early():
    with collecting_reports(), left_out("synchronize", "Copy.finish"):
        return train(MLP, {"zero": {"stage": 1, "offload_optimizer": "cpu"}})


def test_a_host_that_reads_a_download_too_early_gets_nan():
    [(before_the_update, after_it)] = on_gpus("alone", read_downloads_too_early)
    assert math.isfinite(before_the_update) and math.isnan(after_it)


def skip_the_wait(usual, transport, full, shard):
    return mock.Mock(wraps=usual(transport, full, shard), **{"wait.return_value": True})


def write_too_early(usual, transport, shard, *arguments):
    work = usual(transport, shard, *arguments)
    shard.data.mul_(1)  # The values stay right, so no comparison of results could tell.
    return work


def reports_with(method, fault):
    usual = getattr(NcclTransport, method)

    def faulty(*arguments):
        return fault(usual, *arguments)

    with collecting_reports() as reports, mock.patch.object(NcclTransport, method, faulty):
        with suppress(Error):
            train(MLP, {"zero": {"stage": 3}})
        return reports.take()


@pytest.mark.parametrize(
    ("method", "fault", "words"),
    [
        ("_gather", skip_the_wait, "reads on the default stream what all_gather"),
        ("reduce_scatter", write_too_early, "aten::mul writes on the default stream what reduce_scatter"),
    ],
    ids=["an all-gather is not waited for", "a reduce-scatter's output is written"],
)
def test_a_buffer_that_nccl_still_uses_is_reported(method, fault, words):
    for found in on_gpus("nccl", reports_with, method, fault):
        assert any(words in report for report in found), found[:5]


def train_with_unbatched_transfers():
    """In 1F1B both stages then send first, and each send waits for a receive that is queued behind the other."""
    usual, new_group = NcclTransport.transfer, dist.new_group

    def transfer(transport, sends, receives):
        if sends and receives:
            usual(transport, sends, []).wait()
            return usual(transport, [], receives)
        return usual(transport, sends, receives)

    def impatient_group(ranks, timeout, backend):
        return new_group(ranks, timedelta(seconds=5), backend)

    with (
        mock.patch.object(NcclTransport, "transfer", transfer),
        mock.patch.object(connection.dist, "new_group", impatient_group),
    ):
        on_backend("nccl", train, (MLP, PIPELINE), {})


def test_sends_that_wait_for_each_other_hang_until_the_timeout(tmp_path):
    env = {REPORTS: str(tmp_path / "reports")}
    results = run_ranks(2, outcome_of, train_with_unbatched_transfers, env=env, may_die=True)
    assert -signal.SIGABRT in [result.exit_code for result in results if isinstance(result, Died)], results
    assert "waited 5000 ms in a send" in (tmp_path / "reports").read_text()


def outcome_of(function):
    """Calls `function`, and ignores the error of the rank that outlives the other."""
    with suppress(Error):
        return function()
