from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from finetune import tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import cross_entropy, linear
from torch.utils._python_dispatch import TorchDispatchMode

from phalanx import ConfigError
from phalanx.finetune.data.packing import IGNORED, collate, pack
from phalanx.finetune.data.tokens import Example
from phalanx.finetune.tasks.interface import LossOptions
from phalanx.finetune.tasks.sft.loss import CausalLMLoss
from phalanx.finetune.tasks.sft.probes import isolates_documents, probe_head
from phalanx.parallel import head
from phalanx.parallel.tensor import VocabShard
from phalanx.parallel.tensor.logits import VocabParallelLogits

MODELS = {
    "plain": ("llama", {}),
    "tied": ("gpt2", {}),
    "soft cap": ("gemma2", {"final_logit_softcapping": 1.5, "head_dim": 8}),
    "scale": ("granite", {"logits_scaling": 3.0}),
    "head bias": ("phi", {}),
    "router loss": ("mixtral", {"output_router_logits": True, "router_aux_loss_coef": 0.1, "num_local_experts": 4}),
}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(head, "CHUNK_LOGITS", 5 * tiny.VOCABULARY)


def examples(lengths):
    random = np.random.default_rng(0)
    made = [Example(random.integers(1, tiny.VOCABULARY, n, dtype=np.int32), np.arange(n) >= n // 2) for n in lengths]
    return tiny.Examples(example.piece(0, len(example)) for example in made)


def probed_loss(model, length, *, is_chunked=True):
    transform = probe_head(model, length)
    assert (transform is not None) == is_chunked
    return CausalLMLoss(model, LossOptions(transform=transform))


def own_loss(model, example):
    ids = torch.from_numpy(example.ids).long()[None]
    return model(input_ids=ids, labels=ids.where(torch.from_numpy(example.trained), IGNORED)).loss


def assert_equals_own_loss(model, loss_fn, rows, packed):
    documents = [example for row in rows for example in row]
    expected = sum(own_loss(model, example) * example.trained.sum() for example in documents)
    inputs, target = collate(rows, packed)
    with loss_fn.installed():
        total, count = loss_fn(model(**inputs), target)
    assert count == sum(example.trained.sum() for example in documents)
    found, wanted = ([x / count, *torch.autograd.grad(x / count, list(model.parameters()))] for x in (total, expected))
    torch.testing.assert_close(found, wanted, rtol=1e-5, atol=1e-5)


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(2, 16), min_size=1, max_size=30), st.booleans())
def test_packing_keeps_each_example_whole_and_no_label_crosses_a_boundary(lengths, keep_order):
    originals = examples(lengths)
    rows = pack(originals, 16, keep_order)
    placed = [example for row in rows for example in row]
    arrange = list if keep_order else sorted
    assert arrange(map(id, placed)) == arrange(map(id, originals))
    inputs, target = collate(rows, packed=True)
    assert inputs["input_ids"].shape[1] <= 16
    assert len(rows) <= 2 * sum(lengths) / 16 + 1
    labelled = target["labels"] != IGNORED
    assert target["labels"][labelled].tolist() == [token for e in placed for token in e.ids[e.trained]]
    assert (inputs["input_ids"].roll(-1, 1)[labelled] == target["labels"][labelled]).all()
    assert (inputs["position_ids"].roll(-1, 1)[labelled] > 0).all()


@pytest.mark.parametrize("name", MODELS)
def test_chunked_loss_and_gradients_are_the_models_own(name):
    kind, changes = MODELS[name]
    model = tiny.model(kind, **changes)
    if model.lm_head.bias is not None:
        torch.nn.init.normal_(model.lm_head.bias)
    loss_fn = probed_loss(model, 32)
    assert isolates_documents(model, 32)
    assert_equals_own_loss(model, loss_fn, [examples([23])], packed=False)
    if name != "router loss":  # it couples the tokens of a batch
        assert_equals_own_loss(model, loss_fn, pack(examples([9, 2, 17, 30, 5]), 32, True), packed=True)


@pytest.mark.parametrize("kind", ["mixtral", "qwen2_moe"])
def test_a_router_loss_leaves_out_padding(kind):
    model = tiny.model(kind, output_router_logits=True, router_aux_loss_coef=0.5)
    loss_fn = probed_loss(model, 32)
    inputs, target = collate([[example] for example in examples([23, 3, 9])], packed=False)
    mask = torch.arange(23) < target["lengths"][:, None]
    expected = model(**inputs, attention_mask=mask.long(), labels=target["labels"].roll(1, 1)).loss
    with loss_fn.installed():
        total, count = loss_fn(model(**inputs), target)
    found, wanted = ([x, *torch.autograd.grad(x, list(model.parameters()))] for x in (total / count, expected))
    torch.testing.assert_close(found, wanted, rtol=1e-5, atol=1e-5)


def test_logits_are_made_a_chunk_at_a_time_and_only_where_there_are_labels():
    model, made = tiny.model(), []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and result.shape[-1:] == (tiny.VOCABULARY,) and not function.is_view:
                made.append((function, result.numel() // tiny.VOCABULARY))
            return result

    loss_fn = probed_loss(model, 64)
    inputs, target = collate([examples([64])], packed=False)
    with loss_fn.installed(), Watch():
        loss_fn(model(**inputs), target)[0].backward()
    assert [rows for function, rows in made if function is torch.ops.aten.mm.out] == [5] * 6 + [2]
    assert max(rows for _, rows in made) <= model.config.hidden_size  # the head's transpose
    assert model(**inputs).logits.shape == (1, 64, tiny.VOCABULARY)


def test_no_labels_give_zero_and_zero_gradients():
    hidden, weight = torch.zeros(0, 4, requires_grad=True), torch.randn(9, 4, requires_grad=True)
    total = head.head_loss(hidden, weight, None, torch.zeros(0, dtype=torch.long), head.LogitTransform())
    total.backward()
    assert total == 0
    assert not weight.grad.any()


@pytest.mark.parametrize("fuses", [False, True])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_many_chunks_in_bf16_are_as_exact_as_one_product(device, fuses):
    torch.manual_seed(0)
    made = torch.randn(1000, 16), torch.randn(tiny.VOCABULARY, 16) / 4, torch.randint(20, (1000,))
    hidden, weight, labels = (each.to(device) for each in made)

    def gradient(loss, dtype):
        leaf = weight.to(dtype, copy=True).requires_grad_()
        return torch.autograd.grad(loss(hidden.to(dtype), leaf), leaf)[0].float()

    def plain(states, leaf):
        return cross_entropy(linear(states, leaf).float(), labels, reduction="sum")

    exact = gradient(plain, torch.float32)
    ours = partial(head.head_loss, bias=None, labels=labels, transform=head.LogitTransform(), fuses=fuses)
    chunked = gradient(ours, torch.bfloat16)
    assert (chunked - exact).norm() <= 1.5 * (gradient(plain, torch.bfloat16) - exact).norm()


@pytest.mark.parametrize("fuses", [False, True])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_sum_beyond_fp16_is_scaled_before_it_is_rounded(device, fuses, monkeypatch):
    monkeypatch.setattr(head, "CHUNK_LOGITS", 1000 * 8)
    hidden, labels = torch.full((4500, 8), 100.0, device=device).half(), torch.zeros(4500, device=device).long()
    weight = torch.zeros(8, 8, device=device).half().requires_grad_()
    (head.head_loss(hidden, weight, None, labels, head.LogitTransform(), fuses=fuses) / 4500).backward()
    assert weight.grad[:, 0].tolist() == [-87.5] + [12.5] * 7


def test_a_head_that_cannot_be_chunked_keeps_its_logits():
    model = tiny.model()
    model.lm_head = torch.nn.Sequential(model.lm_head, torch.nn.Softsign())
    loss_fn = probed_loss(model, 32, is_chunked=False)
    assert_equals_own_loss(model, loss_fn, pack(examples([9, 17, 5]), 32, True), packed=True)


def test_such_a_heads_logits_stay_split_over_a_tensor_group(monkeypatch):
    monkeypatch.setattr(
        "phalanx.parallel.tensor.vocabulary.gather_from_tp", lambda part, *_: part
    )  # as in a group of one
    local, labels = torch.randn(2, 3, 7, requires_grad=True), torch.tensor([[1, IGNORED, 6], [IGNORED, 0, 2]])
    logits = VocabParallelLogits.of(local, VocabShard(SimpleNamespace(size=1, rank=0), 7))
    total, _ = CausalLMLoss(tiny.model(), LossOptions())(SimpleNamespace(logits=logits), {"labels": labels})
    torch.testing.assert_close(total, cross_entropy(local.flatten(0, 1), labels.flatten(), reduction="sum"))
    assert logits._whole is None


def test_another_loss_and_a_model_that_looks_ahead_are_refused():
    model = tiny.model()
    usual = model.loss_function
    model.loss_function = lambda logits, **rest: usual(logits, **rest) + 1e-4 * logits.logsumexp(-1).square().mean()
    with pytest.raises(ConfigError, match="computes no other"):
        probe_head(model, 32)
    with pytest.raises(ConfigError, match="reads later tokens"):
        probe_head(tiny.model("bert"), 32)


@pytest.mark.parametrize(
    ("kind", "changes"), [("bloom", {}), ("lfm2", {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8})]
)
def test_the_probe_agrees_with_the_gradient_on_whether_documents_leak(kind, changes):
    model = tiny.model(kind, **changes)
    inputs, _ = collate([examples([8, 8])], packed=True)
    embedded = model.get_input_embeddings()(inputs["input_ids"])
    logits = model(inputs_embeds=embedded, position_ids=inputs["position_ids"], use_cache=False).logits
    assert torch.autograd.grad(logits[0, 8:].square().sum(), embedded)[0][0, :8].any()
    assert not isolates_documents(model, 32)


def test_a_model_that_numbers_its_positions_otherwise_is_not_packed():
    assert not isolates_documents(tiny.model("roberta", is_decoder=True, pad_token_id=3), 32)


@pytest.mark.parametrize("name", MODELS)
def test_a_model_in_bf16_is_probed_in_fp32_and_left_as_it_was(name):
    kind, changes = MODELS[name]
    model = tiny.model(kind, **changes)
    expected = probe_head(model, 32)
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    assert probe_head(model, 32) == expected
    assert isolates_documents(model, 32)
    assert model.lm_head.weight.dtype == torch.bfloat16
