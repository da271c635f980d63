"""A pipeline with each other part of the engine, against one plain PyTorch process."""

import itertools
from collections import Counter
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import phalanx
from phalanx.distributed import Group
from phalanx.parallel.pipeline.schedule import SCHEDULES
from phalanx.parallel.zero import activation_offload
from support.models import CASES, Case, convnet, gpt2, image_batch, llama, token_batch
from support.parity import (
    STAGES,
    TRANSPORTS,
    adamw,
    assert_same_history,
    check_parity,
    engine_for,
    history_of,
    share,
    start_engine,
    train_plain,
)
from support.pretrained import assert_same_bits, reopened, scrambled, with_lora
from support.ranks import run_ranks

pytestmark = pytest.mark.filterwarnings("ignore::phalanx.errors.PhalanxWarning")
FULL = pytest.mark.full
GPT2, MLP = CASES["gpt2"], CASES["mlp"]
POLICIES = ("replicate", "transmit")
BATCH_SIZES = (5, 1, 4)  # data ranks get different numbers of micro-batches, and then one gets none


def layout(stage=0, schedule="1f1b", shared="replicate", transport="shm", *, size=2, zero=(), unit=3000, **config):
    pipeline = {"size": size, "schedule": schedule, "shared_params": shared}
    config = {"pipeline": pipeline, "zero": {"stage": stage, **dict(zero)}, "micro_batch_size": 2, **config}
    return {"transport": transport, "unit": unit, "config": config}


def rmsprop(parameters):
    return torch.optim.RMSprop(parameters, lr=0.001, eps=1e-3, momentum=0.5)


def every_stage():
    layouts = [
        layout(0, "gpipe", "transmit", "strict"),
        layout(1, "zero_bubble", "replicate", "torch", clip_grad_norm=0.5),
        layout(2, "interleaved", "replicate", "strict", zero={"replicas": 2}, activation_checkpointing=True),
        layout(3, "1f1b", "replicate", "strict", clip_grad_norm=0.5),
        layout(3, "zero_bubble", "transmit", activation_checkpointing=True),
        layout(3, "zbv", zero={"replicas": 2}),
    ]
    check_parity(GPT2, layouts, rows=BATCH_SIZES)
    check_parity(GPT2, [layout(2, clip_grad_norm=0.5)], rows=BATCH_SIZES, make_optimizer=adamw)
    check_parity(GPT2, [layout(3, clip_grad_norm=0.5)], rows=BATCH_SIZES, make_optimizer=rmsprop)


def test_two_stages_on_two_data_ranks_each_equal_one_process():
    run_ranks(4, every_stage)


@FULL
@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_every_stage_and_policy_equals_one_process(schedule, transport):
    layouts = [
        layout(stage, schedule, shared, transport, clip_grad_norm=0.5) for stage in STAGES for shared in POLICIES
    ]
    run_ranks(4, check_parity, GPT2, layouts, rows=BATCH_SIZES)


@FULL
def test_replicas_of_shards_beside_an_idle_rank():
    layouts = [layout(stage, zero={"replicas": 2}, clip_grad_norm=0.5) for stage in (1, 3)]
    run_ranks(9, check_parity, GPT2, layouts, rows=(9, 3))


def test_an_idle_rank_gets_the_same_results():
    run_ranks(3, check_parity, GPT2, [layout(3, transport="strict"), layout(1, "zbv")], rows=(3, 1))


def lora_model():
    return with_lora(gpt2(), init_lora_weights=False)


def frozen_but(name):
    model = llama().requires_grad_(False)
    model.get_submodule(name).requires_grad_(True)
    return model


def frozen_parts(stages):
    for build in (lora_model, partial(frozen_but, "lm_head"), partial(frozen_but, "model.embed_tokens")):
        layouts = [layout(stage, "zero_bubble", POLICIES[stage % 2], activation_checkpointing=True) for stage in stages]
        check_parity(Case(build, token_batch), layouts, rows=(5, 1), make_optimizer=adamw)


@pytest.mark.parametrize("stages", [(3,), pytest.param((0, 1, 2), marks=FULL)])
def test_adapters_and_stages_with_nothing_to_train(stages):
    run_ranks(4, frozen_parts, stages)


def offloaded(folder, modes):
    layouts = [
        layout(
            stage,
            schedule,
            shared,
            zero={"offload_optimizer": optimizer, "offload_params": params, "offload_dir": str(folder)},
            activation_offload=True,
            activation_checkpointing=stage == 2,
            clip_grad_norm=0.5,
        )
        for stage, optimizer, params, schedule, shared in modes
    ]
    with mock.patch.object(activation_offload, "SMALLEST_BYTES", 0):
        check_parity(GPT2, layouts, rows=BATCH_SIZES, make_optimizer=adamw)


def test_offload_equals_one_process(tmp_path):
    modes = [
        (0, "disk", "none", "1f1b", "replicate"),
        (3, "cpu", "cpu", "gpipe", "transmit"),
        (3, "disk", "disk", "zero_bubble", "replicate"),
    ]
    run_ranks(4, offloaded, tmp_path, modes)


@FULL
@pytest.mark.parametrize("schedule", ["1f1b", "zbv"])
def test_every_offload_equals_one_process(tmp_path, schedule):
    places = [(stage, place, place if stage == 3 else "none") for stage in STAGES for place in ("cpu", "disk")]
    run_ranks(4, offloaded, tmp_path, [(*each, schedule, shared) for each in places for shared in POLICIES])


def low_precision():
    batches = MLP.batches([9, 7, 1, 8])
    expected = vars(train_plain(MLP, batches, clip=0.5))
    for stage, precision in zip(STAGES, ["fp16", "bf16", "bf16", "fp16"], strict=True):
        keys = {"precision": precision, "loss_scale": {"initial": 1024, "window": 2}, "clip_grad_norm": 0.5}
        with engine_for(MLP, **layout(stage, "zero_bubble" if stage % 2 else "1f1b", **keys)) as engine:
            history = history_of(engine, [engine.train_step(*share(batch, engine)) for batch in batches])
            assert engine.loss_scale == (4096 if precision == "fp16" else 1)
        ulp = torch.finfo(torch.float16 if precision == "fp16" else torch.bfloat16).eps
        torch.testing.assert_close(vars(history), expected, rtol=4 * ulp, atol=ulp)

    # Only the first stage's gradient overflows, and only on the second data rank.
    model = nn.Sequential(nn.Linear(1, 2, bias=False), nn.Linear(2, 1))
    nn.init.zeros_(model[0].weight), nn.init.ones_(model[1].weight)
    keys = {"precision": "fp16", "loss_scale": {"initial": 1024, "hysteresis": 1}}
    with start_engine(model, adamw(model.parameters()), loss_fn=F.mse_loss, **layout(2, **keys)) as engine:
        before = engine.full_state_dict()
        assert engine.train_step(torch.full((1, 1), 1e4 * engine.data_rank), torch.full((1, 1), 3.0)).skipped
        assert engine.loss_scale == 512
        assert_same_bits(engine.full_state_dict(), before)


def test_bf16_and_fp16_follow_fp32_and_an_overflow_in_one_stage_skips_all():
    run_ranks(4, low_precision)


def traffic():
    issue, case = Group._issue, CASES["llama"]
    for stage in STAGES:
        events = []

        def record(group, what, *arguments, events=events):
            events.append((group.name, what))
            return issue(group, what, *arguments)

        with engine_for(case, **layout(stage, unit=4800)) as engine:
            first, second = (share(batch, engine) for batch in case.batches([2, 12]))
            engine.train_step(*first)
            with mock.patch.object(Group, "_issue", record):
                engine.train_step(*second)
            buckets = [bucket.name for bucket in engine._open_parts().zero._buckets]
        kinds = ["reduction", "gather"] if stage else ["reduction"]
        sent = Counter(what for group, what in events if group == "data" and not what.startswith("sum of the loss"))
        assert len(buckets) > 1 and sent == Counter(f"{kind} of {name}" for kind in kinds for name in buckets)


def test_a_stage_all_gathers_once_and_reduces_once_a_step():
    run_ranks(4, traffic)


def feed():
    data = TensorDataset(*MLP.batches([11])[0])
    batches = [data[start : start + 5] for start in (0, 5, 10)]
    with engine_for(MLP, **layout(3)) as engine:
        history = history_of(engine, [engine.train_step(*batch) for batch in engine.loader(data, 5)])
        assert_same_history(history, train_plain(MLP, batches))
        assert [engine.train_step(*batch).count for batch in engine.loader(data, 5, shuffle=True)] == [5, 5, 1]
    with engine_for(MLP, **layout(3)) as engine:
        own = [[data[0:2], data[5:10], data[10:]], [data[2:5]]][engine.data_rank]
        history = history_of(engine, [engine.train_step(*batch) for batch in engine.batches(own)])
        assert_same_history(history, train_plain(MLP, batches))


def test_loader_and_batches_feed_all_stages_of_a_pipeline_alike():
    run_ranks(5, feed)


def dropping():
    case = Case(partial(gpt2, dropout=0.3), token_batch)
    sample = case.batches([1])[0][0]

    def train(sizes=(5, 4), **keys):
        options = layout(**keys)
        options["config"]["pipeline"]["split"] = ["transformer.h.1"]  # each stage draws from a stream of its own
        with engine_for(case, **options) as engine:
            return history_of(engine, [engine.train_step(*share(batch, engine)) for batch in case.batches(sizes)])

    first = train()
    torch.testing.assert_close(vars(train()), vars(first), rtol=0, atol=0)
    assert_same_history(train(stage=3, schedule="zero_bubble", activation_checkpointing=True), first)

    with engine_for(case, partial(torch.optim.SGD, lr=0.0), **layout()) as engine:
        engine.model.lm_head.register_forward_hook(lambda _, __, output: seen.add(output.detach().sum().item()))
        seen = set()
        for _ in range(2):
            engine.train_step(micro_batches=[(sample, None)] * 2)
    return seen


def test_dropout_repeats_and_differs_by_step_micro_batch_and_data_rank():
    assert len(set().union(*run_ranks(4, dropping)[2:])) == 8


def join_norms():
    case = Case(partial(convnet, nn.BatchNorm2d), image_batch, F.cross_entropy)
    with pytest.raises(phalanx.ConfigError, match=r"sync_batch_norm: .* pipeline .* GroupNorm"):
        engine_for(case, **layout(sync_batch_norm=True))
    check_parity(case, [layout(sync_batch_norm=True, data_size=1, micro_batch_size=9)], rows=(4, 3))


def test_sync_batch_norm_is_refused_only_with_data_ranks():
    run_ranks(4, join_norms)


def local_master_weights(engine):
    """This rank's part of each parameter, by name."""
    shards = engine._open_parts().zero.shards
    return {shard.placement.names[0]: shard.master.read(engine.device).clone() for shard in shards}


def check_tie(engine, expected, schedule, shared):
    """Trains, and looks at what every rank holds."""
    batches, size = GPT2.batches([5, 1]), engine.data_size
    history = history_of(engine, [engine.train_step(*share(batch, engine)) for batch in batches])
    if engine.precision == "fp32":
        assert_same_history(history, train_plain(Case(expected, None), batches, adamw, clip=0.5))
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, local_master_weights(engine))
    pipeline_peers = everyone[engine.data_rank :: size]
    copies = [held.pop("transformer.wte.weight") for held in pipeline_peers if "transformer.wte.weight" in held]
    assert len(copies) == (2 if shared == "replicate" and schedule != "zbv" else 1)
    assert torch.equal(copies[0], copies[-1])
    names = [name for name, _ in engine.model.named_parameters()][1:]
    assert all(pipeline_peers) and sorted(itertools.chain(*pipeline_peers)) == sorted(names)
    for name, parameter in engine.model.named_parameters():
        if name not in local_master_weights(engine):
            with torch._C.DisableTorchFunctionSubclass():
                assert parameter.untyped_storage().nbytes() <= 4
    return history.state


def initialised():
    return gpt2().apply(initialise)


def initialise(module):
    """Its last visit reads back a weight that the ranks have put away."""
    for parameter in module.parameters(recurse=False):
        nn.init.uniform_(parameter, -0.3, 0.3, torch.Generator().manual_seed(parameter.numel()))
    if hasattr(module, "lm_head"):
        module.lm_head.weight.data.mul_(0.5)


def tied(folder, cases, size=2):
    for number, (source, stage, schedule, shared, precision) in enumerate(cases):
        keys = layout(stage, schedule, shared, size=size, clip_grad_norm=0.5, precision=precision)
        if source == "memory":
            expected, engine = gpt2, engine_for(GPT2, adamw, **keys)
        else:
            expected = initialised if source == "init" else partial(scrambled, gpt2)
            with torch.device("meta"):
                model = gpt2()
            values = {"init": initialise} if source == "init" else {"weights": folder / "base"}
            engine = start_engine(model, adamw(model.parameters()), **keys, **values)
        with engine:
            state = check_tie(engine, expected, schedule, shared)
            engine.export(folder / str(number))
        assert state["lm_head.weight"] is state["transformer.wte.weight"]
        assert engine.model.lm_head.weight is engine.model.transformer.wte.weight
        if engine.is_main:
            exported = reopened(engine.model, folder / str(number))
            assert exported.lm_head.weight is exported.transformer.wte.weight
            assert_same_bits(exported.state_dict(), state)


def test_hazard_9_embedding_and_head_tied_across_stages(tmp_path):
    scrambled(gpt2).save_pretrained(tmp_path / "base")
    cases = [
        ("memory", 2, "zero_bubble", "replicate", "bf16"),
        ("weights", 3, "1f1b", "replicate", "fp32"),
        ("init", 0, "1f1b", "replicate", "fp32"),
        ("init", 3, "1f1b", "transmit", "fp32"),
        ("weights", 1, "zbv", "replicate", "fp32"),
    ]
    run_ranks(4, tied, tmp_path, cases)


@FULL
@pytest.mark.parametrize(("ranks", "size"), [(2, 2), (6, 2), (6, 3)])
@pytest.mark.parametrize("source", ["memory", "weights", "init"])
def test_hazard_9_on_every_layout(tmp_path, source, ranks, size):
    scrambled(gpt2).save_pretrained(tmp_path / "base")
    ways = [("1f1b", shared) for shared in POLICIES] + [("zbv", "replicate")] * (size == 2)
    run_ranks(ranks, tied, tmp_path, [(source, stage, *way, "fp32") for stage in (0, 3) for way in ways], size)
