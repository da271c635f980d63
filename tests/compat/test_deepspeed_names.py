"""What DeepSpeed's scripts import beside `initialize`."""

import copy
import io

import pytest
import torch
from compat import script
from torch import nn
from torch.nn.functional import linear, mse_loss

import phalanx
from phalanx.compat import deepspeed
from phalanx.compat.deepspeed import comm as dist
from phalanx.compat.deepspeed.accelerator import get_accelerator
from phalanx.compat.deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam
from phalanx.compat.deepspeed.ops.lamb import FusedLamb
from phalanx.compat.deepspeed.optimizers import make_optimizer
from phalanx.compat.deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from phalanx.compat.deepspeed.utils import RepeatingLoader, safe_get_full_fp32_param, safe_set_full_fp32_param
from phalanx.compat.deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from phalanx.compat.deepspeed_config import TypeAndParams
from phalanx.model import spilling
from support.parity import assert_close
from support.ranks import run_ranks

CONFIG = {"train_batch_size": 8, "gradient_clipping": 0, "zero_optimization": {"stage": 3}}


def build():
    model = nn.Sequential(*script.model(), nn.Linear(2, 2), nn.Linear(2, 2))
    model[4].weight = model[3].weight
    nn.init.orthogonal_(model[0].weight)
    return model


def train(model, optimizer, step, rank=0, ranks=1):
    device = get_accelerator().current_device_name() if ranks > 1 else "cpu"
    batches = RepeatingLoader([script.dataset()[:8], script.dataset()[8:16]])
    for _ in range(3):
        x, y = (each[rank::ranks].to(device) for each in next(batches))
        step(mse_loss(deepspeed.checkpointing.checkpoint(model, x) if ranks == 1 else model(x), y))


def plain():
    model = build()
    with torch.no_grad():
        model[2].bias.fill_(0.5)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-4, weight_decay=0)
    train(model, optimizer, lambda loss: (loss.backward(), optimizer.step(), optimizer.zero_grad()))
    return model.state_dict()


def whole_script(folder):
    """It builds, trains and saves a model as DeepSpeed's examples do."""
    deepspeed.init_distributed()
    get_accelerator().set_device(dist.get_local_rank())
    get_accelerator().manual_seed_all(1)
    rank, spilling.MEMORY_SHARE = dist.get_rank(), 0
    with deepspeed.zero.Init(config_dict_or_path=CONFIG, remote_device="cpu"):
        model = build()
    assert all(map(spilling.is_spilled, model.parameters()))
    with deepspeed.zero.GatheredParameters(model[2].bias, modifier_rank=1):
        model[2].bias.data.fill_(0.5 if rank == 1 else 9)
    optimizer = FusedAdam(model.parameters(), lr=0.01, eps=1e-4)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=CONFIG)
    train(engine, optimizer, lambda loss: (engine.backward(loss), engine.step()), rank, dist.get_world_size())

    by_name = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        assert hasattr(parameter, "ds_id") and parameter.ds_status == ZeroParamStatus.NOT_AVAILABLE
        with deepspeed.zero.GatheredParameters([parameter]):
            by_name[name] = parameter.data.cpu()
    with deepspeed.zero.GatheredParameters(model.parameters()):
        torch.save(model.state_dict(), file := io.BytesIO())
    engine.save_checkpoint(folder)
    dist.all_reduce(mean := torch.tensor(float(rank), device=engine.device), op=dist.ReduceOp.AVG)
    assert mean == 0.5 and get_accelerator().memory_allocated() > 0
    return by_name, torch.load(io.BytesIO(file.getvalue()), "cpu"), get_fp32_state_dict_from_zero_checkpoint(folder)


def test_a_script_with_zero_init_and_gathered_parameters_equals_one_process(tmp_path):
    assert_close(run_ranks(2, whole_script, tmp_path), [(plain(),) * 3] * 2)


def _edit_gathered_parameters():
    model, rank = build(), dist.get_rank()
    expected = copy.deepcopy(model.state_dict())
    optimizer = DeepSpeedCPUAdam(model.parameters())
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=CONFIG | {"bf16": {"enabled": True}})
    with deepspeed.zero.GatheredParameters(model[0].weight, modifier_rank=1):
        model[0].weight.data[0] = rank
    with deepspeed.zero.GatheredParameters(model[0].bias):
        model[0].bias.data.zero_()
    safe_set_full_fp32_param(model[2].bias, torch.full([2], 0.1))
    expected["0.weight"][0], expected["0.bias"][:], expected["2.bias"][:] = 1, 0, 0.1
    torch.testing.assert_close(engine.engine.full_state_dict(), dict(expected), rtol=0, atol=0)
    assert torch.equal(safe_get_full_fp32_param(model[0].weight), expected["0.weight"])

    x = script.dataset()[:4][0]
    with pytest.raises(phalanx.UsageError, match=r"changed 0\.bias differently.*modifier_rank"):  # noqa: SIM117
        with deepspeed.zero.GatheredParameters(model[0].bias):
            model[0].bias.data.fill_(rank)
    with deepspeed.zero.GatheredParameters(model[0].weight):
        loss = linear(x.bfloat16(), model[0].weight).sum()
        with pytest.raises(phalanx.UsageError, match=r"backward\(\) cannot be called inside"):
            engine.backward(loss)
    with pytest.raises(phalanx.UsageError, match="its gradient would be lost"):
        loss.backward()

    output = engine(x)
    with deepspeed.zero.GatheredParameters(model[0].bias):  # between a forward pass and its backward, as in a loss
        engine.backward(0 * output.sum() + model[0].bias.sum())
    engine.step()
    assert engine.get_global_grad_norm() == pytest.approx(4)


def test_edits_of_gathered_parameters_are_kept_or_refused():
    run_ranks(2, _edit_gathered_parameters)


def _train_with_lamb(stage):
    model, params = script.model(), {"lr": 0.1, "weight_decay": 0.1, "max_coeff": 0.3}
    config = CONFIG | {"zero_optimization": {"stage": stage}, "optimizer": {"type": "Lamb", "params": params}}
    engine, *_ = deepspeed.initialize(model=model, config=config)
    train(engine, None, lambda loss: (engine.backward(loss), engine.step()), dist.get_rank(), 2)
    return engine.engine.full_state_dict()


def test_lamb_follows_its_formula_on_shards():
    model = script.model()
    moments, steps = {p: (torch.zeros_like(p), torch.zeros_like(p)) for p in model.parameters()}, []

    def step(loss):
        steps.append(None)
        rate = 0.1 * (1 - 0.999 ** len(steps)) ** 0.5 / (1 - 0.9 ** len(steps))
        for p, grad in zip(moments, torch.autograd.grad(loss, list(moments)), strict=True):
            mean, square = moments[p] = 0.9 * moments[p][0] + 0.1 * grad, 0.999 * moments[p][1] + 0.001 * grad**2
            update = mean / (square.sqrt() + 1e-8) + 0.1 * p.data
            p.data -= rate * (p.data.norm() / update.norm()).clamp(0.01, 0.3) * update

    train(model, None, step)
    assert isinstance(FusedLamb(model.parameters()), torch.optim.Optimizer)
    assert_close(run_ranks(2, _train_with_lamb, 3), [dict(model.state_dict())] * 2)


def test_muon_divides_each_group_by_deepspeeds_rule():
    model = torch.nn.ModuleDict({"embed": torch.nn.Embedding(4, 2), "layer": torch.nn.Linear(2, 3)})
    groups = [{"params": [model.embed.weight, model.layer.weight]}, {"params": [model.layer.bias], "weight_decay": 0}]
    choice = TypeAndParams("Muon", {"lr": 0.1, "adam_lr": 0.01, "weight_decay": 0.5})
    found = make_optimizer(choice, groups, model).param_groups
    assert [(*group["params"][0].shape, group["use_muon"], group["lr"], group["weight_decay"]) for group in found] == [
        (3, 2, True, 0.1, 0.5),
        (4, 2, False, 0.01, 0.5),
        (3, False, 0.01, 0),
    ]
    assert found[0]["adjust_lr_fn"] == "original"


def test_what_has_no_stand_in_names_the_way_forward():
    with pytest.raises(phalanx.UsageError, match=r"deepspeed\.PipelineModule is not supported; phalanx\.Engine"):
        from phalanx.compat.deepspeed import PipelineModule  # noqa: F401
    with pytest.raises(phalanx.UsageError, match="get_global_grad_norm"):
        deepspeed.utils.safe_get_full_grad(nn.Parameter(torch.ones(1)))
    with pytest.raises(phalanx.UsageError, match="bias_correction"):
        FusedAdam(script.model().parameters(), bias_correction=False)
    with pytest.raises(phalanx.UsageError, match=r"zero\.Init\(mpu=\.\.\.\)"), deepspeed.zero.Init(mpu=object()):
        pass
