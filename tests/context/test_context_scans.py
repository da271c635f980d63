"""DeltaNet, Mamba and short convolutions on cut sequences, against one plain process."""

import warnings
from contextlib import ExitStack
from functools import partial

import pytest
import torch
import torch.distributed as dist
from cut_models import causal, layout, packed_batch, padded_batch, roughened, with_lora
from finetune import todays_models
from hypothesis import given, settings
from hypothesis import strategies as st

from phalanx.finetune.model.isolation_probe import choose_isolation
from phalanx.model.packing import Documents, isolate_documents
from support.models import Case, token_batch
from support.parity import check_parity, sgd, start_engine
from support.ranks import run_ranks

MAMBA_2 = {"state_size": 4, "num_heads": 6, "head_dim": 8, "chunk_size": 4}
KIMI = {"linear_num_heads": 3, "linear_head_dim": 4, "layer_types": ["linear_attention"] * 2, "use_cache": False}
DELTA_NET = {**todays_models.QWEN_3_5, "linear_num_key_heads": 3, "linear_num_value_heads": 6}
LLAMA_4 = {"head_dim": 8, "intermediate_size_mlp": 16, "num_local_experts": 2, "no_rope_layers": [1, 0]}
ZAMBA = {"num_hidden_layers": 3, "layers_block_type": ["hybrid", "linear_attention", "hybrid"], "mamba_d_state": 4}
MODELS = {
    # On two ranks, a key head or a group then serves heads of both.
    "delta net": partial(causal, "qwen3_5_text", **DELTA_NET),
    "kimi": partial(causal, "kimi_linear", 4, 4, mlp_layer_types=["dense"] * 2, **KIMI),
    "mamba 2": partial(causal, "mamba2", n_groups=3, **MAMBA_2),
    "one group": partial(causal, "mamba2", n_groups=1, **MAMBA_2),
    "one head": partial(causal, "mamba2", **MAMBA_2 | {"num_heads": 1, "head_dim": 48, "n_groups": 1}),
    "mamba": partial(causal, "mamba", state_size=4),
    "zamba": partial(causal, "zamba", 4, 4, **ZAMBA),
    "jamba": partial(causal, "jamba", mamba_d_state=4, **todays_models.JAMBA),
    "convolution": partial(causal, "lfm2", layer_types=["conv", "full_attention"], conv_L_cache=7, block_multiple_of=8),
    "temperature": partial(causal, "llama4_text", floor_scale=3, attention_chunk_size=4, **LLAMA_4),
}
COMMON = ["delta net", "mamba 2", "mamba", "convolution"]


def isolated(build):
    """Builds a model whose layers keep packed documents apart, as a job's do."""
    model = build()
    model.config.use_cache = False
    isolation = choose_isolation(model, torch.Tensor.float, 11, 11, in_blocks=True)
    assert any(isolation)
    isolate_documents(model, isolation, ExitStack())
    return model


def train(names, layouts, batches=(padded_batch, packed_batch), rows=(3, 1), device="cpu"):
    warnings.filterwarnings("error", ".*whole sequences")
    for name in names:
        for batch in batches:
            build = partial(isolated, MODELS[name]) if batch is packed_batch else MODELS[name]
            try:
                check_parity(Case(build, batch), layouts, rows=rows, device=device)
            except Exception as error:
                raise AssertionError(f"{name}, {batch.__name__}") from error


def test_padded_and_packed_sequences_on_two_ranks():
    run_ranks(2, train, COMMON, [layout()], rows=(2,))


@pytest.mark.full
@pytest.mark.parametrize("size", [2, 3, 4])
def test_heads_that_do_not_divide_and_halos_that_span_several_ranks(size):
    run_ranks(size, train, [name for name in MODELS if name != "temperature"], [layout(size)], limit=170)


def temperatures():
    train(["temperature"], [layout()], [token_batch], rows=(2,))
    train(["temperature"], [layout(micro_batch_size=1)], [packed_batch], rows=(2,))
    warnings.filterwarnings("ignore", ".*whole sequences")
    check_parity(Case(partial(isolated, MODELS["temperature"]), packed_batch), [layout()], rows=(2,))


def test_llama_4s_temperature_goes_by_the_place_in_the_sequence_or_document():
    run_ranks(2, temperatures)


@pytest.mark.full
def test_with_the_other_kinds_of_parallelism():
    layouts = [
        layout(stage=3, activation_checkpointing=True, micro_batch_size=2),
        layout(stage=1, pipeline={"size": 2}, activation_checkpointing=True),
    ]
    run_ranks(4, train, ["delta net", "mamba"], layouts, rows=(5, 1), limit=170)


def with_adapters():
    check_parity(Case(partial(with_lora, MODELS["delta net"]), token_batch), [layout(stage=3)], rows=(2, 3))


@pytest.mark.full
def test_with_lora():
    run_ranks(2, with_adapters)


@pytest.mark.gpu
def test_on_gpus():
    layouts = [layout(stage=3, transport="torch", activation_checkpointing=True)]
    run_ranks(2, train, COMMON, layouts, rows=(2,), device="cuda", limit=170)


def saved_bytes(call):
    """Returns the bytes that autograd keeps for the backward pass, apart from the weights."""
    storages = {}

    def keep(tensor):
        if type(tensor) is torch.Tensor and tensor.requires_grad | (tensor.grad_fn is not None):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        call()
    return sum(storage.nbytes() for storage in storages.values())


def shares_of_activations():
    sizes = {"num_hidden_layers": 1, "hidden_size": 32}
    delta_net = todays_models.QWEN_3_5 | {"layer_types": ["linear_attention"]}
    builds = {
        "delta net": partial(causal, "qwen3_5_text", **delta_net, **sizes),
        "mamba 2": partial(causal, "mamba2", n_groups=1, **MAMBA_2 | {"num_heads": 8, "chunk_size": 64}, **sizes),
        "mamba": partial(causal, "mamba", state_size=4, **sizes),
        "convolution": partial(causal, "lfm2", layer_types=["conv"], block_multiple_of=8, **sizes),
    }
    ids, shares = torch.arange(256)[None] % 30 + 1, {}
    for name, build in builds.items():
        model = roughened(build()).train()
        whole = saved_bytes(partial(model, input_ids=ids, labels=ids, use_cache=False))
        with start_engine(model, sgd(model.parameters()), **layout(dist.get_world_size())) as engine:
            shares[name] = saved_bytes(partial(engine, input_ids=ids, labels=ids)) / whole
    return shares


@pytest.mark.parametrize("size", [2, pytest.param(4, marks=pytest.mark.full)])
def test_a_rank_keeps_its_share_of_the_activations(size):
    for shares in run_ranks(size, shares_of_activations):
        assert shares == pytest.approx(dict.fromkeys(shares, 1 / size), rel=0.15)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.data(), st.integers(1, 3), st.integers(1, 12))
def test_the_documents_of_a_span_begin_where_those_of_the_batch_do(data, batch, length):
    starts = torch.tensor(data.draw(st.lists(st.booleans(), min_size=batch * length, max_size=batch * length)))
    start = data.draw(st.integers(0, length - 1))
    stop = data.draw(st.integers(start + 1, length))

    def documents(starts):
        starts = starts.index_fill(1, torch.tensor(0), True)
        return Documents(*starts.shape, (*starts.flatten().nonzero()[:, 0].tolist(), starts.numel()))

    starts = starts.view(batch, length)
    assert documents(starts).between(start, stop) == documents(starts[:, start:stop])
