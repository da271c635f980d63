"""Packed sequences train and validate without a length x length tensor, and with plain transformers' numbers."""

import traceback
from contextlib import ExitStack
from functools import partial

import pytest
import torch
import transformers
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode

import phalanx
from phalanx.model.fusion import DocumentMask, fuse_layers, matmul
from support.gpus import on_gpus
from support.models import Case
from support.parity import assert_close, check_parity, engine_for, share
from support.ranks import run_ranks

LENGTH = 23  # no other dimension of these models has this size
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "vocab_size": 50, "pad_token_id": 0}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "bos_token_id": 0, "eos_token_id": 0}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
MODELS = {
    "plain": ("llama", {}),
    "eager": ("llama", {"attn_implementation": "eager"}),
    "learned positions": ("gpt2", {"attn_pdrop": 0.0, "resid_pdrop": 0.0, "embd_pdrop": 0.0}),
    "window": ("mistral", {"sliding_window": 5}),
    "soft cap": ("gemma2", {"sliding_window": 5, "attn_logit_softcapping": 0.05, "attn_implementation": "eager"}),
    "sinks": ("gpt_oss", {"sliding_window": 5, **EXPERTS}),
    "wide heads": ("llama", {"head_dim": 288}),
    "chunks": ("llama4_text", {"attention_chunk_size": 6, "intermediate_size_mlp": 24, **EXPERTS}),
    "narrow values": ("deepseek_v3", {**LATENT, "num_key_value_heads": 4}),
    "an unused window": ("qwen2_moe", {"num_experts": 4, "moe_intermediate_size": 8}),
}


def build(name):
    kind, changes = MODELS[name]
    config = transformers.AutoConfig.for_model(kind, **SIZES | changes)
    return transformers.AutoModelForCausalLM.from_config(config)


def packed_batch(samples, generator, length=LENGTH):
    ids = torch.randint(1, 50, (samples, length), generator=generator)
    positions = torch.arange(length) % torch.randint(4, 15, (samples, 1), generator=generator)
    return {"input_ids": ids, "labels": ids, "position_ids": positions, "use_cache": False}, None


class NoSquares(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        assert type(result) is not torch.Tensor or result.shape.count(LENGTH) < 2, function
        return result


def loss_and_gradients(model, inputs):
    loss = model(**inputs).loss
    return loss, torch.autograd.grad(loss, list(model.parameters()))


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_a_model_keeps_its_numbers_without_a_dense_mask(name, packed):
    torch.manual_seed(0)
    model, (inputs, _) = build(name).train(), packed_batch(2, torch.default_generator)
    inputs |= {} if packed else {"position_ids": None}
    implementation, expected = model.config._attn_implementation, loss_and_gradients(model, inputs)
    with ExitStack() as undo, NoSquares():
        fuse_layers(model, undo, on_gpu=False)
        assert_close(loss_and_gradients(model, inputs), expected)
        assert model.config._attn_implementation == implementation


def test_dropout_needs_no_dense_mask_either():
    model = transformers.GPT2LMHeadModel(transformers.AutoConfig.for_model("gpt2", **SIZES)).train()
    with ExitStack() as undo, NoSquares():
        fuse_layers(model, undo, on_gpu=False)
        assert loss_and_gradients(model, packed_batch(2, torch.default_generator)[0])[0].isfinite()


@pytest.mark.parametrize("habit", ["a cache", "padding", "a mask of ones", "weights", "a hook that reads the mask"])
@pytest.mark.parametrize("name", ["plain", "sinks"])
def test_what_transformers_would_do_otherwise_is_still_done(name, habit):
    """With a cache or a padding mask, it lets documents see each other."""
    model, (inputs, _) = build(name).train(), packed_batch(2, torch.default_generator)
    model.set_attn_implementation("eager" if habit == "weights" else model.config._attn_implementation)
    inputs |= {
        "a cache": {"use_cache": True},
        "padding": {"attention_mask": (torch.arange(LENGTH) > 2).repeat(2, 1)},
        "a mask of ones": {"attention_mask": torch.ones(2, LENGTH)},
        "weights": {"output_attentions": True},
    }.get(habit, {})
    if habit.startswith("a hook"):
        model.model.layers[1].self_attn.register_forward_pre_hook(
            lambda _, args, more: (args, more | {"attention_mask": more["attention_mask"].flip(0)}), with_kwargs=True
        )
    expected = loss_and_gradients(model, inputs), model(**inputs).attentions
    with ExitStack() as undo:
        fuse_layers(model, undo, on_gpu=False)
        assert_close((loss_and_gradients(model, inputs), model(**inputs).attentions), expected)


def test_an_eager_function_that_computes_something_else_is_kept(monkeypatch):
    llama = transformers.models.llama.modeling_llama
    usual = llama.eager_attention_forward

    def tempered(module, query, key, value, attention_mask, scaling, dropout=0.0, **kwargs):
        return usual(module, query, key, value, attention_mask, scaling * getattr(module, "heat", 1), dropout)

    monkeypatch.setattr(llama, "eager_attention_forward", tempered)
    model, (inputs, _) = build("eager").train(), packed_batch(2, torch.default_generator)
    model.model.layers[0].self_attn.heat = 500
    expected = loss_and_gradients(model, inputs)
    with ExitStack() as undo:
        fuse_layers(model, undo, on_gpu=False)
        assert_close(loss_and_gradients(model, inputs), expected)


def refuse(*_):
    raise AssertionError("a dense mask was built")


def without_dense_masks(name, layouts, device="cpu", backend="aot_eager"):
    torch._dynamo.config.fail_on_recompile_limit_hit = True
    torch.compile = partial(torch.compile, backend=backend)
    DocumentMask._materialize = refuse
    for own in ("sdpa", "eager"):
        transformers.AttentionMaskInterface.register(own, partial(only_outside_the_engine, own_mask(own)))
    case = Case(partial(build, name), packed_batch)
    check_parity(case, layouts, rows=(4, 4, 4), device=device)
    [batch] = case.batches([4])
    expected = case.model()(**batch[0]).loss.item()
    for layout in layouts:
        with engine_for(case, **layout | {"config": layout["config"] | {"device": device}}) as engine:
            assert_close(engine.eval_step(*share(batch, engine)).loss, expected)
    return counters["stats"]["unique_graphs"], sum(counters["graph_break"].values())


def own_mask(name):
    return transformers.AttentionMaskInterface()[name]


def only_outside_the_engine(usual, **request):
    """The reference runs in the same process, after its engine has closed."""
    caller = traceback.extract_stack()
    assert not any(frame.filename.endswith("phalanx/engine/engine.py") for frame in caller), "a dense mask was built"
    return usual(**request)


RECOMPUTED = {"activation_checkpointing": True}
LAYOUTS = [
    {"stage": 3, "config": {**RECOMPUTED, "activation_offload": True}},
    {"config": {"pipeline": {"size": 2}, **RECOMPUTED}},
    {"config": {"pipeline": {"size": 2, "split": ["model.layers.1.self_attn.o_proj"]}}},
]
SPLIT = {"config": {"tensor": {"size": 2, "sequence_parallel": True}, **RECOMPUTED}}


@pytest.mark.parametrize(("name", "more"), [("soft cap", [SPLIT]), ("sinks", []), ("chunks", [])])
def test_no_layout_builds_a_dense_mask_in_training_recomputation_or_validation(name, more):
    run_ranks(2, without_dense_masks, name, LAYOUTS + more)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["soft cap", "sinks", "chunks", "wide heads"])
def test_nor_does_any_on_gpus(name):
    layouts = [layout | {"transport": "torch"} for layout in LAYOUTS]
    on_gpus("nccl", without_dense_masks, name, layouts, "cuda")


@pytest.mark.parametrize("name", ["plain", "soft cap"])
def test_compiled_blocks_keep_our_attention_in_one_graph_for_any_documents(name):
    layouts = [{"stage": 3, "config": {"compile": True, **RECOMPUTED}}]
    kinds = 2 if name == "soft cap" else 1  # with and without a window
    for graphs, breaks in run_ranks(2, without_dense_masks, name, layouts):
        assert (graphs, breaks) == (2 * (kinds + 1), 0)  # and the loss's, each for training and for validation


@pytest.mark.inductor
@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", ["plain", "sinks"])
def test_inductor_compiles_around_our_attention(name):
    layouts = [{"stage": 3, "config": {"compile": True, **RECOMPUTED}}]
    run_ranks(1, without_dense_masks, name, layouts, backend="inductor", limit=800)


def leaving_the_cache_open(configs):
    case = Case(partial(build, "plain"), packed_batch)
    [(inputs, _)] = case.batches([2])
    del inputs["use_cache"]
    for config in configs:
        with pytest.raises(phalanx.UsageError, match="pass use_cache=False"):
            engine_for(case, config=config).train_step(inputs)


def test_a_layout_does_not_decide_whether_documents_see_each_other():
    run_ranks(1, leaving_the_cache_open, [RECOMPUTED, {"compile": True}])
    run_ranks(2, leaving_the_cache_open, [{"pipeline": {"size": 2}}])


def changing_widths():
    torch.compile = partial(torch.compile, backend="aot_eager")
    lengths = iter([23, 31, 9, 40, 17] * 2)
    case = Case(
        partial(build, "plain"), lambda samples, generator: packed_batch(samples, generator, 14 + next(lengths))
    )
    check_parity(case, [{"config": {"compile": True}}], rows=(2,) * 5, validates=False)
    return counters["stats"]["unique_graphs"]


def test_changing_widths_compile_once_more_and_no_further():
    assert run_ranks(1, changing_widths) == [4]  # the block and the loss, for one width and for any


def test_the_compiler_keeps_our_matmul_in_its_graph():
    layer, x = torch.nn.Linear(24, 16).bfloat16(), torch.randn(2, 5, 24).bfloat16().requires_grad_()
    graphs = []
    compiled = torch.compile(matmul.traced_linear, backend=lambda graph, _: graphs.append(graph) or graph)
    found, expected = (
        [out, *torch.autograd.grad(out.square().sum(), [x, *layer.parameters()])]
        for out in (compiled(layer, x), layer(x))
    )
    torch.testing.assert_close(found, expected)
    assert ["phalanx.matmul" in graph.code for graph in graphs] == [True]
