"""The device clips and skips by itself, and a step comes out as if the host had read the totals first."""

import math
import warnings
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional

import phalanx
from phalanx.engine import optimizer_step
from phalanx.optim import adam
from phalanx.optim.updater import Updater
from support.gpus import CORE_ON_NCCL, on_gpus
from support.parity import share, start_engine

pytestmark = pytest.mark.gpu
KINDS = ("overflow", "even", "empty", "even", "overflow", "uneven", "even", "even")


def two_means(output, target):
    return sum(functional.cross_entropy(output, labels) for labels in target.unbind(1))


def one_sum(output, target):
    return functional.cross_entropy(output, target[:, 0], reduction="sum")


def batch_of(kind, step):
    generator = torch.Generator().manual_seed(step)
    inputs, labels = torch.randn(8, 6, generator=generator), torch.randint(5, (8, 2), generator=generator)
    if kind == "overflow":
        inputs[-1] = math.inf
    elif kind == "empty":
        labels[:] = -100
    elif kind == "uneven":  # the step runs twice
        labels[:3, 1] = -100
    return inputs, labels


def open_engine(loss_fn, **config):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 5))
    matrices, biases = ([p for p in model.parameters() if p.dim() == dims] for dims in (2, 1))
    optimizer = torch.optim.AdamW([{"params": matrices}, {"params": biases, "weight_decay": 0}], lr=0.05)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    config = {"device": "cuda", "precision": "fp32", "micro_batch_size": 2, "clip_grad_norm": 0.5, **config}
    options = {"loss_fn": loss_fn, "scheduler": scheduler, "transport": "torch", "unit": 100}
    return start_engine(model, optimizer, config=config, **options), optimizer


def train(loss_fn, config, *, on_device):
    """Returns all that a script can see of the steps, and how often the device decided."""
    engine, optimizer = open_engine(loss_fn, **config)
    seen = []
    optimizer.register_step_post_hook(lambda *_: seen.append("post-hook"))
    with (
        engine,
        warnings.catch_warnings(record=True) as said,
        mock.patch.object(Updater, "launch", autospec=True, side_effect=Updater.launch) as launch,
        nullcontext() if on_device else mock.patch.object(Updater, "can_decide_on_device", lambda _: False),
    ):
        warnings.simplefilter("always")
        for step, kind in enumerate(KINDS):
            result = engine.train_step(*share(batch_of(kind, step), engine))
            counts = [shard.state.get("step") for shard in engine._open_parts().zero.shards]
            weights = [each.tolist() for each in engine.full_state_dict().values()]
            seen.append((repr(result), engine.steps, engine.loss_scale, counts, weights))
        seen += [str(each.message) for each in said if "skipped" in str(each.message)]
        return seen, launch.call_count


def agrees_with_the_host(cases):
    for loss_fn, config in cases:
        (ours, launches), (hosts, none) = (train(loss_fn, config, on_device=each) for each in (True, False))
        assert ours == hosts, config
        assert (launches, none) == (len(KINDS) + (loss_fn is two_means), 0)
        assert sum("skipped=True" in str(each) for each in ours) >= 2 and ours.count("post-hook") >= 5


@pytest.mark.parametrize("link", ["alone", CORE_ON_NCCL])
def test_results_schedulers_the_loss_scale_and_second_runs_are_the_hosts(link):
    fp16 = {"precision": "fp16", "loss_scale": {"initial": 16, "window": 2, "hysteresis": 1}}
    cases = [(two_means, {"zero": {"stage": 1}, **fp16}), (one_sum, {"zero": {"stage": 3}, "optimizer_state": "int8"})]
    if link == "alone":
        cases += [(two_means, {"zero": {"stage": stage}, "precision": "bf16"}) for stage in (0, 2, 3)]
        cases += [(two_means, {"zero": {"stage": 3, "offload_params": "cpu"}, "clip_grad_norm": None})]
    on_gpus(link, agrees_with_the_host, cases)


def launch_before_the_wait():
    engine, _ = open_engine(two_means)
    events, download = [], optimizer_step.start_download

    def noted_download(tensor):
        arrival = download(tensor)
        return lambda: (events.append("wait"), arrival())[1]

    with engine:
        engine.train_step(*batch_of("even", 0))
        kernel = adam.adam_update
        with (
            mock.patch.object(adam, "adam_update", lambda *given: (events.append("adam"), kernel(*given))),
            mock.patch.object(optimizer_step, "start_download", noted_download),
        ):
            engine.train_step(*batch_of("even", 1))
        assert events == ["adam"] * len(engine._open_parts().zero.trainable_shards) + ["wait"]


def test_adam_is_launched_once_a_bucket_and_before_the_host_waits():
    on_gpus("alone", launch_before_the_wait)


def keep_the_old_weights_for_hooks_and_errors():
    engine, optimizer = open_engine(two_means)
    with engine:
        weight, seen = engine.model[0].weight, []
        before = weight.tolist()
        with optimizer.register_step_pre_hook(lambda *_: seen.append(weight.tolist())):
            engine.train_step(*batch_of("even", 0))
        assert seen == [before] != [before := weight.tolist()]
        with weight.register_hook(lambda grad: grad.clamp(-1, 1)), pytest.raises(phalanx.UsageError, match="linear"):
            engine.train_step(*batch_of("even", 1))
        assert weight.tolist() == before and engine.steps == 1
        engine.zero_grad()
        interrupted = mock.patch.object(optimizer_step, "start_download", lambda _: mock.Mock(side_effect=OSError))
        with interrupted, pytest.raises(OSError):
            engine.train_step(*batch_of("even", 1))
        with pytest.raises(phalanx.UsageError, match="partly old and partly new"):
            engine.full_state_dict()


def test_a_pre_hook_and_an_error_still_come_before_the_update():
    on_gpus("alone", keep_the_old_weights_for_hooks_and_errors)
