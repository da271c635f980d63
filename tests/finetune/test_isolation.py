"""Which layers are made to see one document at a time, and that they then give each document's own result."""

import functools
from contextlib import ExitStack
from itertools import accumulate, pairwise

import pytest
import torch
from finetune import tiny, todays_models
from finetune.test_packed_loss import assert_equals_own_loss, examples
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import Tensor
from transformers.models.qwen3_5 import modeling_qwen3_5

from phalanx.finetune.data.packing import pack
from phalanx.finetune.model import isolation_probe
from phalanx.finetune.model.isolation_probe import choose_isolation
from phalanx.finetune.tasks.interface import LossOptions
from phalanx.finetune.tasks.sft.loss import CausalLMLoss
from phalanx.model.fusion import DocumentMask, fuse_layers
from phalanx.model.packing import Documents, Isolation, isolate_documents, run_by_document

NOTHING = Isolation([], [], [], [])
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
LLAMA_4 = {"head_dim": 8, "intermediate_size_mlp": 16, "num_local_experts": 2, "no_rope_layers": [1, 0]}


def chosen(model, length, longest=None, in_blocks=True):
    return choose_isolation(model, Tensor.float, length, longest or length, in_blocks=in_blocks)


def assert_packing_changes_nothing(model, isolation, lengths=(9, 2, 37, 50, 5, 9, 3), fused=False):
    rows, loss_fn = pack(examples(lengths), 64, True), CausalLMLoss(model, LossOptions())
    with ExitStack() as undo:
        if fused:
            fuse_layers(model, undo, on_gpu=False)
        isolate_documents(model, isolation, undo)
        assert_equals_own_loss(model, loss_fn, rows, packed=True)


def delta_net():
    return tiny.model("qwen3_5_text", **todays_models.QWEN_3_5, use_cache=False)


@st.composite
def batches(draw):
    batch, length = draw(st.integers(1, 3)), draw(st.integers(2, 90))
    inner = draw(st.sets(st.integers(0, batch * length), max_size=12))
    return Documents(batch, length, tuple(sorted(inner.union(range(0, batch * length + 1, length)))))


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(batches(), st.booleans(), st.sampled_from(["lazy", "boolean", "additive"]))
def test_any_causal_layer_gives_each_document_its_own_result(documents, may_pad, form):
    def layer(hidden, pair, *, masks):
        """A recurrence, an attention and a dependence on the index, with a result that is not for each token."""
        assert masks["counts"].tolist() == [list(range(hidden.shape[1] + 1))] * len(hidden)
        attended = torch.nn.functional.scaled_dot_product_attention(*[hidden[:, None]] * 3, masks["window"])[:, 0]
        return hidden.cumsum(1) * pair[0] + attended + torch.arange(hidden.shape[1])[:, None], hidden.sum()

    def masks(bounds, length):
        mask = DocumentMask.of(
            bounds, length, "cpu", window=5, dtype=torch.float64 if form == "additive" else torch.bool
        )
        counts = torch.arange(length + 1).repeat(len(mask), 1)
        return {"window": mask if form == "lazy" else mask.dense(), "counts": counts}

    torch.manual_seed(0)
    hidden, gate = torch.randn(2, documents.batch, documents.length, 4, dtype=torch.float64, requires_grad=True)
    keywords = {"masks": masks(documents.bounds, documents.length)}
    found, other = run_by_document(documents, layer, (hidden, (gate, None)), keywords, may_pad=may_pad)
    alone = []
    for start, end in pairwise(documents.bounds):
        own_hidden, own_gate = (each.flatten(0, 1)[None, start:end] for each in (hidden, gate))
        alone.append(layer(own_hidden, (own_gate,), masks=masks([0, end - start], end - start))[0])
    expected = torch.cat(alone, 1).view_as(hidden)
    assert other is None
    torch.testing.assert_close(
        *([x, *torch.autograd.grad(x.square().sum(), (hidden, gate))] for x in (found, expected))
    )


def test_plain_attention_is_left_packed_and_the_probe_runs_one_block_of_each_kind():
    model, widths = tiny.model(num_hidden_layers=4), {}
    for number, block in enumerate(model.model.layers):
        block.register_forward_pre_hook(lambda _, args, n=number: widths.setdefault(n, []).append(args[0].shape[1]))
    assert chosen(model, 100, longest=40) == NOTHING
    assert widths == {0: [40, 7, 114]}


@pytest.mark.parametrize("fused", [False, True])
def test_llama_4s_temperature_is_found_at_the_jobs_length(fused):
    model = tiny.model("llama4_text", **LLAMA_4, floor_scale=40, attention_chunk_size=16)
    assert chosen(model, 24) == NOTHING
    isolation = chosen(model, 64, longest=20)
    assert isolation == NOTHING._replace(padded=["model.layers.0.self_attn", "model.layers.1.self_attn"])
    assert_packing_changes_nothing(model, isolation, fused=fused)
    assert chosen(model, 64, in_blocks=False) is None


@pytest.mark.parametrize("family", ["glm4", "gpt_oss", "llama4", "nemotron_h"])
def test_the_probe_gives_a_long_sequence_to_the_feed_forward_layers_in_slices(family, monkeypatch):
    model, tokens = todays_models.build(family), []
    expected = chosen(model, 100)
    monkeypatch.setattr(isolation_probe, "_SLICE", 16)
    for name, module in model.named_modules():
        if name.endswith((".down_proj", "mlp.router")):
            module.register_forward_pre_hook(lambda _, args: tokens.append(args[0].shape[:-1].numel()))
    assert chosen(model, 100) == expected is not None
    assert max(tokens) == 16


def test_long_rope_goes_by_each_documents_own_length():
    model = tiny.model("phi3", rope_parameters=LONG_ROPE, original_max_position_embeddings=40)
    assert chosen(model, 40) == chosen(model, 64, longest=40) == NOTHING
    assert chosen(model, 41) == chosen(model, 64) == NOTHING._replace(exact=["model.rotary_emb"])
    assert_packing_changes_nothing(model, chosen(model, 64))


def test_dynamic_rope_does_not_begin_within_the_positions_that_a_job_may_use():
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
    model = tiny.model(rope_parameters=rope, max_position_embeddings=64)
    assert chosen(model, 64) == chosen(model, 128, longest=64) == NOTHING  # pairs are twice as wide
    assert_packing_changes_nothing(model, NOTHING)


def test_doges_window_is_kept_for_each_document():
    model = tiny.model("doge", keep_window_size=16)
    assert chosen(model, 64, longest=16) == NOTHING
    assert_packing_changes_nothing(model, chosen(model, 64))


def test_a_convolution_is_isolated_although_its_weights_hide_the_leak():
    model = tiny.model("lfm2", layer_types=["conv", "full_attention"], block_multiple_of=8)
    torch.nn.init.zeros_(model.model.layers[0].conv.conv.weight)
    assert chosen(model, 64) == NOTHING._replace(inside=["model.layers.0.conv"])
    mamba = todays_models.build("mamba")  # whose convolution is known, and whose scan is not
    for block in mamba.backbone.layers:
        torch.nn.init.zeros_(block.mixer.x_proj.weight)
    assert chosen(mamba, 64) == NOTHING._replace(padded=["backbone.layers.0.mixer", "backbone.layers.1.mixer"])


@pytest.mark.parametrize("family", ["qwen3_5", "nemotron_h", "lfm2"])
def test_projections_stay_packed_around_a_known_convolution_and_scan(family):
    model_type, settings, _ = todays_models.FAMILIES[family]
    is_text = family != "qwen3_5"
    model = todays_models.build(family) if is_text else tiny.model(f"{model_type}_text", **settings)
    isolation = chosen(model, 64)
    assert isolation.inside and isolation._replace(inside=[]) == NOTHING
    assert_packing_changes_nothing(model, isolation)
    assert_packing_changes_nothing(model, NOTHING._replace(padded=isolation.inside))


def test_a_model_whose_documents_cannot_be_kept_apart_is_not_packed():
    assert chosen(tiny.model("bloom"), 64) is None


def test_installed_kernels_get_the_boundaries_in_one_call(monkeypatch):
    """The kernels need a GPU, so these take their place, with the same arguments."""
    model, calls = delta_net(), []
    assert chosen(model, 64) == NOTHING._replace(inside=["model.layers.0.linear_attn"])
    convolve, delta_rule = modeling_qwen3_5.causal_conv1d_fn, modeling_qwen3_5.torch_chunk_gated_delta_rule

    def causal_conv1d_fn(hidden, weight, bias, activation, seq_idx=None, **_):
        if seq_idx is not None:
            assert (seq_idx.dtype, seq_idx.shape) == (torch.int32, (1, hidden.shape[2]))
        parts = [hidden] if seq_idx is None else hidden.split(seq_idx[0].bincount().tolist(), 2)
        return torch.cat([convolve(part, weight, bias, activation=activation) for part in parts], 2)

    def chunk_gated_delta_rule(*tensors, g, beta, cu_seqlens=None, cu_seqlens_cpu=None, **_):
        rule = functools.partial(delta_rule, use_qk_l2norm_in_kernel=True)
        if cu_seqlens is None:
            return rule(*tensors, g, beta)
        assert len(g) == 1 and torch.equal(cu_seqlens, cu_seqlens_cpu)
        calls.append(cu_seqlens.tolist())
        spans = pairwise(calls[-1])
        return torch.cat([rule(*(x[:, a:b] for x in (*tensors, g, beta)))[0] for a, b in spans], 1), None

    monkeypatch.setattr(modeling_qwen3_5, "causal_conv1d_fn", causal_conv1d_fn)
    assert chosen(model, 64).varlen == []  # one of the two is not enough
    monkeypatch.setattr(modeling_qwen3_5, "torch_chunk_gated_delta_rule", chunk_gated_delta_rule)
    isolation = chosen(model, 64)
    assert isolation == NOTHING._replace(varlen=["model.layers.0.linear_attn"])
    calls.clear()
    assert_packing_changes_nothing(model, isolation, lengths=(9, 40, 30, 19))
    assert calls == [list(accumulate([0, 9, 40, 30, 19]))]


def test_generation_and_padded_batches_run_the_models_own_code():
    model, ids = delta_net().eval(), torch.arange(10, 22).view(2, 6)
    inputs = {"input_ids": ids, "position_ids": torch.tensor([0, 1, 2] * 4).view(2, 6), "attention_mask": ids > 0}

    def results():
        return model(**inputs).logits, model.generate(ids, max_new_tokens=3, use_cache=True, do_sample=False)

    expected = results()
    with ExitStack() as undo:
        isolate_documents(model, chosen(model, 64), undo)
        torch.testing.assert_close(results(), expected, rtol=0, atol=0)
