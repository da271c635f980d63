"""Each way to train equals one plain process on the workers' samples together."""

import copy
import gc
import runpy
import weakref
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from ps.cluster import on_workers
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.utils.checkpoint import checkpoint

import phalanx
import phalanx.ps as bps
from phalanx.ps.parallel import DistributedDataParallel
from support.parity import adamw, assert_close, sgd

EXAMPLE = Path(__file__).parents[2] / "examples" / "digits.py"
STEPS, BATCH_SIZE = 4, 24


class Net(nn.Module):
    """Only a step's first sample uses `rare`, and none uses `unused`. `frozen` is unfrozen later."""

    def __init__(self, seed=0):
        torch.manual_seed(seed)
        super().__init__()
        self.frozen, self.first, self.last = nn.Linear(6, 6).requires_grad_(False), nn.Linear(6, 300), nn.Linear(300, 2)
        self.rare, self.unused = nn.Linear(300, 2), nn.Linear(2, 2)

    def forward(self, x):
        hidden, is_rare = self.first(self.frozen(x)).tanh(), x[:, :1] == 0
        output = checkpoint(self.last, hidden, use_reentrant=True)
        return output + is_rare * self.rare(hidden) if is_rare.any() else output


def batch(step, rank=0, size=1):
    samples = torch.randn(BATCH_SIZE, 8, generator=torch.Generator().manual_seed(step))
    samples[0, 0] = 0
    return samples[rank::size, :6], samples[rank::size, 6:]


def lbfgs(parameters):
    return torch.optim.LBFGS(parameters, max_iter=3, line_search_fn="strong_wolfe")


def plain(make_optimizer, clip=None, dtype=torch.float32):
    model = Net().to(dtype)
    optimizer = make_optimizer(model.parameters())
    for step in range(STEPS):
        model.frozen.requires_grad_(step >= 2)

        def closure(step=step):
            optimizer.zero_grad()
            x, y = (part.to(dtype) for part in batch(step))
            (loss := mse_loss(model(x), y)).backward()
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            return loss

        optimizer.step(closure)
    return model.state_dict()


def _train(make_optimizer, way):
    dtype = torch.float64 if make_optimizer is lbfgs else torch.float32
    net, passes = Net(bps.rank()).to(dtype), 2 if way in ("passes", "ddp") else 1
    model, optimizer = net, make_optimizer(net.parameters())
    scaler = torch.amp.GradScaler("cpu", enabled=way == "clip")
    if way == "ddp":
        model = DistributedDataParallel(net, device_ids=[0])
    else:
        bps.DistributedOptimizer(make_optimizer(net.parameters()))  # which the next replaces
        names = None if way == "closure" else net.named_parameters()
        optimizer = bps.DistributedOptimizer(optimizer, names, backward_passes_per_step=passes)
        bps.broadcast_parameters(net.state_dict(), root_rank=0)
        bps.broadcast_optimizer_state(optimizer, root_rank=0)
    for step in range(STEPS):
        net.frozen.requires_grad_(step >= 2)

        def backward(step=step):
            optimizer.zero_grad()
            for index in range(passes):
                x, y = (part.to(dtype) for part in batch(step, bps.rank() * passes + index, bps.size() * passes))
                with model.no_sync() if way == "ddp" and index == 0 else nullcontext():
                    scaler.scale(loss := mse_loss(model(x), y) / passes).backward()
            return loss

        if way == "closure":
            optimizer.step(backward)
            continue
        backward()
        if way == "clip":
            optimizer.synchronize()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(net.parameters(), 0.1)
        elif way == "ddp" and step % 2:
            model.synchronize()
        with optimizer.skip_synchronize() if way == "clip" else nullcontext():
            scaler.step(optimizer)
        scaler.update()
    assert net.unused.weight.grad is None
    return net.state_dict()


def _train_all(cases):
    return [_train(*case) for case in cases]


@pytest.mark.parametrize(
    "layout", [(3, 1, 0), (2, 2, 1), (3, 1, 3), pytest.param((1, 2, 0), marks=pytest.mark.full)], ids=str
)
def test_parity(layout):
    cases = [(make, way) for make in (sgd, adamw) for way in ("plain", "passes", "clip", "closure", "ddp")]
    expected = [plain(make, 0.1 if way == "clip" else None) for make, way in cases]
    cases.append((lbfgs, "closure"))
    expected.append(plain(lbfgs, dtype=torch.float64))
    for states in on_workers(*layout, _train_all, cases, env={"BYTEPS_PARTITION_BYTES": "2000"}):
        for case, state, wanted in zip(cases, states, expected, strict=True):
            assert_close(state, wanted, case)


def _compressed():
    model = Net()
    optimizer = bps.DistributedOptimizer(sgd(model.parameters()), model.named_parameters(), bps.Compression.fp16)
    mse_loss(model(batch(bps.rank())[0]), batch(bps.rank())[1]).backward()
    optimizer.synchronize()
    return model.first.weight.grad


def test_compressed_gradients_travel_as_fp16():
    halves = []
    for rank in range(2):
        mse_loss((model := Net())(batch(rank)[0]), batch(rank)[1]).backward()
        halves.append(model.first.weight.grad.half().float())
    for gradient in on_workers(2, 1, 1, _compressed):
        assert torch.equal(gradient, (sum(halves) / 2).half().float())


def _resumed():
    model = Net()
    optimizer = torch.optim.Adam(model.parameters(), lr=torch.tensor(0.1 * (1 + bps.rank())), betas=(0.8, 0.9))
    if bps.rank() == 1:
        mse_loss(model(batch(0)[0]), batch(0)[1]).backward()
        optimizer.step()
        optimizer.param_groups[0] |= {"betas": (0.5, 0.6), "note": "resumed"}
    before = copy.deepcopy(model.state_dict())
    bps.broadcast_optimizer_state(bps.DistributedOptimizer(optimizer), root_rank=1)
    assert_close(model.state_dict(), before)
    return optimizer.state_dict()


def test_an_optimizers_state_and_settings_reach_workers_that_have_none():
    others, roots = on_workers(2, 1, 0, _resumed)
    assert others["param_groups"] == roots["param_groups"] and others["param_groups"][0]["betas"] == (0.5, 0.6)
    assert others["state"][2]["step"] == 1
    assert_close(others["state"], roots["state"])


def _buffers():
    model = DistributedDataParallel(nn.BatchNorm1d(6))
    model(batch(bps.rank())[0]).sum().backward()
    return model.eval()(batch(5)[0]).detach()


def test_buffers_are_rank_zeros():
    (model := nn.BatchNorm1d(6))(batch(0)[0])
    assert_close(on_workers(1, 2, 0, _buffers), [model.eval()(batch(5)[0]).detach()] * 2)


def _misuses():
    def wrapped(**options):
        model = nn.Linear(6, 2)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, **options)
        scaler = torch.amp.GradScaler("cpu")
        bps.DistributedOptimizer(optimizer, model.named_parameters())
        scaler.scale(model(batch(bps.rank())[0]).sum()).backward()
        return model, optimizer, scaler

    def refuses(message):
        return pytest.raises(phalanx.UsageError, match=message)

    changes = [lambda model: model.weight.grad.data.clamp_(-1, 1), nn.Module.zero_grad]
    for change in [*changes, lambda model: nn.utils.clip_grad_norm_(model.parameters(), 1e30)]:
        model, optimizer, _ = wrapped()
        change(model)
        with refuses("was changed while it was being averaged"):
            optimizer.step()
    for fused in (False, True):
        _, optimizer, scaler = wrapped(fused=fused)
        with refuses(r"call optimizer.synchronize\(\) before"):
            scaler.step(optimizer)
    model, optimizer, _ = wrapped()
    with refuses("one worker's gradients"), optimizer.skip_synchronize():
        optimizer.step()
    with refuses("raise backward_passes_per_step"):
        model(batch(0)[0]).sum().backward()
    with refuses("would train alone"):
        copy.deepcopy(optimizer)
    with refuses("has not wrapped yet"):
        bps.DistributedOptimizer(optimizer)
    with refuses("these repeat: weight, bias"):
        bps.DistributedOptimizer(sgd(model.parameters()), [*model.named_parameters()] * 2)
    with refuses("pairs"):
        bps.DistributedOptimizer(sgd(model.parameters()), model.parameters())
    return True


def test_what_would_silently_train_on_wrong_gradients_raises():
    assert all(on_workers(2, 1, 0, _misuses))


def _example(**options):
    return runpy.run_path(str(EXAMPLE))["train"](**options).cpu().state_dict()


def _example_twice():
    return _example(), _example(epochs=2, dropout=0)


def test_the_incidents_job_learns_and_without_dropout_equals_one_process():
    results = on_workers(1, 4, 1, _example_twice, env={"CUDA_VISIBLE_DEVICES": ""})
    example = runpy.run_path(str(EXAMPLE))
    training, (images, labels) = example["digits"]()
    torch.manual_seed(0)
    model = example["net"](0)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 2)
    for epoch in range(2):
        for x, y in example["batches"](*training, epoch):
            optimizer.zero_grad()
            cross_entropy(model(x), y).backward()
            optimizer.step()
        schedule.step()
    assert_close([short for _, short in results], [model.state_dict()] * 4)
    model.load_state_dict(results[0][0])
    assert (model(images).argmax(1) == labels).float().mean() >= 0.95


def _step(model, optimizer):
    optimizer.zero_grad()
    model(batch(bps.rank())[0]).sum().backward()
    optimizer.step()


def _dropped_wrappers():
    net = nn.Sequential(nn.Linear(6, 2), nn.Linear(2, 2))
    _step(net, bps.DistributedOptimizer(sgd(net.parameters())))
    gc.collect()
    head = bps.DistributedOptimizer(sgd(net[1].parameters()))  # the first layer's gradients are now nobody's
    head.backward_passes_per_step = 2
    for _ in range(2):
        _step(net, head)
    model = DistributedDataParallel(net)
    bps.DistributedOptimizer(sgd(net.parameters()))  # which gives the parameters back as it goes
    _step(model, sgd(net.parameters()))
    state, weight = copy.deepcopy(net.state_dict()), weakref.ref(net[1].weight)
    del net, head, model
    gc.collect()
    return state, weight() is None


def test_a_dropped_wrapper_stops_pushing_and_frees_its_model():
    (first, is_freed), (second, _) = on_workers(2, 1, 0, _dropped_wrappers)
    assert is_freed
    assert_close(first, second)


def _after_shutdown():
    net, model = nn.Linear(6, 2), DistributedDataParallel(nn.Linear(6, 2), broadcast_buffers=False)
    optimizer = bps.DistributedOptimizer(sgd(net.parameters()))
    bps.shutdown()
    for _ in range(2):
        net(batch(0)[0]).sum().backward()
    for call in (optimizer.step, model(batch(0)[0]).sum().backward):
        with pytest.raises(phalanx.UsageError, match="a job that this process has left"):
            call()
    return True


def test_a_step_after_shutdown_raises():
    assert all(on_workers(2, 1, 0, _after_shutdown))


def _wide_state():
    weight = nn.Parameter(torch.ones(3, dtype=torch.bfloat16))
    optimizer = torch.optim.NAdam([weight])
    if bps.rank() == 0:
        weight.sum().backward()
        optimizer.step()
    bps.broadcast_optimizer_state(optimizer, root_rank=0)
    return {key: (value.dtype, value.tolist()) for key, value in optimizer.state[weight].items()}


def test_state_that_is_wider_than_its_parameter_arrives_exactly():
    roots, others = on_workers(2, 1, 0, _wide_state)
    assert others == roots and roots["mu_product"][0] == torch.float32
