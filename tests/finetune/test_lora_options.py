"""What a job's adapter covers, the modules that train with it, and going on from an earlier adapter."""

import copy
import json

import peft
import pytest
import torch
import transformers
from finetune import jobs, plain, tiny, todays_models
from finetune.test_export_command import export
from finetune.test_todays_families import (
    KEYS,
    ROWS,
    assert_same_step,
    finish_with_remarks,
    open_adapter,
    plain_step,
    write_job,
)
from safetensors.torch import load_file, save_file
from transformers.models.bamba import modeling_bamba

from phalanx import ConfigError
from phalanx.checkpoint.hf.pretrained import Pretrained
from phalanx.finetune.model.adapter_files import open_adapter as open_adapter_files
from phalanx.finetune.model.adapter_tokenizer import add_adapters_tokens
from phalanx.finetune.model.expert_adapters import keep_experts_low_rank
from phalanx.finetune.model.lora import _add_dropout, with_adapter, with_plain_adapter
from phalanx.finetune.model.lora_config import LoraConfig
from phalanx.finetune.model.pretrained import open_source
from phalanx.finetune.tasks.sft.task import SFTTask

IDS = torch.arange(10, 34).view(2, 12)


def adapted(model, **keys):
    return with_plain_adapter(model, LoraConfig(**keys), SFTTask())


def trained(model):
    """Moves an adapter away from its start, at which it does nothing."""
    torch.manual_seed(1)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) / 20
    return model


def targets_of(model):
    return {".".join(name.split(".")[-2:]) for name in (*model.targeted_module_names, *model.targeted_parameter_names)}


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"targets": ["q_proj"]}, {"self_attn.q_proj"}),
        ({"targets": ["down_proj"]}, {"experts.down_proj"}),
        ({"targets": ["q_proj", "gate_proj", "up_proj"]}, {"self_attn.q_proj", "experts.gate_up_proj"}),
        ({"target_parameters": []}, {f"self_attn.{name}_proj" for name in "qkvo"}),
        ({"targets": ["q_proj"], "target_parameters": ["router.weight"]}, {"self_attn.q_proj", "router.weight"}),
    ],
)
def test_names_reach_fused_experts_as_they_would_reach_linear_layers(keys, expected):
    assert targets_of(adapted(todays_models.build("gpt_oss"), **keys)) == expected


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"targets": ["q_proj", "w3"]}, "lora.targets: there is no layer 'w3'.* gate_up_proj"),
        ({"target_parameters": ["sinks"]}, "lora.target_parameters: GptOssForCausalLM has no matrix 'sinks'"),
        ({"modules_to_save": ["embedding"]}, "lora.modules_to_save: there is no module 'embedding'.* embed_tokens"),
        ({"modules_to_save": ["q_proj"], "targets": ["q_proj"]}, "is in lora.targets too"),
        ({"adapter": "/no/such/folder"}, "lora.adapter: there is no folder"),
    ],
)
def test_a_name_that_fits_nothing_is_refused(keys, words):
    with pytest.raises(ConfigError, match=words):
        adapted(todays_models.build("gpt_oss"), **keys)


@pytest.mark.parametrize("targets", ["all-linear", ["q_proj"]])
def test_a_frozen_layer_gets_no_adapter(targets):
    model = tiny.model()
    model.model.layers[0].requires_grad_(False)
    assert {name.split(".")[2] for name in adapted(model, targets=targets).targeted_module_names} == {"1"}


@pytest.mark.parametrize("family", ["gpt_oss", "nemotron_h", "glm4_moe"])  # transposed, without a gate, and usual
def test_experts_get_pefts_numbers_without_a_copy_of_their_weights(family):
    theirs = trained(adapted(todays_models.build(family), rank=3))
    ours, results = copy.deepcopy(theirs), []
    keep_experts_low_rank(ours)
    for model in (ours, theirs):
        frozen = [weight for name, weight in model.named_parameters() if ".experts." in name and weight.dim() == 3]
        addresses, sizes, copies = {each.data_ptr() for each in frozen}, {each.shape.numel() for each in frozen}, []

        def note(tensor, addresses=addresses, sizes=sizes, copies=copies):
            if tensor.dim() == 3 and tensor.numel() in sizes and 8 not in tensor.shape:  # 8 is the padded rank
                copies.append(tensor.data_ptr() not in addresses)
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            loss = model(input_ids=IDS, labels=IDS, use_cache=False).loss
        results.append([loss, *torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])])
        assert any(copies) == (model is theirs)
    torch.testing.assert_close(*results)


def test_dropout_reaches_the_experts_and_stays_out_of_a_config_that_peft_could_not_load():
    model = trained(adapted(todays_models.build("gpt_oss"), targets=["down_proj"]))
    keep_experts_low_rank(model)
    _add_dropout(model, 0.5)
    assert not torch.equal(model.train()(IDS).logits, model(IDS).logits)
    assert torch.equal(model.eval()(IDS).logits, model(IDS).logits)
    assert model.active_peft_config.lora_dropout == 0


def test_mambas_fused_kernel_does_not_skip_an_adapter(monkeypatch):
    def fused_kernel(*_, **__):
        raise AssertionError("it takes the projections' weights, without their adapters")

    monkeypatch.setattr(modeling_bamba, "mamba2_split_conv1d_scan_combined", fused_kernel)
    model = trained(
        adapted(tiny.model("bamba", mamba_n_heads=4, mamba_d_state=8, mamba_chunk_size=8), targets=["out_proj"])
    ).train()
    model(input_ids=IDS, labels=IDS, use_cache=False).loss.backward()
    assert all(parameter.grad.any() for parameter in model.parameters() if parameter.requires_grad)
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize(
    ("family", "is_tied"),
    [
        ("glm4", True),
        pytest.param("glm4", False, marks=pytest.mark.full),
        pytest.param("gemma4", True, marks=pytest.mark.full),
        pytest.param("qwen3_5", False, marks=pytest.mark.full),
    ],
)
def test_modules_to_save_train_in_full_and_come_back_with_peft(tmp_path, family, is_tied):
    base = todays_models.save(tmp_path / "base", family, tie_word_embeddings=is_tied)
    job, adapter = tiny.write_job(tmp_path, ROWS, model=base, **KEYS), tmp_path / "out/model"
    saved = "lora.modules_to_save=[embed_tokens,lm_head,norm]"
    going_on = [job, saved, f"lora.adapter={adapter}", "lora.merge=true"]
    printed = finish_with_remarks(
        [job, saved, "lora.tokens=['<|close|>']", "lora.rank=4"],
        [*going_on, f"output_dir={tmp_path / 'zero'}"],
        [*going_on, f"output_dir={tmp_path / 'tensor'}", "engine.tensor.size=2"],
        [*going_on, f"output_dir={tmp_path / 'pipeline'}", "engine.pipeline.size=2"],
    )
    assert "cannot be chunked" not in "".join(printed)
    assert "LoRA of rank 4" in printed[1]
    full = todays_models.load(base)
    plain_step(full)  # an adapter does nothing in its first step, so these modules move as in a full job
    merged = open_adapter(tmp_path, adapter).merge_and_unload()
    for name, expected in full.named_parameters(remove_duplicate=False):
        if name.endswith(("embed_tokens.weight", "lm_head.weight", "model.norm.weight")):
            torch.testing.assert_close(merged.get_parameter(name), expected, msg=name)
    model = open_adapter(tmp_path, adapter)
    metrics, merged = plain_step(model), model.merge_and_unload()
    for name in ("zero", "tensor", "pipeline"):
        assert_same_step(tmp_path / name, metrics, merged)


def test_a_job_goes_on_from_pefts_adapter_for_the_class_with_the_tower(tmp_path):
    job, folder = write_job(tmp_path, "qwen3_5"), tmp_path / "theirs"
    config = peft.LoraConfig(r=2, use_rslora=True, target_modules=r".*(language_model.*_proj|visual.*qkv)")
    config.trainable_token_indices = [7, 2]
    model = trained(peft.get_peft_model(todays_models.load(tmp_path / "base"), config))
    for name, parameter in model.named_parameters():
        if "visual" in name and "lora_B" in name:  # as after training on text
            parameter.data.zero_()
    model.save_pretrained(folder)
    going_on = [job, f"lora.adapter={folder}"]
    jobs.finish(2, [*going_on, "lora.tokens=['<|close|>']"])
    [found] = tiny.read_metrics(tmp_path / "out")
    assert found["loss"] == pytest.approx(plain_step(model)["loss"], rel=1e-5)
    exported = json.loads((tmp_path / "out/model/adapter_config.json").read_text())
    assert (exported["use_rslora"], exported["trainable_token_indices"]["embed_tokens"]) == (True, [7, 2, 3])

    trained(model).save_pretrained(folder)
    [(code, _, err)], _ = jobs.run_ranks(2, jobs.rank_runs, [*going_on, "lora.tokens=['<|close|>']"])
    assert code and f"the weights of the adapter {folder} have changed" in err


@pytest.fixture
def saved(tmp_path):
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "embed_tokens"])
    model = peft.get_peft_model(plain.load(tiny.save(tmp_path / "base")), config)
    trained(model).save_pretrained(tmp_path / "adapter", save_embedding_layers=True)
    return tmp_path


def load_on_meta(folder, **keys):
    files = open_adapter_files(str(folder / "adapter"))
    with torch.device("meta"):
        base = tiny.model()
    model = with_adapter(base, files.resolve(LoraConfig(adapter=files.name, **keys)), SFTTask())
    files.load_into(model, Pretrained(model, folder / "base"))
    return model


def test_an_adapter_loads_from_either_of_pefts_formats(saved):
    file = saved / "adapter/adapter_model.safetensors"
    expected = {key: value for key, value in load_file(file).items() if ".lora_" in key}
    for _ in range(2):
        found = peft.get_peft_model_state_dict(load_on_meta(saved, rank=4), save_embedding_layers=False)
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
        torch.save(expected, file.with_suffix(".bin"))
        file.unlink(missing_ok=True)


QUERY = "base_model.model.model.layers.1.self_attn.q_proj"


@pytest.mark.parametrize(
    ("tensors", "settings", "words"),
    [
        ({f"{QUERY}.lora_B.weight": None}, {}, "has no finite values for .*layers.1.self_attn.q_proj.lora_B"),
        ({f"{QUERY}.lora_B.weight": torch.ones(8, 4)}, {}, "does not fit .*size mismatch"),
        ({f"{QUERY.replace('1', '5')}.lora_B.weight": torch.ones(16, 4)}, {}, "has no place for .*layers.5"),
        ({f"{QUERY}.base_layer.weight": torch.ones(16, 16)}, {}, "also changes model.layers.1"),
        ({}, {"peft_type": "IA3"}, "of the type IA3"),
        ({}, {"init_lora_weights": "pissa"}, "changes the base model"),
        ({}, {"r": 8}, "lora.rank: 4 is not what the adapter"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(saved, tensors, settings, words):
    weights, config = saved / "adapter/adapter_model.safetensors", saved / "adapter/adapter_config.json"
    save_file({key: value for key, value in (load_file(weights) | tensors).items() if value is not None}, weights)
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    with pytest.raises(ConfigError, match=words):
        load_on_meta(saved, rank=4)


def test_targets_that_the_adapter_lacks_are_refused(saved):
    load_on_meta(saved, targets=["q_proj", "embed_tokens"])
    with pytest.raises(ConfigError, match=r"lora\.targets: .* is not what the adapter"):
        load_on_meta(saved, targets=["q_proj", "v_proj"])


def test_a_file_that_was_cut_short_is_named(saved):
    weights = saved / "adapter/adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(ConfigError, match=r"adapter_model\.safetensors cannot be read"):
        load_on_meta(saved)


def test_a_job_goes_on_with_the_adapters_tokens_and_template(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    template = tiny.CHATML.replace("<|close|>", "<|end|>")
    keys = {"max_steps": 1, "batch_size": 2, "engine": {"precision": "fp32"}, "optimizer": {"lr": 0.05}}
    job = tiny.write_job(tmp_path, 4, **keys)
    (tmp_path / "own.jinja").write_text(template)
    own, adapter = f"data.chat_template={tmp_path / 'own.jinja'}", "lora.adapter=out/model"
    runs = {
        "repeated": [own, "special_tokens=['<|end|>','stone river']"],
        "inherited": ["special_tokens=['stone river']"],
    }
    first = [job, own, "lora={}", "special_tokens=['<|end|>']"]
    jobs.run_ranks(1, jobs.rank_runs, first, *([job, adapter, f"output_dir={tmp_path / n}", *runs[n]] for n in runs))
    repeated, inherited = (load_file(tmp_path / name / "model/adapter_model.safetensors") for name in runs)
    torch.testing.assert_close(inherited, repeated, rtol=0, atol=0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "inherited/model")
    assert tokenizer.chat_template == template
    assert tokenizer("<|end|>stone river")["input_ids"] == [len(tiny.tokenizer()), len(tiny.tokenizer()) + 1]

    export([tmp_path / "inherited", "--to", tmp_path / "again"])  # from where the adapter's path leads nowhere
    torch.testing.assert_close(load_file(tmp_path / "again/adapter_model.safetensors"), inherited, rtol=0, atol=0)

    other = tiny.tokenizer()
    other.add_tokens(["<|other|>"])
    with pytest.raises(ConfigError, match=r"has '<\|end\|>' as token \d+, which it cannot be"):
        add_adapters_tokens(other, open_adapter_files(str(tmp_path / "out/model")))
    for folder in ("out", "out/model"):
        with pytest.raises(ConfigError, match=r"set model to its base model, and lora\.adapter=.*out/model$"):
            open_source(str(tmp_path / folder), False, SFTTask())
