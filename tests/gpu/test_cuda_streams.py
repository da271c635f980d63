"""The host runs ahead of the GPU, and the results do not depend on which stream is late."""

import warnings
from contextlib import contextmanager
from functools import cache
from unittest import mock

import pytest
import torch

from phalanx.engine import Engine
from phalanx.optim import adam
from phalanx.parallel.zero import activation_offload
from phalanx.runtime.device import Copier
from support.gpus import CORE_ON_NCCL, on_gpus
from support.models import CASES, Case, Mlp
from support.parity import STAGES, adamw, check_parity, engine_for, share

pytestmark = pytest.mark.gpu
MLP = CASES["mlp"]
OFFLOADED = {"stage": 3, "offload_optimizer": "cpu", "offload_params": "cpu"}
DELAY = 2_000_000  # cycles of the GPU, about a millisecond


@contextmanager
def waits_for_the_gpu():
    """Yields a list of the calls in which the host waits. CUDA's sync debug mode misses some, so those are wrapped."""

    def counted(usual):
        def synchronize(*arguments):
            before = len(said)
            usual(*arguments)
            if len(said) == before:
                warnings.warn(usual.__qualname__, stacklevel=2)

        return synchronize

    with (
        warnings.catch_warnings(record=True) as said,
        mock.patch.object(torch.cuda.Event, "synchronize", counted(torch.cuda.Event.synchronize)),
        mock.patch.object(torch.cuda, "synchronize", counted(torch.cuda.synchronize)),
    ):
        torch.cuda.set_sync_debug_mode("warn")
        said.clear()
        warnings.simplefilter("always")
        try:
            yield said
        finally:
            torch.cuda.set_sync_debug_mode("default")


def count_waits(config):
    """Returns where the host waited: in a whole step, and until the end of its last backward pass."""
    with engine_for(MLP, adamw, transport="torch", unit=100, config={"device": "cuda", **config}) as engine:
        first, *rest = (share(batch, engine) for batch in MLP.batches([12] * 3))
        for batch in rest:
            engine.train_step(*batch)
        optimizer_step = engine._open_parts().optimizer_step
        usual, early = optimizer_step.reduce, []
        optimizer_step.reduce = lambda step: early.extend(said) or usual(step)
        with waits_for_the_gpu() as said:
            engine.train_step(*first)
        return [[f"{each.filename}:{each.lineno}: {each.message}" for each in found] for found in (said, early)]


def waits_only_once(configs):
    for config in configs:
        whole, early = count_waits({"precision": "bf16", "micro_batch_size": 2, "clip_grad_norm": 1.0, **config})
        assert not early, (config, early)
        assert len(whole) == 1 or config.get("zero") == OFFLOADED, (config, whole)  # an update on the CPU waits


@pytest.mark.parametrize("link", ["alone", CORE_ON_NCCL])
def test_the_host_waits_for_the_gpu_once_a_step_and_never_in_a_micro_batch(link):
    configs = [{"zero": {"stage": stage}} for stage in STAGES]
    configs += [{"precision": "fp16", "loss_scale": {"initial": 16}}, {"activation_checkpointing": True}]
    configs += [{"zero": OFFLOADED, "activation_offload": True}]
    if link == "nccl":
        configs.append({"pipeline": {"size": 2}})
    on_gpus(link, waits_only_once, configs)


class Late(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        torch.cuda._sleep(DELAY)
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        torch.cuda._sleep(DELAY)
        return grad


def slow_mlp():
    model = Mlp()
    for layer in model.layers:
        layer.register_forward_pre_hook(lambda _, args: Late.apply(args[0]))
    return model


def check_with_a_late(stream, layouts):
    usual, usual_step, stream_aside = Copier.start, Engine.train_step, cache(torch.cuda.Stream)

    def step_aside(engine, *batch):
        """Runs the step on another stream than the one that built the engine."""
        aside = stream_aside(engine.device)
        aside.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(aside):
            result = usual_step(engine, *batch)
        torch.cuda.current_stream().wait_stream(aside)
        return result

    def start(copier, target, source):
        if stream == ("downloads" if target.is_cpu else "uploads"):
            with torch.cuda.stream(copier._streams[target.is_cpu]):
                torch.cuda._sleep(DELAY)
        return usual(copier, target, source)

    with (
        mock.patch.object(Copier, "start", start),
        mock.patch.object(adam, "WINDOW", 40),
        mock.patch.object(activation_offload, "SMALLEST_BYTES", 0),
        mock.patch.object(Engine, "train_step", step_aside if stream == "script's own" else usual_step),
    ):
        case = MLP if stream.endswith("loads") else Case(slow_mlp, MLP.batch, MLP.loss_fn)
        check_parity(case, layouts, rows=(6, 5, 4), make_optimizer=adamw, device="cuda")


@pytest.mark.parametrize("link", ["alone", CORE_ON_NCCL])
@pytest.mark.parametrize("stream", ["compute", "uploads", "downloads", "script's own"])
def test_a_late_stream_changes_nothing(stream, link, tmp_path):
    modes = [OFFLOADED, {"stage": 1, "offload_optimizer": "cpu"}, {"stage": 3, "offload_params": "cpu"}]
    modes += [{"stage": 3, "offload_optimizer": "disk", "offload_params": "disk", "offload_dir": tmp_path}]
    more = {"micro_batch_size": 2, "activation_offload": True}
    layouts = [{"transport": "torch", "unit": 100, "config": {"zero": zero, **more}} for zero in modes]
    on_gpus(link, check_with_a_late, stream, layouts[:1] if link == "nccl" else layouts)


class Forked(torch.nn.Module):
    """Two layers of one unit, of which the first to be read runs on a stream of its own."""

    def __init__(self):
        super().__init__()
        self.shared, self.routed = torch.nn.Linear(7, 5), torch.nn.Linear(7, 5)

    def forward(self, x):
        if not x.is_cuda:
            return self.shared(x) + self.routed(x)
        main, aside = torch.cuda.current_stream(), torch.cuda.Stream()
        aside.wait_stream(main)
        with torch.cuda.stream(aside):
            shared = self.shared(Late.apply(x))
        routed = self.routed(x)
        main.wait_stream(aside)
        shared.record_stream(main)
        return shared + routed


def check_forked():
    layouts = [{"transport": "torch", "config": {"zero": zero}} for zero in ({"stage": 3}, OFFLOADED)]
    check_parity(Case(Forked, MLP.batch, MLP.loss_fn), layouts, rows=(6, 5, 4), device="cuda")


@pytest.mark.gpu_core
@pytest.mark.parametrize("link", ["alone", "nccl"])
def test_a_model_may_read_one_unit_on_two_streams(link):
    on_gpus(link, check_forked)
