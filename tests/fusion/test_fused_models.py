"""Which layers of a model are fused, and that the model's numbers stay."""

import copy
import pickle
from contextlib import ExitStack
from functools import cache, wraps
from unittest import mock

import pytest
import torch
import transformers
from torch import nn
from transformers.models.llama import modeling_llama

import phalanx
from phalanx.model.fusion import fuse_layers
from phalanx.model.fusion.dispatch import has_kernels
from phalanx.model.fusion.overrides import with_globals
from support.models import llama
from support.parity import assert_close, sgd

needs_kernels = pytest.mark.skipif(not has_kernels(), reason="this CPU uses torch's kernels")
SIZES = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "vocab_size": 50, "pad_token_id": 0}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "bos_token_id": 0, "eos_token_id": 0}
IDS = torch.arange(90).remainder(49).view(2, 45)
POSITIONS = torch.stack([torch.arange(45) % 17, torch.arange(45)])
ATTENTION = "GeneratedBackwardFor_phalanx_attend_defaultBackward"
NORM, SWIGLU, ROTARY = "_RMSNormBackward", "_SwiGLUBackward", "_RotationBackward"


def kernels_behind(loss):
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return {type(node).__name__ for node in seen} & {ATTENTION, NORM, SWIGLU, ROTARY}


def fused_kernels(model, **inputs):
    """Those that run, once the loss and the gradients have proved equal to the model's own."""
    results = []
    with ExitStack() as undo:
        for _ in ("plain", "fused"):
            torch.manual_seed(0)
            loss = model(input_ids=IDS, labels=IDS, use_cache=False, **inputs).loss
            results.append((loss, torch.autograd.grad(loss, list(model.parameters()), allow_unused=True)))
            fuse_layers(model, undo, on_gpu=False)
    assert_close(*results)
    return kernels_behind(loss)


@needs_kernels
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    ("kind", "more", "expected"),
    [
        ("llama", {}, {ATTENTION, NORM, SWIGLU, ROTARY}),
        ("llama", {"hidden_act": "gelu"}, {ATTENTION, NORM, ROTARY}),
        ("llama", {"attn_implementation": "eager", "mlp_bias": True}, {ATTENTION, NORM, SWIGLU, ROTARY}),
        ("qwen3", {}, {ATTENTION, NORM, SWIGLU, ROTARY}),
        ("mistral", {"sliding_window": 5}, {ATTENTION, NORM, SWIGLU, ROTARY}),
        ("mixtral", {"num_local_experts": 3}, {ATTENTION, NORM, ROTARY}),
        ("gemma", {}, {ATTENTION, ROTARY}),  # its norm adds 1 to the weight
        ("phi3", {}, {ATTENTION, NORM, ROTARY}),  # its gate and up projections are one matrix
        ("gpt2", {"attn_pdrop": 0.0}, {ATTENTION}),
        ("cohere", {}, {ATTENTION, SWIGLU}),  # it rotates neighbours, not halves
        ("gpt_neox", {"num_key_value_heads": 4}, {ATTENTION}),  # and this a part of each head
    ],
)
def test_a_model_gets_the_kernels_that_fit_it(kind, more, expected, packed):
    config = transformers.AutoConfig.for_model(kind, **SIZES | HEADS | more)
    model = transformers.AutoModelForCausalLM.from_config(config).train()
    assert fused_kernels(model, **({"position_ids": POSITIONS} if packed else {})) == expected


def small_llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, **HEADS))


@needs_kernels
def test_another_model_of_the_family_is_untouched_even_during_a_fused_call():
    model, other, rotary, seen = small_llama(), small_llama(), modeling_llama.apply_rotary_pos_emb, []

    def run_the_other(*_):
        seen.append((modeling_llama.apply_rotary_pos_emb, kernels_behind(other(IDS, labels=IDS).loss)))

    model.model.layers[0].self_attn.q_proj.register_forward_hook(run_the_other)
    assert ROTARY in fused_kernels(model)
    assert seen == [(rotary, set())] * 2


@needs_kernels
@pytest.mark.parametrize(
    ("name", "is_fused"), [("apply_rotary_pos_emb", False), ("ALL_ATTENTION_FUNCTIONS", True)], ids=["rotary", "other"]
)
def test_a_global_that_the_script_replaces_after_fusing_takes_effect(name, is_fused):
    model = small_llama()
    with ExitStack() as undo:
        fuse_layers(model, undo, on_gpu=False)
        assert ROTARY in kernels_behind(model(IDS, labels=IDS).loss)
        with mock.patch.object(modeling_llama, name, wraps=getattr(modeling_llama, name)) as replacement:
            assert (ROTARY in kernels_behind(model(IDS, labels=IDS).loss)) == is_fused
        assert replacement.mock_calls


def test_a_function_with_another_global_keeps_its_decorators_and_defaults():
    def doubled(function):
        return wraps(function)(lambda *args: 2 * function(*args))

    def function(x=1, *, y=10):
        return x + y + len(SIZES)

    assert with_globals(doubled(doubled(function)), {"SIZES": "ab"})() == 4 * 13
    assert function() == 11 + len(SIZES) != 13
    assert with_globals(cache(function), {"SIZES": "ab"}) is None


@needs_kernels
def test_padding_a_hook_a_replaced_forward_and_autocast_keep_the_models_own_code():
    assert fused_kernels(small_llama(), attention_mask=(POSITIONS < 40).long()) == {NORM, SWIGLU, ROTARY}
    model = small_llama()
    for block in model.model.layers:
        block.mlp.act_fn.register_forward_hook(lambda _, __, output: 2 * output)
    for norm in (module for name, module in model.named_modules() if name.endswith("norm")):
        norm.forward = norm.weight.mul
    assert fused_kernels(model) == {ATTENTION, ROTARY}
    with torch.autocast("cpu", torch.bfloat16):
        assert fused_kernels(small_llama()) == set()


@pytest.mark.parametrize("kind", ["olmo2", "helium", "t5"])
@pytest.mark.parametrize(
    ("given", "weights"), [(torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16), (torch.float64,) * 2]
)
def test_a_norm_keeps_its_own_casts(kind, given, weights):
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **SIZES | HEADS)).to(weights)
    norm, hidden = model.encoder.final_layer_norm if kind == "t5" else model.norm, torch.randn(3, 32, dtype=given)
    nn.init.normal_(norm.weight)
    plain = norm(hidden)
    with ExitStack() as undo:
        fuse_layers(model, undo, on_gpu=False)
        torch.testing.assert_close(norm(hidden), plain, rtol=0, atol=0)


def test_a_model_that_rotates_bf16_heads_by_fp32_angles_keeps_their_dtype():
    model = transformers.Olmo2ForCausalLM(transformers.Olmo2Config(**SIZES, **HEADS)).bfloat16()
    plain = model(IDS).past_key_values.layers[0].keys
    with ExitStack() as undo:
        fuse_layers(model.model.layers[0].self_attn.apply(keep_norm), undo, on_gpu=False)
        torch.testing.assert_close(model(IDS, use_cache=True).past_key_values.layers[0].keys, plain, rtol=0, atol=0)


def test_a_replaced_activation_and_a_tensor_for_a_number_are_obeyed():
    model = small_llama()
    model.model.norm.variance_epsilon = torch.tensor(0.1)
    for block in model.model.layers:
        block.mlp.act_fn.forward, block.self_attn.scaling = torch.tanh, torch.tensor(0.3)
    assert fused_kernels(model) <= {NORM, ROTARY}


def test_a_graph_module_keeps_its_own_code():
    model, x = torch.fx.symbolic_trace(nn.Linear(8, 8)), torch.randn(3, 8)
    plain = model(x)
    with ExitStack() as undo:
        fuse_layers(model, undo, on_gpu=False)
        assert torch.equal(model(x), plain)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_several_gradients_can_be_taken_at_once():
    model, hidden, grads = small_llama().model, torch.randn(2, 45, 32, requires_grad=True), torch.randn(3, 2, 45, 32)
    results = []
    with ExitStack() as undo:
        for _ in ("plain", "fused"):
            out = model(inputs_embeds=hidden, position_ids=POSITIONS, use_cache=False).last_hidden_state
            results.append(torch.autograd.grad(out, hidden, grads, is_grads_batched=True))
            fuse_layers(model, undo, on_gpu=False)
    assert_close(*results)


def keep_norm(module):
    if type(module).__name__.endswith("Norm"):
        module.forward = module.forward


class OwnAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(8, 24)

    def forward(self, x):
        query, key, value = self.project(x).unflatten(-1, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        return (
            nn.functional.scaled_dot_product_attention(query=query, key=key, value=value, is_causal=True)
            .square()
            .mean()
        )


@needs_kernels
@pytest.mark.parametrize(("config", "expected"), [({}, {ATTENTION}), ({"fuse_layers": False}, set())])
def test_a_scripts_own_attention_is_fused_unless_the_config_forbids_it(config, expected):
    model, x = OwnAttention(), torch.randn(3, 20, 8)
    plain = model(x).detach()
    with phalanx.Engine(model, sgd(model.parameters()), {"device": "cpu", **config}) as engine:
        loss = engine(x)
        assert kernels_behind(loss) == expected
        assert_close(loss, plain)
    assert kernels_behind(model(x)) == set()


def test_a_copy_or_a_pickle_of_the_model_has_its_own_code():
    model, ids = llama(), IDS % 30
    with phalanx.Engine(model, sgd(model.parameters()), {"device": "cpu"}):
        pickled = pickle.dumps(model)
        assert b"phalanx" not in pickled
        for other in (copy.deepcopy(model), pickle.loads(pickled)):
            loss = other(ids, labels=ids).loss
            assert kernels_behind(loss) == set()
            assert_close(loss, model(ids, labels=ids).loss)
