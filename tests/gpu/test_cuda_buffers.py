"""The engine's buffers on a GPU: when they are held, when they are freed, and which stream waits for them."""

import weakref
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from planner.planning import Planner, write_job
from planner.test_plan_estimates import WIDE, build
from torch import nn

from phalanx import Config
from phalanx.engine import Engine
from phalanx.finetune.config import read_job
from phalanx.finetune.planner.candidate import Layout
from phalanx.runtime import storage
from phalanx.runtime.buffers import BufferPool
from phalanx.runtime.device import HOST, Copier
from support.gpus import on_gpus
from support.parity import adamw, start_engine

pytestmark = pytest.mark.gpu
BLOCKS, WIDTH = 12, 64
DELAY = 20_000_000  # cycles of the GPU, about 10 ms


class Adapted(nn.Module):
    """A large frozen bucket and then a small trained one, as under LoRA."""

    def __init__(self):
        super().__init__()
        self.base = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        self.down, self.up = nn.Linear(WIDTH, 1, bias=False), nn.Linear(1, WIDTH, bias=False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def adapted_engine(**zero):
    model = nn.Sequential(*(Adapted() for _ in range(BLOCKS)))
    optimizer = adamw([parameter for parameter in model.parameters() if parameter.requires_grad])
    config = {"device": "cuda", "precision": "fp32", "zero": zero}
    return start_engine(model, optimizer, loss_fn=nn.functional.mse_loss, transport="torch", unit=100, config=config)


@contextmanager
def uploads_beside(model):
    """Yields each upload's bytes, and how many blocks began a forward or backward before the compute stream waited."""
    uploads, started, passes = [], {}, []
    usual_start, usual_wait, compute = Copier.start, torch.cuda.Stream.wait_event, torch.cuda.current_stream()

    def start(copier, target, source):
        copy = usual_start(copier, target, source)
        if target.is_cuda:
            started[copy.event] = target.nbytes, len(passes)
        return copy

    def wait_event(stream, event):
        if stream == compute and event in started:
            nbytes, then = started.pop(event)
            uploads.append((nbytes, len(passes) - then))
        usual_wait(stream, event)

    def note(_, __, output):
        passes.append("forward")
        output.register_hook(lambda _: passes.append("backward"))

    for block in model:
        block.register_forward_hook(note)
    with mock.patch.object(Copier, "start", start), mock.patch.object(torch.cuda.Stream, "wait_event", wait_event):
        yield uploads
    assert not started


def overlap_of_uploads():
    x = torch.ones(2, WIDTH)
    # A frozen bucket alone is over the limit, as in a large model.
    with mock.patch.object(storage, "_IN_FLIGHT_BYTES", 4000), adapted_engine(stage=3, offload_params="cpu") as engine:
        engine.train_step(x, x)
        with uploads_beside(engine.model) as uploads:
            engine.train_step(x, x)
    return [passes for nbytes, passes in uploads if nbytes > 4000]


@pytest.mark.parametrize("link", ["alone", pytest.param("nccl", marks=pytest.mark.gpu_core)])
def test_offloaded_weights_are_uploaded_beside_the_blocks_before_them(link):
    for passes in on_gpus(link, overlap_of_uploads):
        assert len(passes) >= 2 * BLOCKS - 3
        assert passes[:2] == [0, 0] and all(passes[2:]), passes  # nothing runs before a step's first two units


def free_buffers_during_copies():
    """Frees a buffer whose copy is late, in three ways, and each time allocates memory of the same size."""
    gpu, numel = torch.device("cuda", torch.cuda.current_device()), 1 << 16
    store = storage.MemoryStore(gpu, on_host=True)
    buffer = store.allocate(numel, torch.float32, travels=True)

    def delay_copies():
        for stream in store._copier._streams:
            with torch.cuda.stream(stream):
                torch.cuda._sleep(DELAY)

    delay_copies()
    buffer.fetch(gpu)  # a prefetch that nobody uses
    assert torch.ones(numel, device=gpu).eq(1).all()

    delay_copies()
    with mock.patch.object(storage, "_IN_FLIGHT_BYTES", 0):
        buffer.put(torch.full((numel,), 2.0, device=gpu))
        with torch.cuda.stream(torch.cuda.Stream()):  # which ends the first copy, though it did not allocate its buffer
            store.allocate(1, torch.float32, travels=True).put(torch.zeros(1, device=gpu))
    torch.full((numel,), 3.0, device=gpu)
    assert buffer.read(HOST).eq(2).all()

    arrival = buffer.fetch(gpu)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(DELAY)
        total = arrival().sum()
    del arrival
    torch.zeros(numel, device=gpu)
    torch.cuda.synchronize()
    assert total == 2 * numel
    store.close()


@pytest.mark.gpu_core
def test_a_buffer_is_not_reused_while_a_copy_or_another_stream_needs_it():
    on_gpus("alone", free_buffers_during_copies)


class Borrowed:
    """Counts the bytes of the GPU buffers that are alive."""

    def __init__(self):
        self.now = self.most = 0

    @contextmanager
    def counting(self):
        def take(pool, numel, dtype):
            buffer = usual(pool, numel, dtype)
            if buffer.is_cuda:
                self._add(buffer.nbytes)
                weakref.finalize(buffer.untyped_storage(), self._add, -buffer.nbytes)
            return buffer

        usual = BufferPool.take
        with mock.patch.object(BufferPool, "take", take):
            yield self

    def _add(self, nbytes):
        self.now += nbytes
        self.most = max(self.most, self.now)


def buffers_through_a_step(stage):
    x, at_the_loss = torch.ones(2, WIDTH), []
    with adapted_engine(stage=stage, reshard=True) as engine, Borrowed().counting() as borrowed:
        engine.model.register_forward_hook(lambda *_: at_the_loss.append(borrowed.now))
        for _ in range(3):
            engine.train_step(x, x)
        return at_the_loss[-1], borrowed.most, borrowed.now


@pytest.mark.parametrize("stage", [2, pytest.param(3, marks=pytest.mark.gpu_core)])
def test_idle_buffers_go_back_to_the_allocator(stage):
    unit = 4 * sum(parameter.numel() for parameter in Adapted().parameters())
    for at_the_loss, most, after in on_gpus("nccl", buffers_through_a_step, stage):
        assert most > 0 and after == 0
        # Two resident units, and one that is prefetched through a staging buffer. Backward gathers the others again.
        assert at_the_loss == (4 * unit if stage == 3 else 0)


def most_borrowed(path, layouts):
    job, found = read_job(path), []
    for layout in layouts:
        _, model = build(job)
        with Engine(model, adamw(model.parameters()), layout.applied_to(job.engine)) as engine:
            ids = torch.ones(job.batch_size // engine.data_size, 4, dtype=torch.long)
            with Borrowed().counting() as borrowed:
                engine.train_step({"input_ids": ids, "labels": ids})
            found.append(borrowed.most)
    return found


def test_the_planner_knows_the_most_that_buffers_take(tmp_path):
    layouts = [
        Layout(stage=0),
        Layout(stage=1),
        Layout.of(Config(zero={"stage": 2}, micro_batch_size=1)),
        Layout(stage=3),
        Layout(stage=3, offload_params="cpu"),
    ]
    path = write_job(tmp_path, sizes=WIDE, batch_size=4, engine={"precision": "bf16", "device": "cuda"})
    planner, (measured, _) = Planner(path, devices=2, gpu="h100"), on_gpus("nccl", most_borrowed, path, layouts)
    planned = [planner.estimator.states(each, 2, planner.estimate(each).micro_batches)[0].buffers for each in layouts]
    assert planned == pytest.approx(measured, rel=0.1)
