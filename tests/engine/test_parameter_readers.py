"""Code that reads a parameter, or its gradient, other than by a plain torch call."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.dlpack import from_dlpack, to_dlpack

from phalanx import UsageError
from support.models import CASES, Case, llama, mlp_batch, token_batch
from support.parity import STAGES, assert_close, check_parity, engine_for, sgd, share, start_engine
from support.pretrained import assert_same_bits
from support.ranks import run_ranks

MLP = CASES["mlp"]
pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script", "ignore:To copy construct")


class Reader(nn.Module):
    def __init__(self, read):
        super().__init__()
        self.read, self.first, self.weight = read, nn.Linear(7, 5), nn.Parameter(torch.randn(5, 5))

    def forward(self, x):
        return self.read(self.first(x), self.weight)


def nearest(x, weight):
    return torch.cdist(x, weight).argmin(-1)


def by_script(x, weight):
    return x + weight[torch.jit.script(nearest)(x, weight)]


def scripted_layer(x, weight):
    return (x @ weight.t()).tanh() + weight[0]


READS = [
    by_script,
    lambda x, weight: torch.jit.script(scripted_layer)(x, weight),
    lambda x, weight: x @ torch.tensor(weight),
    lambda x, weight: torch.vmap(lambda row: x @ row)(weight).T,
    lambda x, weight: torch.vmap(lambda sample: sample @ weight)(x),
    lambda x, weight: x @ from_dlpack(to_dlpack(weight.view_as(weight))),
]


def test_the_memory_of_a_sharded_parameter_is_refused():
    case = Case(partial(Reader, lambda x, weight: x @ from_dlpack(to_dlpack(weight))), mlp_batch, F.mse_loss)
    with engine_for(case, stage=3) as engine, pytest.raises(UsageError, match="view_as"):
        engine.train_step(*case.batches([4])[0])


def test_a_transform_that_cannot_run_at_stage_3_is_refused():
    case = Case(
        partial(Reader, lambda x, weight: torch.func.grad(lambda x: (x @ weight).sum())(x)), mlp_batch, F.mse_loss
    )
    with engine_for(case, stage=3) as engine, pytest.raises(UsageError, match=r"use torch\.autograd\.grad"):
        engine.train_step(*case.batches([4])[0])


def with_inner_gradient(x, weight):
    """Each sample takes one step of descent on the weight, which does not couple the samples."""
    outputs = []
    for sample in x:
        (slope,) = torch.autograd.grad((sample @ weight).tanh().sum(), weight, create_graph=True)
        outputs.append(sample @ (weight - 0.1 * slope))
    return torch.stack(outputs)


def differentiate_and_transform():
    for read in (with_inner_gradient, *READS):
        check_parity(Case(partial(Reader, read), mlp_batch, F.mse_loss), [{"stage": 3}])
    plain, (x, _) = MLP.model(), MLP.batches([4])[0]
    with engine_for(MLP, stage=3, config={"activation_checkpointing": True}) as engine:
        actual, expected = (
            torch.autograd.grad(call(x).square().mean(), list(model.parameters()))
            for call, model in ((engine, engine.model), (plain, plain))
        )
        assert_close(actual, expected)
        (unused,) = torch.autograd.grad(engine.model.gain * 2, engine.model.layers[0].bias, materialize_grads=True)
        assert torch.equal(unused, torch.zeros(13))


def test_native_code_and_autograd_grad_see_a_sharded_parameter():
    run_ranks(2, differentiate_and_transform)


def mask_in_place(grad):
    grad[:, 30:] = 0


def hooked(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    layer = model.model.layers[1]
    model.model.embed_tokens.weight.register_hook(
        lambda grad: grad.index_fill(0, torch.arange(12, device=grad.device), 0)
    )
    layer.self_attn.q_proj.weight.register_hook(lambda grad: grad - grad.mean(0))
    layer.mlp.down_proj.weight.register_hook(mask_in_place)
    layer.mlp.up_proj.weight.register_hook(torch.zeros_like).remove()
    return model


def save_splittable(folder):
    torch.manual_seed(0)
    llama(num_attention_heads=2, num_key_value_heads=2, num_hidden_layers=2).save_pretrained(folder)


@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=pytest.mark.full)])
def test_gradient_hooks_see_the_whole_of_a_split_parameter(tmp_path, ranks):
    save_splittable(tmp_path)
    layouts = [
        {"config": {"tensor": {"size": 2}}},
        {"stage": 3, "config": {"tensor": {"size": 2, "sequence_parallel": True}}},
    ]
    layouts += [{"config": {"tensor": {"size": 2}, "pipeline": {"size": 2}}}] if ranks == 4 else []
    run_ranks(ranks, check_parity, Case(partial(hooked, tmp_path), token_batch), layouts)


def check_average(case, config, *, made_first=False, everywhere=True, transport="strict"):
    model, average = case.model(), partial(AveragedModel, multi_avg_fn=get_ema_multi_avg_fn(0.99))
    averaged, expected = average(model) if made_first else None, None
    config = {"precision": "bf16", **config}
    with start_engine(
        model, sgd(model.parameters()), transport=transport, config=config, loss_fn=case.loss_fn
    ) as engine:
        if averages := everywhere or engine.is_main:
            averaged = averaged or average(model)
        for batch in case.batches([4, 4, 4]):
            engine.train_step(*share(batch, engine))
            if averages:
                averaged.update_parameters(model)
            state = engine.full_state_dict()
            expected = {name: expected[name].lerp(value, 0.01) for name, value in state.items()} if expected else state
        if not made_first:
            assert_same_bits({name: value.cpu() for name, value in copy.deepcopy(model).state_dict().items()}, state)
    if averages:
        torch.testing.assert_close(averaged.module.state_dict(), expected, rtol=1e-6, atol=1e-8, check_device=False)


def average_under_all_layouts(folder):
    for stage in STAGES:
        check_average(MLP, {"zero": {"stage": stage}}, everywhere=stage % 2 == 0)
    check_average(MLP, {"zero": {"stage": 3}, "precision": "fp32"})
    case = Case(partial(transformers.AutoModelForCausalLM.from_pretrained, folder), token_batch)
    check_average(case, {"zero": {"stage": 3}})
    check_average(case, {"tensor": {"size": 2}}, made_first=True)
    with pytest.raises(UsageError, match="before building the engine"):
        check_average(case, {"tensor": {"size": 2}})
    with pytest.raises(UsageError, match=r"engine\.full_state_dict"):
        check_average(case, {"pipeline": {"size": 2}}, made_first=True)


def test_a_moving_average_follows_the_fp32_weights(tmp_path):
    save_splittable(tmp_path)
    run_ranks(2, average_under_all_layouts, tmp_path)


def average_on_gpus():
    for zero in ({"stage": 1, "offload_optimizer": "cpu"}, {"stage": 3}):
        check_average(MLP, {"zero": zero, "device": "cuda"}, transport="torch")


@pytest.mark.gpu
def test_a_moving_average_on_gpus():
    run_ranks(2, average_on_gpus)
