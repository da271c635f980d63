"""A model on the meta device starts from `weights`, as `from_pretrained` would load it."""

import json
import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file, save_file

import phalanx
from phalanx.checkpoint.hf import weight_files
from phalanx.engine import initialization
from phalanx.errors import PhalanxWarning
from support.models import CASES, Case, bert, gpt2, llama, token_batch
from support.parity import assert_same_history, history_of, share, start_engine, train_plain
from support.pretrained import MODELS, assert_same_bits, meta_engine, on_meta, scrambled, with_lora
from support.ranks import run_ranks


def assert_starts_as(expected, build, **arguments):
    with warnings.catch_warnings():
        warnings.simplefilter("error", PhalanxWarning)
        warnings.filterwarnings("ignore", ".*ranks are idle")
        engine = meta_engine(build, **arguments)
    with engine:
        assert_same_bits(engine.full_state_dict(), expected.state_dict())
        assert_same_bits(engine.model.named_buffers(), expected.named_buffers())


def load_each(folder, names, layouts):
    initialization._READ_ELEMENTS, weight_files.RUN_BYTES = 100, 200  # so that a box takes several reads
    for name in names:
        for layout in layouts:
            assert_starts_as(scrambled(MODELS[name]), MODELS[name], weights=folder / name, **layout)


def save_each(folder, names):
    for name in names:
        scrambled(MODELS[name]).save_pretrained(folder / name, max_shard_size="4KB")


def test_sharded_files_load_through_renames_ties_and_fused_experts(tmp_path):
    names = ["gpt2", "llama", "vit", "mixtral", "few experts"]
    save_each(tmp_path, names)
    for name, key in (("vit", "attention.query"), ("mixtral", "experts.5.w3")):
        assert key in (tmp_path / name / "model.safetensors.index.json").read_text()
    run_ranks(2, load_each, tmp_path, names, [{"stage": 3}, {"stage": 1, "config": {"precision": "bf16"}}])


@pytest.mark.full
@pytest.mark.parametrize("size", [1, 3, 4])
def test_every_model_loads_on_every_layout(size, tmp_path):
    save_each(tmp_path, MODELS)
    disk = {"stage": 3, "offload_optimizer": "disk", "offload_params": "disk", "offload_dir": str(tmp_path)}
    layouts = [{"stage": 0}, {"stage": 2}, {"stage": 3, "transport": "shm"}, {"config": {"zero": disk}}]
    if size == 4:
        layouts += [{"stage": 3, "config": {"data_size": 3}}, {"config": {"zero": {"stage": 3, "replicas": 2}}}]
    run_ranks(size, load_each, tmp_path, list(MODELS), layouts, limit=170)


def train_from(folder):
    batches = CASES["llama"].batches([5, 4])
    with meta_engine(llama, stage=3, unit=None, weights=folder) as engine:
        history = history_of(engine, [engine.train_step(*share(batch, engine)) for batch in batches])
    assert_same_history(history, train_plain(CASES["llama"], batches))
    with pytest.raises(phalanx.UsageError, match=r"no weights.*engine\.export"):
        engine.model.lm_head.weight.sum()

    # What one rank alone finds wrong is an error on all.
    with pytest.raises(phalanx.ConfigError, match="on rank 1: there is no folder"):
        meta_engine(llama, stage=3, weights=folder / "absent" if dist.get_rank() == 1 else folder)
    with pytest.raises(phalanx.ConfigError, match="ranks 0 and 2 have different versions"):
        meta_engine(llama, stage=3, weights=folder / "narrow" if dist.get_rank() == 2 else folder)
    with pytest.raises(phalanx.ConfigError, match=r"ranks 0 and 1 have different versions .* in lm_head\.weight;"):
        meta_engine(llama, stage=3, weights=folder / "edited" if dist.get_rank() else folder)
    with meta_engine(llama, stage=3, weights=folder / "shards" if dist.get_rank() else folder) as engine:
        assert_same_bits(engine.full_state_dict(), CASES["llama"].model().state_dict())


def test_training_from_files_equals_one_process(tmp_path):
    CASES["llama"].model().save_pretrained(tmp_path)
    CASES["llama"].model().bfloat16().save_pretrained(tmp_path / "narrow")
    (model := CASES["llama"].model()).save_pretrained(tmp_path / "shards", max_shard_size="10KB")
    model.lm_head.weight.data[-1, -1] += 1e-3
    model.save_pretrained(tmp_path / "edited")
    run_ranks(3, train_from, tmp_path)


def rewrite(folder, change):
    """Applies `change` to the tensors of a saved model."""
    tensors = change({key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()})
    save_file({key: tensor for key, tensor in tensors.items() if tensor is not None}, folder / "model.safetensors")


def test_gpt2s_own_files_have_no_prefix_and_hold_its_masks(tmp_path):
    (model := scrambled(gpt2)).transformer.save_pretrained(tmp_path)
    rewrite(tmp_path, lambda state: {**state, "h.0.attn.bias": torch.ones(1, 1, 31, 31)})
    assert "wte.weight" in load_file(tmp_path / "model.safetensors")
    assert_starts_as(model, gpt2, weights=str(tmp_path))


def test_a_pickled_file_loads_with_its_old_names(tmp_path):
    model = scrambled(bert)
    state = {key.replace("LayerNorm.weight", "LayerNorm.gamma"): value for key, value in model.state_dict().items()}
    torch.save({**state, "bert.embeddings.position_ids": torch.arange(19)[None]}, tmp_path / "pytorch_model.bin")
    assert_starts_as(model, bert, weights=tmp_path)


def test_values_take_the_models_type_and_replace_any_that_it_has(tmp_path):
    scrambled(llama).bfloat16().save_pretrained(tmp_path)
    expected = transformers.LlamaForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    assert_starts_as(expected, llama, weights=tmp_path)
    with start_engine(llama(), weights=tmp_path) as engine:
        assert_same_bits(engine.full_state_dict(), expected.state_dict())


def test_the_folders_generation_settings_come_along(tmp_path):
    (model := llama()).generation_config.eos_token_id = [2, 7]
    model.save_pretrained(tmp_path / "base")
    with meta_engine(llama, weights=tmp_path / "base") as engine:
        engine.export(tmp_path / "out")
    assert json.loads((tmp_path / "out" / "generation_config.json").read_text())["eos_token_id"] == [2, 7]


def test_an_export_copies_what_the_model_has_no_place_for_unless_that_has_changed(tmp_path):
    scrambled(llama).save_pretrained(tmp_path)
    rewrite(tmp_path, lambda state: {**state, "mtp.fc.weight": torch.arange(3.0)})
    with meta_engine(llama, weights=tmp_path) as engine:
        for _ in range(2):  # over the files that it copies from
            engine.export(tmp_path)
            assert load_file(tmp_path / "model.safetensors")["mtp.fc.weight"].tolist() == [0, 1, 2]
        for changed in (torch.ones(3), None):
            rewrite(tmp_path, lambda state, changed=changed: {**state, "mtp.fc.weight": changed})
            with pytest.raises(phalanx.UsageError, match=r"copies mtp\.fc\.weight from .* have changed"):
                engine.export(tmp_path / "out")


NORM = "model.norm.weight"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model.layers.3.mlp.up_proj.weight": torch.ones(1)}, "layers.3.mlp.up_proj.weight, for which .* no place"),
        ({"lm_head.bias": torch.ones(37)}, "lm_head.bias, for which .* no place"),
        ({NORM: None}, f"no values for {NORM}; .*`init`"),
        ({NORM: torch.ones(5)}, rf"{NORM} has shape \(24,\) in the model, but \(5,\)"),
        ({NORM: torch.ones(24, dtype=torch.int8)}, "quantized"),
    ],
)
def test_files_that_do_not_fit_are_refused_and_leave_the_model_as_it_was(change, message, tmp_path):
    (source := scrambled(llama)).save_pretrained(tmp_path)
    rewrite(tmp_path, lambda state: state | change)
    model = on_meta(llama)
    with pytest.raises(phalanx.Error, match=message):
        start_engine(model, weights=tmp_path)
    assert all(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))
    source.save_pretrained(tmp_path)
    with start_engine(model, weights=tmp_path) as engine:
        assert_same_bits(engine.full_state_dict(), source.state_dict())


def test_wrong_and_damaged_sources_are_named(tmp_path):
    def refused(message, build=llama):
        with pytest.raises(phalanx.Error, match=message):
            meta_engine(build, weights=tmp_path)

    refused("has no model.safetensors")
    llama().save_pretrained(tmp_path, max_shard_size="20KB")
    refused("none of the keys", MODELS["vit"])
    refused("tied in the model, but differ", partial(llama, tie_word_embeddings=True))
    shard = min(tmp_path.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-1])
    refused(f"{shard.name} cannot be read")
    shard.unlink()
    refused(f"{shard.name} is missing")
    with pytest.raises(phalanx.UsageError, match="give the engine `weights` or `init`"):
        meta_engine(llama)


def test_another_head_is_left_out_with_a_warning_and_a_new_one_needs_init(tmp_path):
    (source := scrambled(bert)).save_pretrained(tmp_path)
    model = on_meta(lambda: transformers.BertForSequenceClassification(source.config))
    with pytest.raises(phalanx.UsageError, match=r"no values for bert\.pooler\.dense\.weight and 3 more"):
        start_engine(model, weights=tmp_path)
    with pytest.warns(PhalanxWarning) as caught:
        engine = start_engine(model, weights=tmp_path, init=model._init_weights)
    engine.close()
    unused, untrained = (str(warning.message) for warning in caught)
    assert "holds cls.predictions" in unused and "bert.pooler.dense.weight and 3 more" in untrained
    assert_same_bits({k: v for k, v in model.bert.state_dict().items() if "pooler" not in k}, source.bert.state_dict())
    assert 0.01 < model.bert.pooler.dense.weight.std() < 0.03 and not model.classifier.bias.any()


ADAPTERS = [
    (gpt2, {}),
    (llama, {"target_modules": ["q_proj", "embed_tokens"], "modules_to_save": ["lm_head"]}),
    (llama, {"use_dora": True, "init_lora_weights": "gaussian"}),
    (MODELS["mixtral"], {"target_modules": [], "target_parameters": ["experts.gate_up_proj"]}),
]


def start_adapters(folder, stage):
    for index, (build, options) in enumerate(ADAPTERS):
        base = scrambled(build)
        torch.manual_seed(3)
        expected, model = with_lora(base, **options), with_lora(on_meta(build), **options)
        torch.manual_seed(3)
        with start_engine(model, stage=stage, weights=folder / str(index)) as engine:
            assert_same_bits(engine.full_state_dict(), expected.state_dict())

    def reference():
        base = scrambled(gpt2)
        torch.manual_seed(3)
        return with_lora(base)

    batches = CASES["gpt2"].batches([5, 4])
    torch.manual_seed(3)
    with meta_engine(lambda: with_lora(gpt2()), stage=stage, unit=None, weights=folder / "0") as engine:
        history = history_of(engine, [engine.train_step(*share(batch, engine)) for batch in batches])
    assert_same_history(history, train_plain(Case(reference, token_batch), batches))


@pytest.mark.parametrize(("size", "stage"), [(2, 3), pytest.param(3, 1, marks=pytest.mark.full)])
def test_an_adapter_on_a_meta_model_starts_as_on_a_loaded_one(size, stage, tmp_path):
    for index, (build, _) in enumerate(ADAPTERS):
        scrambled(build).save_pretrained(tmp_path / str(index))
    run_ranks(size, start_adapters, tmp_path, stage)


def test_an_adapter_that_would_change_the_base_is_refused(tmp_path):
    llama().save_pretrained(tmp_path)
    model = with_lora(on_meta(llama))
    model.peft_config["default"].init_lora_weights = "pissa"
    with pytest.raises(phalanx.UsageError, match="'pissa' cannot start on the meta device"):
        start_engine(model, weights=tmp_path)
