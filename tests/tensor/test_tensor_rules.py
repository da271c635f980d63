"""What the ranks of a tensor group exchange, what they draw, and what is refused."""

from contextlib import closing
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from split_models import CASES, HOMEMADE, HOMEMADE_PLAN, Block, Gated, Homemade, causal, llama, with_lora
from torch import nn

import phalanx
from phalanx.config import as_config
from phalanx.distributed import Group
from phalanx.distributed.mesh import Mesh
from phalanx.parallel import head
from phalanx.parallel.tensor import VocabParallelCrossEntropy, VocabShard, plan_tensor
from support.models import VOCABULARY, Case
from support.parity import assert_close, check_parity, engine_for
from support.ranks import run_ranks

OWN = {"tensor": {"size": 2, "plan": HOMEMADE_PLAN}}
MLP_PLAN = {"gate_up": "packed_colwise", "down": "rowwise"}


def traffic():
    case, seen = CASES["llama"], []

    def recording(name):
        def call(group, tensor, *args, **kwargs):
            seen.extend([(name, tensor.numel())] * (group.name == "tensor"))
            return plain(group, tensor, *args, **kwargs)

        plain = getattr(Group, name)
        return mock.patch.object(Group, name, call)

    with engine_for(case, config={"tensor": {"size": 2}}) as engine, recording("all_reduce"), recording("all_gather"):
        engine.train_step(*case.batches([3])[0])
    return seen


def test_a_block_takes_four_all_reduces_and_the_logits_are_never_all_gathered():
    seen, positions = run_ranks(2, traffic)[0], 3 * 11
    assert seen.count(("all_reduce", positions * 16)) == 2 * 4 + 2  # with the embedding's and the head's
    assert [size for name, size in seen if name == "all_gather"] == [2 * 2 * positions]


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


def labelled(logits, labels):
    return F.cross_entropy(logits[labels >= 0], labels[labels >= 0], reduction="sum"), (labels >= 0).sum()


LOSSES = (
    lambda logits, labels: F.cross_entropy(logits.transpose(1, 2), labels),
    lambda logits, labels: F.cross_entropy(logits.reshape(-1, VOCABULARY), labels.flatten(), label_smoothing=0.2),
    lambda logits, labels: F.cross_entropy(Doubled.apply(logits).view((-1, logits.size(-1))), labels.flatten()),
    lambda logits, labels: F.cross_entropy(logits.mul_(2)[:, -1, :], labels[:, -1]) + logits[..., :5].square().mean(),
    lambda logits, labels: torch.div(*labelled(logits.tanh() * 3, labels)),
)


def losses():
    for loss_fn in LOSSES:
        check_parity(replace(HOMEMADE, loss_fn=loss_fn), [{"transport": "shm", "config": OWN}], rows=(3,))
    tokens, labels = HOMEMADE.batches([2])[0]
    with engine_for(HOMEMADE, config=OWN) as engine:
        assert engine.train_step(tokens, torch.full_like(labels, -100)).skipped
        with pytest.raises(RuntimeError, match="outside the vocabulary"):
            engine.train_step(tokens, torch.full_like(labels, VOCABULARY))
        with pytest.raises(IndexError):
            engine.train_step(torch.full_like(tokens, VOCABULARY), labels)


def test_any_loss_gets_the_numbers_of_the_full_logits_and_a_stray_token_is_an_error():
    run_ranks(2, losses)


def chunked_head():
    torch.manual_seed(0)
    hidden, weight, bias = (torch.randn(shape, requires_grad=True) for shape in ((23, 8), (11, 8), (11,)))
    labels = torch.arange(23) % 11
    with engine_for(HOMEMADE, config=OWN) as engine, mock.patch.object(head, "CHUNK_LOGITS", 30):
        shard = VocabShard(engine._mesh.tensor, 11)
        own = slice(0, 6) if engine.rank == 0 else slice(6, 11)
        for scale, cap in ((1.0, None), (30.0, None), (0.5, 2.0)):
            logits = scale * F.linear(hidden, weight, bias)
            plain = F.cross_entropy(cap * (logits / cap).tanh() if cap else logits, labels, reduction="sum")
            sharded = head.head_loss(hidden, weight[own], bias[own], labels, head.LogitTransform(scale, cap), shard)
            results = []
            for loss in (sharded, plain):
                hidden_grad, weight_grad, bias_grad = torch.autograd.grad(loss / scale / 23, (hidden, weight, bias))
                results.append((loss, hidden_grad, weight_grad[own], bias_grad[own]))
            assert_close(*results)


def test_the_chunked_head_on_unequal_shards_of_the_vocabulary_equals_torchs_loss():
    run_ranks(2, chunked_head)


def masked_shard():
    with closing(Mesh(phalanx.Config(device="cpu", tensor={"size": 2}), {})) as mesh:
        logits, labels = torch.tensor([[0.5, -1.0, -torch.inf, -torch.inf]], requires_grad=True), torch.tensor([1])
        (expected := torch.nn.functional.cross_entropy(logits, labels)).backward()
        local = logits.detach().chunk(2, 1)[mesh.rank]
        found = VocabParallelCrossEntropy(local, labels, VocabShard(mesh.tensor, 4))
        assert_close(found.losses.sum(), expected)
        assert_close(found.gradient_(local.softmax(1)), logits.grad.chunk(2, 1)[mesh.rank])


def test_a_shard_whose_classes_are_all_masked_adds_nothing():
    run_ranks(2, masked_shard)


def after_writing(write, logits, labels):
    earlier, copy = logits[:, 1:], logits.clone()
    write(logits)
    last, first = F.cross_entropy(earlier[:, -1], labels[:, -1]), F.cross_entropy(copy[:, 0], labels[:, 0])
    return last + first + F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def cool_the_last(logits):
    logits[:, -1] /= 0.5


WRITES = (
    cool_the_last,
    lambda logits: logits.mul_(2),
    lambda logits: logits[:, :-1].div_(0.5),
    lambda logits: logits.view(-1, VOCABULARY).__setitem__((slice(None), 3), -4.0),
    lambda logits: logits.float().contiguous()[1:][..., :9].mul_(3),
    lambda logits: logits.detach().clamp_(max=0.1),
    lambda logits: logits[:, :-1].contiguous().zero_(),
)


def writes():
    tokens, labels = HOMEMADE.batches([2])[0]
    for write in WRITES:
        case = replace(
            HOMEMADE, loss_fn=lambda logits, labels, write=write: after_writing(write, logits, labels.abs() % 7)
        )
        check_parity(case, [{"transport": "shm", "config": OWN}], rows=(3,))
    case = replace(HOMEMADE, loss_fn=lambda logits, _: (logits.mul_(2), Doubled.apply(logits))[1].square().mean())
    with engine_for(case, config=OWN) as engine, pytest.raises(phalanx.UsageError, match="changed in place"):
        engine.train_step(tokens, labels)
    case = replace(case, loss_fn=lambda logits, _: (logits.mul_(2), Doubled.apply(logits.clone()))[1].square().mean())
    check_parity(case, [{"transport": "shm", "config": OWN}], rows=(3,))


def test_a_write_into_the_logits_or_a_view_of_them_shows_in_both():
    run_ranks(2, writes)


MASKS = {"inside": [], "outside": []}


class Dropping(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 64), nn.Linear(64, 8)

    def forward(self, x):
        for place, layer in (("inside", self.up), ("outside", self.down)):
            x = layer(x)
            MASKS[place].append((mask := F.dropout(torch.ones_like(x))).tolist())
            x = (x * mask).tanh()
        return x


def dropout():
    case = Case(lambda: nn.Sequential(Dropping(), Dropping()), None, F.mse_loss)
    tensor, states = {"size": 2, "plan": {"up": "colwise", "down": "rowwise"}}, []
    for recomputes in (False, True):
        for masks in MASKS.values():
            masks.clear()
        with engine_for(case, config={"tensor": tensor, "activation_checkpointing": recomputes}) as engine:
            engine.train_step(torch.ones(4, 8), torch.ones(4, 8))
            states.append(engine.full_state_dict())
    assert_close(*states)
    return MASKS


def test_masks_are_equal_where_tensors_are_replicated_and_differ_elsewhere_and_repeat_on_recomputation():
    ranks = run_ranks(4, dropout)
    for masks in (each[place] for each in ranks for place in MASKS):
        assert masks[0] != masks[1]
        assert masks[2:] == masks[1::-1]
    assert len({str(each["inside"]) for each in ranks}) == 4
    assert ranks[0]["outside"] == ranks[1]["outside"] != ranks[2]["outside"] == ranks[3]["outside"]


class Stochastic(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp, self.dropout = Gated(), nn.Dropout()

    def forward(self, x):
        x = self.mlp(x)
        self.masks = self.dropout(torch.ones(2, 64)).tolist(), torch.rand(len(x)).tolist()
        return F.dropout(x)


def draws_on_a_split_sequence():
    case = Case(lambda: nn.Sequential(Stochastic(), Stochastic()), None, F.mse_loss)
    tensor = {"size": 2, "plan": MLP_PLAN, "sequence_parallel": True}
    with engine_for(case, config={"tensor": tensor}) as engine:
        engine.train_step(torch.ones(4, 5, 12), torch.ones(4, 5, 12))
    return engine.model[1].masks


def test_on_a_split_sequence_dropout_differs_and_a_draw_for_each_sample_is_shared():
    (mask, samples), (other_mask, other_samples) = run_ranks(2, draws_on_a_split_sequence)
    assert mask != other_mask
    assert samples == other_samples


NO_NORM = {pattern: style for pattern, style in HOMEMADE_PLAN.items() if pattern != "attention.norm"}


def starting_at_zero():
    model = Homemade()
    for block in model.blocks:
        nn.init.zeros_(block.attention.out.weight)
    return model


def wrong_plans():
    batch = HOMEMADE.batches([3])[0]
    faults = {
        "attention.norm": r"the gradient of blocks.1.attention.norm.\w+ differs between the ranks",
        "gate_up": "a rowwise layer got all its 7 inputs",
    }
    for left_out, message in faults.items():
        plan = {pattern: style for pattern, style in HOMEMADE_PLAN.items() if pattern != left_out}
        with engine_for(HOMEMADE, config={"tensor": {"size": 2, "plan": plan}}) as engine:
            with pytest.raises(phalanx.UsageError, match=message):
                engine.train_step(*batch)
            assert_close(engine.full_state_dict(), HOMEMADE.model().state_dict())
    with engine_for(HOMEMADE, config=OWN) as engine:
        with pytest.raises(phalanx.UsageError, match="hold parts of the same layers, but have different data"):
            engine.train_step(batch[0] // (1 + engine.rank), batch[1])
        with pytest.raises(phalanx.UsageError, match="the ranks of a tensor group have different data"):
            engine(batch[0] // (1 + engine.rank))
        with pytest.raises(phalanx.UsageError, match=r"engine\.full_state_dict"):
            engine.model.state_dict()
    case, sequence = CASES["llama"], {"tensor": {"size": 2, "sequence_parallel": True}}
    with engine_for(case, config=sequence) as engine:
        ((inputs, _),) = case.batches([2])
        with pytest.raises(phalanx.UsageError, match="have different prompts"):
            engine.model.generate(inputs["input_ids"] // (1 + engine.rank), max_new_tokens=1)
        with pytest.raises(phalanx.UsageError, match="only some of the heads"):
            engine.predict({**inputs, "output_attentions": True})
        engine.model.gradient_checkpointing_enable()
        with pytest.raises(phalanx.UsageError, match="set activation_checkpointing in the config"):
            engine.train_step(inputs)
    with engine_for(
        replace(HOMEMADE, build=starting_at_zero), config={"tensor": {"size": 2, "plan": NO_NORM}}
    ) as engine:
        engine.train_step(*batch)
        with pytest.raises(phalanx.UsageError, match=r"the gradient of blocks\.1\.attention\.norm"):
            engine.train_step(*batch)
    with pytest.raises(phalanx.ConfigError, match=r"pipeline\.size: 2 times tensor\.size 2 is more than the 2 ranks"):
        engine_for(HOMEMADE, config={**OWN, "pipeline": {"size": 2}})
    apart = mock.patch("phalanx.distributed.mesh.node_identity", torch.distributed.get_rank)
    with apart, pytest.raises(phalanx.ConfigError, match="ranks 0 to 1, which are on different hosts"):
        engine_for(HOMEMADE, config=OWN)


def test_a_wrong_plan_or_other_data_is_refused_before_any_update():
    run_ranks(2, wrong_plans)


@pytest.mark.parametrize(
    ("build", "tensor", "message"),
    [
        (
            lambda: causal("llama", hidden_size=18, num_attention_heads=9, num_key_value_heads=3),
            {"size": 2},
            "tensor.size: 2 does not divide the 9 attention heads; try 3, 9$",
        ),
        (lambda: causal("llama", num_attention_heads=1, num_key_value_heads=1), {"size": 2}, "no size above 1 fits"),
        (lambda: causal("codegen", num_attention_heads=8), {"size": 8}, "the 4 blocks of the fused projection; try 2"),
        (Homemade, {"size": 2}, "Homemade has no plan of its own"),
        (Homemade, {"size": 4, "plan": {"qkv": "colwise"}}, "4 does not divide the 2 key-value heads; try 2$"),
        (Homemade, {"size": 2, "plan": {"qkv.weight": "colwise"}}, "qkv.weight is a parameter; .* goes on the layer"),
        (Homemade, {"size": 2, "plan": {"gateup": "colwise"}}, "no module matches 'gateup'; did you mean gate_up"),
        (Homemade, {"size": 2, "plan": {"down": "rows"}}, "down has the style 'rows'; the styles are colwise"),
        (Homemade, {"size": 2, "plan": {"first": "colwise"}}, "blocks.0.first is no plain linear layer"),
        (Homemade, {"size": 2, "plan": {"gate_up": "colwise:2,1"}}, "14 outputs, which make no sections"),
        (CASES["tied"].build, {"size": 2, "plan": {"lm_head": "head"}}, "embed_tokens shares its weight"),
        (lambda: with_lora(llama, use_dora=True), {"size": 2}, "an adapter other than plain LoRA"),
        (CASES["mixtral"].build, {"size": 2, "sequence_parallel": True}, "mlp.gate needs the whole sequence"),
        (
            lambda: causal("granitemoehybrid", num_local_experts=2, mamba_n_heads=2),
            {"size": 2, "sequence_parallel": True},
            r"block model\.layers\.0 \(GraniteMoeHybridDecoderLayer\) has no colwise layer; .* turn it off",
        ),
        (
            lambda: nn.ModuleDict({name: nn.Sequential(Block(), Block()) for name in ("encoder", "decoder")}),
            {"size": 2, "plan": MLP_PLAN, "sequence_parallel": True},
            r"the blocks are in several lists \(encoder, decoder\)",
        ),
        (Block, {"size": 2, "plan": MLP_PLAN, "sequence_parallel": True}, "Block has no blocks in a ModuleList"),
    ],
)
def test_a_plan_that_does_not_fit_is_refused_with_the_reason(build, tensor, message):
    with pytest.raises(phalanx.ConfigError, match=message):
        plan_tensor(build(), as_config({"tensor": tensor}).tensor)
