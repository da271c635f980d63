"""A script unfreezes parameters or adds an adapter in mid-run, and goes on as one process would."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn

from phalanx import UsageError
from support.models import CASES, Case, llama, token_batch
from support.parity import History, adamw, assert_same_history, engine_for, history_of, plain_update, sgd, share
from support.pretrained import assert_same_bits
from support.ranks import run_ranks

MLP = CASES["mlp"]


def pretrained(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model.model.layers[0].requires_grad_(False)
    model.model.embed_tokens.requires_grad_(False)
    return model


def unfreeze(model, optimizer, step):
    """The norm rests for a step across the change, and must find its momentum again."""
    model.model.norm.requires_grad_(step != 2)
    if step == 2:
        model.model.layers[0].requires_grad_(True)
        model.model.embed_tokens.requires_grad_(True)


def add_adapter(model, optimizer, step):
    import peft

    if step == 2:
        before = set(model.parameters())
        torch.manual_seed(dist.get_rank() if hasattr(model.lm_head.weight, "master_copy") else 0)
        config = peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"], init_lora_weights=False)
        peft.inject_adapter_in_model(config, model)
        model.model.layers[1].requires_grad_(True)
        optimizer.add_param_group({"params": [p for p in model.parameters() if p not in before]})


def train_changing(case, change, make_optimizer, batches):
    model, history = case.model(), History()
    optimizer = make_optimizer(model.parameters())
    for step, batch in enumerate(batches):
        change(model, optimizer, step)
        (loss := case.loss(model, *batch)).backward()
        plain_update(model, optimizer, history, loss)
    return history


def check_change(folder, change, make_optimizer, layouts, transport="strict"):
    case = Case(partial(pretrained, folder), token_batch)
    batches = case.batches([4, 3, 1, 4])
    expected = train_changing(case, change, make_optimizer, batches)
    for layout in layouts:
        optimizers, results = [], []
        keep = lambda parameters: optimizers.append(make_optimizer(parameters)) or optimizers[0]  # noqa: B023, E731
        with engine_for(case, keep, transport=transport, config=layout) as engine:
            for step, batch in enumerate(batches):
                change(engine.model, optimizers[0], step)
                results.append(engine.train_step(*share(batch, engine)))
            history = history_of(engine, results)
        assert_same_history(history, expected, str(layout))
        assert_same_bits(engine.model.state_dict(), history.state)


@pytest.fixture
def folder(tmp_path):
    torch.manual_seed(0)
    sizes = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 2}
    llama(tie_word_embeddings=True, **sizes).save_pretrained(tmp_path)
    return tmp_path


def stages(*numbers, **more):
    return [{"zero": {"stage": number}, **more} for number in numbers]


def change_under_all_layouts(folder):
    split = [{"tensor": {"size": 2}}, *stages(0, 3, pipeline={"size": 2}), {"data_size": 1}]
    check_change(folder, unfreeze, sgd, [*stages(0, 1, 3), *split])
    check_change(folder, add_adapter, sgd, [*stages(0, 2), *stages(3, activation_checkpointing=True)])
    on_disk = {"zero": {"stage": 2, "offload_optimizer": "disk", "offload_dir": str(folder / "disk")}}
    check_change(folder, unfreeze, adamw, [on_disk])
    check_change(folder, unfreeze, partial(torch.optim.Adagrad, initial_accumulator_value=0.1), stages(1))


def test_unfreezing_and_adding_an_adapter_keep_the_other_parameters_optimizer_state(folder):
    run_ranks(2, change_under_all_layouts, folder)


@pytest.mark.gpu
def test_unfreezing_on_gpus(folder):
    offloaded = {"zero": {"stage": 3, "offload_params": "cpu", "offload_optimizer": "cpu"}, "device": "cuda"}
    run_ranks(2, check_change, folder, unfreeze, sgd, [*stages(1, 3, device="cuda"), offloaded], "torch")


def first_layer_frozen():
    model = MLP.build()
    model.layers[0].requires_grad_(False)
    return model


def resume_and_misuse(folder):
    case, batches = Case(first_layer_frozen, MLP.batch, MLP.loss_fn), MLP.batches([4, 4, 1])
    states = []
    for resumes in (False, True):
        with engine_for(case, adamw, stage=2, config={"precision": "bf16"}) as engine:
            if resumes:
                engine.load(folder)  # while the layer is still frozen
            engine.model.requires_grad_(True)
            if not resumes:
                assert_same_bits(engine.full_state_dict(), case.model().state_dict())
                for batch in batches[:2]:
                    engine.train_step(*share(batch, engine))
                engine.save(folder)
            x, y = share(batches[2], engine)
            if len(x):
                engine.backward(case.loss_fn(engine(x).float(), y))
            engine.step()
            states.append(engine.full_state_dict())
    assert_same_bits(*states)

    with engine_for(case, stage=3) as engine:
        layer, (x, y) = engine.model.layers[0], batches[0]
        (layer.weight, layer.bias)[engine.rank].requires_grad_(True)
        with pytest.raises(UsageError, match=r"layers\.0\.weight is unfrozen on rank 0 and unchanged on rank 1"):
            engine.train_step(x, y)
        layer.requires_grad_(False)
        engine.backward(case.loss_fn(engine(x), y))
        layer.requires_grad_(True)
        with pytest.raises(UsageError, match="while the engine held gradients"):
            engine.step()
        engine.zero_grad()
        assert not engine.train_step(x, y).skipped
    with engine_for(case, config={"pipeline": {"size": 2}}) as engine:
        engine.model.extra = nn.Linear(2, 2)
        with pytest.raises(UsageError, match=r"extra\.weight was added after the model was split"):
            engine.train_step(x, y)
        del engine.model.extra


def test_a_run_that_unfroze_a_layer_resumes_and_a_change_that_cannot_be_followed_is_refused(tmp_path):
    run_ranks(2, resume_and_misuse, tmp_path)
