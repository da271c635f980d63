"""`quantize: nf4` gives the numbers of transformers with bitsandbytes and peft, on every layout."""

import copy

import pytest
import torch
import torch.distributed as dist
from peft import PeftModel, prepare_model_for_kbit_training
from quantization.qlora import (
    BATCHES,
    NF4,
    adapter_of,
    assert_trains_like,
    check_layouts,
    from_files,
    history_of_plain,
    in_four_bits,
    loaded,
    new_model,
    on_meta,
    open_engine,
    peer,
    round_trip,
    saved,
    with_adapter,
)
from torch import nn

import phalanx
from phalanx.errors import ConfigError, UsageError
from support.parity import assert_close, sgd, share, start_engine
from support.pretrained import PeakBytes, assert_same_bits
from support.ranks import run_ranks

pytest.importorskip("bitsandbytes")

STAGE_3, TENSOR, PIPELINE = {"zero": {"stage": 3}}, {"tensor": {"size": 2}}, {"pipeline": {"size": 2}}
SLOW, FULL, ODD = pytest.mark.slow, pytest.mark.full, ("ragged", "gpt2")
RECOMPUTED = {"activation_checkpointing": True}


def test_two_ranks(tmp_path):
    folder = saved(tmp_path / "base")
    on_disk = {"zero": {"stage": 3, "offload_params": "disk", "offload_dir": str(tmp_path)}, "activation_offload": True}
    layouts = [{}, {"zero": {"stage": 2}}, STAGE_3 | RECOMPUTED, on_disk, TENSOR, PIPELINE | STAGE_3]
    run_ranks(2, check_layouts, folder, history_of_plain(peer(folder)), layouts)


@pytest.mark.full
@pytest.mark.timeout(450)
@pytest.mark.parametrize("family", ["llama", "ragged", "gpt2", "mixtral"])
def test_four_ranks(tmp_path, family):
    folder = saved(tmp_path, family)
    layouts = [
        {"zero": {"stage": 1}, "micro_batch_size": 1},
        STAGE_3,
        {"zero": {"stage": 3, "replicas": 2}},
        TENSOR | STAGE_3 | RECOMPUTED,
        TENSOR | PIPELINE,
        {"pipeline": {"size": 2, "schedule": "zero_bubble"}} | STAGE_3 | RECOMPUTED,
    ]
    if family != "mixtral":
        layouts.insert(0, {"tensor": {"size": 2, "sequence_parallel": True}})
    run_ranks(4, check_layouts, folder, history_of_plain(peer(folder)), layouts, transport="strict", limit=400)


@pytest.mark.parametrize("family", [pytest.param("mixtral", marks=SLOW), *(pytest.param(f, marks=FULL) for f in ODD)])
def test_other_shapes_of_weights(tmp_path, family):
    folder = saved(tmp_path, family)
    run_ranks(2, check_layouts, folder, history_of_plain(peer(folder)), [STAGE_3 | RECOMPUTED, TENSOR])


@pytest.mark.inductor
def test_compiled_blocks(tmp_path):
    folder = saved(tmp_path)
    run_ranks(1, check_layouts, folder, history_of_plain(peer(folder)), [{"compile": True}], limit=170)


def rank_holds_a_loaded_model(folder, expected, output, layouts):
    for number, layout in enumerate(layouts):
        for model, config in ((with_adapter(loaded(folder)), NF4), (with_adapter(in_four_bits(folder)), {})):
            classes = [type(each) for each in (*model.modules(), *model.parameters())]
            before = {name: value.clone() for name, value in model.state_dict().items()}
            with open_engine(model, config | layout) as engine:
                assert_trains_like(engine, expected, str(layout))
                engine.export(output / f"{number}-{len(config)}", merge=True)
            assert [type(each) for each in (*model.modules(), *model.parameters())] == classes
            assert_same_bits(model.state_dict() | adapter_of(before), before)
            assert_close(adapter_of(model.state_dict()), expected.state)


@pytest.mark.parametrize(
    ("family", "layouts"),
    [
        ("llama", [STAGE_3]),
        pytest.param("llama", [{}, TENSOR, PIPELINE], marks=pytest.mark.full),
        pytest.param("gpt2", [{}, STAGE_3, TENSOR, PIPELINE], marks=pytest.mark.full),
    ],
)
def test_a_loaded_model_comes_back_as_it_was_and_merges_into_its_original_weights(tmp_path, family, layouts):
    folder = saved(tmp_path / "base", family)
    expected = history_of_plain(peer(folder))
    run_ranks(2, rank_holds_a_loaded_model, folder, expected, tmp_path / "merged", layouts)
    plain = with_adapter(loaded(folder))
    plain.load_state_dict(expected.state, strict=False)
    merged = plain.merge_and_unload().state_dict()
    for export in (tmp_path / "merged").iterdir():
        assert "quantization_config" not in (export / "config.json").read_text()
        assert_close(loaded(export).state_dict(), merged, export.name)


def rank_may_idle(folder, expected, output):
    layouts = [{"data_size": 2} | STAGE_3]
    check_layouts(folder, expected, layouts)
    rank_holds_a_loaded_model(folder, expected, output, layouts)


@pytest.mark.slow
def test_an_idle_rank(tmp_path):
    folder = saved(tmp_path / "base")
    run_ranks(3, rank_may_idle, folder, history_of_plain(peer(folder)), tmp_path / "merged")


def alone(function, *arguments):
    return run_ranks(1, function, *arguments)[0]


def rank_exports(folder, output):
    with from_files(folder, NF4) as engine:
        engine.train_step(*BATCHES[0])
        engine.export(output / "adapter")
        engine.export(output / "merged", merge=True)
        loss = engine.eval_step(*BATCHES[1]).loss
        saved(folder, seed=1)
        with pytest.raises(UsageError, match="whose files have changed since the start"):
            engine.export(output / "again", merge=True)
        saved(folder)
    with pytest.raises(UsageError, match="this model has no weights"):
        engine.model(**BATCHES[0][0])
    return loss


def test_peft_opens_the_adapter_and_a_merge_reads_the_files_again(tmp_path):
    folder = saved(tmp_path / "base")
    loss = alone(rank_exports, folder, tmp_path)
    reopened = PeftModel.from_pretrained(in_four_bits(folder), tmp_path / "adapter").train()
    assert_close(reopened(**BATCHES[1][0]).loss.item(), loss)
    merged = PeftModel.from_pretrained(loaded(folder), tmp_path / "adapter").merge_and_unload()
    assert_close(loaded(tmp_path / "merged").state_dict(), merged.state_dict())


def rank_resumes(folder, other, expected, checkpoints):
    with from_files(folder, NF4 | STAGE_3) as engine:
        engine.train_step(*share(BATCHES[0], engine))
        engine.save(checkpoints)
    with from_files(folder, NF4 | TENSOR) as engine:
        engine.load(checkpoints)
        assert_close([engine.train_step(*share(batch, engine)).loss for batch in BATCHES[1:]], expected.losses[1:])
    for base, config in ((other, NF4), (folder, {})):
        with from_files(base, config) as engine, pytest.raises(UsageError, match="quantize"):
            engine.load(checkpoints)


def test_a_checkpoint_resumes_on_another_layout_and_only_on_the_same_quantized_weights(tmp_path):
    folder, other = saved(tmp_path / "base"), saved(tmp_path / "other", seed=1)
    run_ranks(2, rank_resumes, folder, other, history_of_plain(peer(folder)), tmp_path / "checkpoints")


ON_EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def rank_adapts_experts(folder, expected):
    for implementation, layout in (("eager", {}), ("grouped_mm", STAGE_3)):
        (base := on_meta(folder)).set_experts_implementation(implementation)
        with open_engine(with_adapter(base, **ON_EXPERTS), NF4 | layout, weights=folder) as engine:
            assert_trains_like(engine, expected, implementation)


@pytest.mark.slow
def test_an_adapter_on_experts(tmp_path):
    folder = saved(tmp_path, "mixtral")
    run_ranks(2, rank_adapts_experts, folder, history_of_plain(peer(folder, **ON_EXPERTS)))


def prepared(folder):
    """Follows peft's guide: a bf16 model in 4 bits, whose other weights are then fp32, with gradient checkpointing."""
    four_bits = in_four_bits(folder, dtype=torch.bfloat16, bnb_4bit_compute_dtype=torch.float32)
    for parameter in (parameter for parameter in four_bits.parameters() if hasattr(parameter, "quant_state")):
        parameter.quant_state.dtype = torch.float32  # or its backward would round the weights, and its forward not
    return with_adapter(prepare_model_for_kbit_training(four_bits))


def rank_follows_the_guide(folder, expected):
    with open_engine(model := prepared(folder), STAGE_3) as engine:
        assert_trains_like(engine, expected)
        during = model.eval().generate(torch.arange(3)[None], max_new_tokens=3, do_sample=False)
    assert torch.equal(model.generate(torch.arange(3)[None], max_new_tokens=3, do_sample=False), during)


@pytest.mark.slow
def test_a_model_that_peft_has_prepared_trains_and_generates(tmp_path):
    run_ranks(2, rank_follows_the_guide, saved(tmp_path), history_of_plain(prepared(tmp_path)))


def rank_measures(folder, options):
    """Returns the bytes for each quantized weight at the peak of loading, in storage and at the peak of a step."""
    model = with_adapter(on_meta(folder), **options)
    with PeakBytes() as loading:
        engine = start_engine(model, sgd(p for p in model.parameters() if p.requires_grad), config=NF4, weights=folder)
    with engine:
        quantized = engine._parts.zero.quantized
        stored = sum(bucket.values.numel for bucket in {bucket for bucket, _ in quantized.places.values()})
        weights = sum(parameter.numel() for parameter in quantized.places)
        with PeakBytes() as step:
            engine.train_step(*BATCHES[2])
    return loading.peak / weights, stored / weights, step.peak / weights, weights


@pytest.mark.parametrize(("family", "options"), [("llama", {}), ("mixtral", {}), ("mixtral", ON_EXPERTS)])
def test_a_weight_takes_half_a_byte_and_is_never_kept_wide(tmp_path, family, options):
    folder = saved(tmp_path, family, hidden_size=256, intermediate_size=256, num_hidden_layers=8)
    loading, stored, step, weights = alone(rank_measures, folder, options)
    assert weights > 0.98 * sum(parameter.numel() for parameter in on_meta(folder).parameters())
    assert stored < 0.55
    assert max(loading, step) < 2.5  # the widened model would take 4


def rank_counts_traffic(folder):
    sent, all_gather = [], phalanx.distributed.Group.all_gather

    def counting(group, full, *arguments, **options):
        sent.append((full.dtype, full.nbytes))
        return all_gather(group, full, *arguments, **options)

    with from_files(folder, NF4 | STAGE_3) as engine:
        engine.eval_step(*share(BATCHES[0], engine))
        phalanx.distributed.Group.all_gather = counting
        engine.eval_step(*share(BATCHES[0], engine))
        quantized = sum(parameter.numel() for parameter in engine._parts.zero.registry.codecs)
        others = sum(parameter.numel() for parameter in engine.model.parameters()) - quantized
        return sum(size for dtype, size in sent if dtype != torch.uint8) / (4 * others), sent, quantized


def test_all_gathers_move_four_bits(tmp_path):
    wide, sent, quantized = run_ranks(2, rank_counts_traffic, saved(tmp_path))[0]
    assert wide < 1.1
    assert 0.5 < sum(size for dtype, size in sent if dtype == torch.uint8) / quantized < 0.7  # tables, and messages


def frozen_mlp():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64), nn.Linear(64, 1))
    model[2].weight.requires_grad_(False)
    return model


def rank_edits(stage):
    model, plain = frozen_mlp(), frozen_mlp()
    x, weight = torch.randn(4, 64), model[2].weight
    plain[2].weight.data = round_trip(plain[2].weight.data)
    with start_engine(model, sgd(model.parameters()), stage=stage, config=NF4, loss_fn=lambda y, _: y.mean()) as engine:
        assert_close(engine.predict(x), plain(x))
        assert_same_bits(copy.deepcopy(model).state_dict(), plain.state_dict())
        for edit in (lambda: weight.mul_(2), lambda: setattr(weight, "data", x), model.state_dict):
            with pytest.raises(UsageError, match="quantiz"):
                edit()
        weight.data.zero_()
        with pytest.raises(UsageError, match=r"2\.weight is quantized"):
            engine.predict(x)
        weight.requires_grad_(True)
        with pytest.raises(UsageError, match="cannot be unfrozen"):
            engine.train_step(x)
        weight.requires_grad_(False)

        model.append(nn.Linear(1, 1))  # which moves every weight to a new bucket
        engine.predict(x)
        assert torch.equal(engine.full_state_dict()["2.weight"], plain[2].weight)
        new = torch.randn(64, 64)
        dist.broadcast(new, 0)
        engine.load_state_dict(engine.full_state_dict() | {"2.weight": new})
        assert torch.equal(engine.full_state_dict()["2.weight"], round_trip(new))
    assert torch.equal(weight, new)


@pytest.mark.parametrize("stage", [0, 3])
def test_any_model_and_what_a_script_may_do_to_it(stage):
    run_ranks(2, rank_edits, stage)


def rank_initializes():
    with torch.device("meta"):
        model = frozen_mlp()

    def init(module):
        if isinstance(module, nn.Linear):
            module.reset_parameters()

    torch.manual_seed(0)
    with start_engine(model, sgd(model.parameters()), stage=3, config=NF4, init=init) as engine:
        assert torch.equal(engine.full_state_dict()["2.weight"], round_trip(frozen_mlp()[2].weight))
    trained = new_model("llama")
    with pytest.raises(ConfigError, match="add a LoRA adapter or freeze layers"):
        start_engine(trained, sgd(trained.parameters()), config=NF4)


def test_init_and_a_model_with_nothing_frozen():
    run_ranks(2, rank_initializes)


def rank_runs_in_bf16(folder):
    with from_files(folder, NF4 | {"precision": "bf16"}) as engine:
        return [engine.train_step(*batch).loss for batch in BATCHES]


def test_bf16(tmp_path):
    expected = history_of_plain(peer(saved(tmp_path)))
    assert alone(rank_runs_in_bf16, tmp_path) == pytest.approx(expected.losses, rel=0.02)
