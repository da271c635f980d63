"""Ranks that do different things still serve each other's experts, and what cannot be split is refused."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from phalanx.errors import ConfigError, UsageError
from phalanx.finetune.model.expert_adapters import keep_experts_low_rank
from phalanx.parallel.expert import plan_experts
from phalanx.parallel.expert.selection import Selection
from support.mixtures import LORA, QWEN, adapted, mixture, text
from support.models import Case, llama
from support.parity import assert_close, engine_for, sgd, share, start_engine, train_plain
from support.ranks import run_ranks

TWO = {"expert": {"size": 2}}
BATCHES = QWEN.batches([2, 2, 2])


def manual_loop(stage):
    """Rank 0 has three forward passes, drops one and backpropagates two at once. Rank 1 has one, under `no_grad`."""
    plain, rank = QWEN.model(), dist.get_rank()
    losses = [QWEN.loss(plain, *batch) for batch in BATCHES]
    (losses[0] + 2 * losses[2]).backward()
    sgd(plain.parameters()).step()
    with engine_for(QWEN, stage=stage, transport="shm", config=TWO) as engine:
        if rank:
            with torch.no_grad():
                assert_close(engine(**BATCHES[1][0]).loss, losses[1].detach())
        else:
            first, _, last = (engine(**inputs).loss for inputs, _ in BATCHES)
            engine.backward(first + 2 * last, count=1)
        engine.step()
        assert_close(engine.full_state_dict(), plain.state_dict())

        prompt, options = BATCHES[0][0]["input_ids"][rank, None], {"max_new_tokens": 1 + 3 * rank, "do_sample": False}
        assert torch.equal(engine.model.eval().generate(prompt, **options), plain.eval().generate(prompt, **options))
        first = _ = last = None
        engine.train_step(*share(BATCHES[0], engine))
        assert len(engine._parts.wrappers.experts._exchange._records) <= 1  # the last is released at the next meeting


def other_adapters():
    plain, rank = LORA.model(), dist.get_rank()
    with engine_for(LORA, transport="shm", config=TWO) as engine:
        for model in (plain, engine.model):
            model.base_model.disable_adapter_layers() if rank else None
        with torch.no_grad():
            assert_close(engine(**BATCHES[rank][0]).logits, plain(**BATCHES[rank][0]).logits)


def idle_experts():
    """Two tokens cannot reach all of five experts with one each. The others decay, as slices of a used tensor do."""
    case = Case(lambda: mixture(num_experts_per_tok=1), lambda size, generator: text(size, generator, 2))
    batches = case.batches([1, 1])
    with engine_for(case, transport="shm", config=TWO) as engine:
        for batch in batches:
            engine.train_step(*share(batch, engine))
    assert_close(engine.model.state_dict(), train_plain(case, batches).state)


def dropping(recomputes):
    """Returns the weights after a step in which the experts' adapters drop half of their inputs."""
    torch.manual_seed(0)
    keep_experts_low_rank(model := adapted(modules=()).train())
    for module in model.modules():
        if hasattr(module, "lora_dropout"):
            module.lora_dropout["default"] = nn.Dropout(0.5)
    config = TWO | {"activation_checkpointing": recomputes}
    with start_engine(model, sgd(model.parameters()), transport="shm", config=config) as engine:
        validation = engine.eval_step(*share(BATCHES[0], engine)).loss
        assert engine.train_step(*share(BATCHES[0], engine)).loss != pytest.approx(validation, rel=1e-4)
    return model.state_dict()


def misuse():
    for stage, words in ((0, "each rank has only its own experts"), (3, "has values only inside its layer")):
        with engine_for(QWEN, stage=stage, transport="shm", config=TWO) as engine:
            with pytest.raises(UsageError, match=words):
                engine.backward(engine.model.model.layers[0].mlp.experts.down_proj.square().sum())
            with pytest.raises(UsageError, match="no rank holds the whole weights"):
                engine.model.state_dict()


def all_of_them():
    manual_loop(0)
    manual_loop(3)
    other_adapters()
    idle_experts()
    assert_close(dropping(True), dropping(False))
    misuse()


def test_ranks_that_do_different_things():
    run_ranks(2, all_of_them)


def with_own_forward():
    model = mixture()
    model.model.layers[1].mlp.experts.forward = lambda hidden, *_: hidden
    return model


def with_subclass():
    experts = (model := mixture()).model.layers[0].mlp.experts
    experts.__class__ = type("Doubled", (type(experts),), {"forward": lambda _, hidden, *__: 2 * hidden})
    return model


def with_tied_experts():
    model = mixture()
    first, second = (layer.mlp.experts for layer in model.model.layers)
    second.down_proj = first.down_proj
    return model


@pytest.mark.parametrize(
    ("build", "sizes", "words"),
    [
        (llama, (2,), "LlamaForCausalLM has no experts that can be split"),
        (mixture, (6,), "6 is more than the 5 experts of model.layers.0.mlp.experts"),
        (mixture, (3, 2), "3 times tensor.size 2 is more than the 5 experts"),
        (with_own_forward, (2,), "layers.1.mlp.experts has a replaced `forward`"),
        (with_subclass, (2,), "is a Doubled, which does not follow transformers' interface"),
        (with_tied_experts, (2,), "shares a weight with another module"),
    ],
)
def test_what_cannot_be_split_is_refused(build, sizes, words):
    with pytest.raises(ConfigError, match=words):
        plan_experts(build(), *sizes)


@pytest.mark.parametrize("seed", range(20))
def test_a_selection_sorts_by_key_and_sums_by_row(seed):
    generator = torch.Generator().manual_seed(seed)
    rows, slots, limit = (int(torch.randint(least, 6, (), generator=generator)) for least in (0, 1, 1))
    keys = torch.randint(limit + 2, (rows, slots), generator=generator)
    chosen = sorted((key, row) for row, each in enumerate(keys.tolist()) for key in each if key < limit)
    selection, values = Selection(keys, limit, len(chosen)), torch.randn(len(chosen), 3, generator=generator)
    assert selection.rows.tolist() == [row for _, row in chosen]
    assert_close(selection.collapse(values), torch.zeros(rows, 3).index_add_(0, selection.rows, values))
