"""Other libraries set and remove `forward` on a wrapped model, and the numbers stay plain PyTorch's."""

from contextlib import ExitStack
from functools import partial, wraps
from itertools import permutations
from types import MethodType

import pytest
import torch
import transformers

import phalanx
from phalanx.model.patching import Order, forward_in_graph, wrap_method
from support.models import Case, llama, token_batch
from support.parity import History, assert_close, assert_same_history, engine_for, history_of, plain_update, sgd, share
from support.ranks import run_ranks

EVEN = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2}
CASE = Case(partial(llama, **EVEN), token_batch)
SEQUENCES = {"tensor": {"size": 2, "sequence_parallel": True}}
LAYOUTS = [{"zero": {"stage": 3}, "activation_checkpointing": True}, SEQUENCES, {"pipeline": {"size": 2}}]


def append_name(name, forward, names):
    return forward([*names, name])


@pytest.mark.parametrize("orders", list(permutations([Order.KERNEL, Order.TENSOR_PARALLEL, Order.PIPELINE])))
def test_wrappers_nest_by_their_order_and_equal_ones_as_they_were_added(orders):
    module = torch.nn.Identity()
    with ExitStack() as undo:
        for order in orders:
            wrap_method(module, "forward", partial(append_name, order.name), undo, order)
        with ExitStack() as inner_undo:
            wrap_method(module, "forward", partial(append_name, "later"), inner_undo, Order.KERNEL)
            assert module([]) == ["PIPELINE", "TENSOR_PARALLEL", "later", "KERNEL"]
        assert module([]) == ["PIPELINE", "TENSOR_PARALLEL", "KERNEL"]
        assert forward_in_graph(module, Order.PIPELINE, is_whole_graph=True)([]) == ["TENSOR_PARALLEL", "KERNEL"]
    assert "forward" not in vars(module)


def remove_all(model):
    for module in model.modules():
        vars(module).pop("forward", None)


def doubled_norm(norm, hidden):
    return 2 * type(norm).forward(norm, hidden)


def replace_norms(model):
    for block in model.model.layers:
        block.input_layernorm.forward = MethodType(doubled_norm, block.input_layernorm)
        block.mlp.act_fn.forward = torch.tanh


def enclose_projections(model):
    """Outside the all-reduce, or each rank of a tensor group would add its own 0.1."""

    def enclosed(usual):
        return wraps(usual)(lambda hidden: usual(hidden) + 0.1)

    for block in model.model.layers:
        block.mlp.down_proj.forward = enclosed(block.mlp.down_proj.forward)


def enclose_and_put_back(model):
    for module in model.modules():
        usual, module.forward = module.forward, None
        module.forward = usual


def replace_the_class(model):
    class Tripled(type(model.model.norm)):
        def forward(self, hidden):
            return 3 * super().forward(hidden)

    for block in model.model.layers:
        block.post_attention_layernorm.__class__ = Tripled


CHANGES = [remove_all, replace_norms, enclose_projections, enclose_and_put_back, replace_the_class]


def changed_in_mid_run(config, changes):
    torch.compile = partial(torch.compile, backend="eager")
    batches = CASE.batches((4, 4))
    for change in changes:
        plain, history = CASE.model(), History()
        optimizer = sgd(plain.parameters())
        with engine_for(CASE, config=config) as engine:
            results = []
            for step, batch in enumerate(batches):
                for model in (plain, engine.model) * step:
                    change(model)
                (loss := CASE.loss(plain, *batch)).backward()
                plain_update(plain, optimizer, history, loss)
                results.append(engine.train_step(*share(batch, engine)))
            assert_same_history(history_of(engine, results), history, change.__name__)
        own = [[name for name, m in model.named_modules() if "forward" in vars(m)] for model in (plain, engine.model)]
        assert own[0] == own[1] or change is enclose_and_put_back
        assert_close(*(CASE.loss(model, *batches[0]) for model in (engine.model, plain)))


@pytest.mark.parametrize("config", LAYOUTS, ids=["zero", "tensor", "pipeline"])
def test_a_change_of_forward_in_mid_run_has_the_effect_that_it_has_in_one_process(config):
    run_ranks(2, changed_in_mid_run, config, CHANGES)


def test_so_it_has_inside_compiled_blocks():
    run_ranks(1, changed_in_mid_run, {"compile": True}, [remove_all, replace_norms, enclose_projections])


def bypassed():
    [batch] = CASE.batches([4])
    engine = engine_for(CASE, config=SEQUENCES)
    layer = engine.model.model.layers[0].mlp.down_proj
    layer.kept, layer.forward = layer.forward, MethodType(torch.nn.Linear.forward, layer)
    with pytest.raises(phalanx.UsageError, match=r"Linear\.forward was replaced .* before you build the engine"):
        engine.train_step(*batch)


def test_a_replacement_that_bypasses_a_collective_is_refused():
    run_ranks(2, bypassed)


def called_directly(folder):
    plain, model = (transformers.AutoModelForCausalLM.from_pretrained(folder).train() for _ in range(2))
    ids = torch.arange(1, 13).view(2, 6)
    with phalanx.Engine(model, sgd(model.parameters()), {"device": "cpu", **SEQUENCES}), torch.no_grad():
        for change in (lambda each: each.eval(), lambda each: each.train(), lambda each: remove_all(each.model)):
            for each in (plain, model):
                change(each)
            assert_close(model(ids, labels=ids).loss, plain(ids, labels=ids).loss)


def test_a_direct_call_finds_the_wrappers_in_place(tmp_path):
    llama(**EVEN).save_pretrained(tmp_path)
    run_ranks(2, called_directly, tmp_path)
