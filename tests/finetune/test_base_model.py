"""A base model that is incomplete, changes under a job, or has more parts than its language model."""

import json
import shutil
import signal
from functools import partial

import pytest
import torch
import transformers
from finetune import plain, tiny
from finetune.jobs import before_call, finish, rank_runs, results, run
from safetensors.torch import load_file, save_file

from support.ranks import run_ranks

FULL = pytest.mark.full
TEXT = {
    **{"vocab_size": tiny.VOCABULARY, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2},
    **{"num_attention_heads": 2, "num_key_value_heads": 2, "bos_token_id": 0, "eos_token_id": 3, "pad_token_id": 1},
}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "image_size": 8, "patch_size": 4}
QWEN_TEXT = {"head_dim": 8, "layer_types": ["full_attention"] * 2}
QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 16}
EXPERTS = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
PROJECTOR = dict.fromkeys(["vision_output_dim", "projector_input_dim", "projector_output_dim"], 16)
COMPOSITES = {
    "qwen3_5": (QWEN_TEXT, QWEN_VISION),
    "qwen3_5_moe": (QWEN_TEXT | EXPERTS, QWEN_VISION),
    "llama4": (
        {"head_dim": 8, "intermediate_size_mlp": 24, "num_local_experts": 2},
        VISION | PROJECTOR | {"num_attention_heads": 2},
    ),
    "mllama": (
        {"cross_attention_layers": [1]},
        VISION
        | {"attention_heads": 2, "num_global_layers": 1, "vision_output_dim": 32, "intermediate_layers_indices": [0]},
    ),
    "gemma3": ({"head_dim": 8}, VISION | {"num_attention_heads": 2}),
}


def rewrite(folder, changes):
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()} | changes
    kept = {key: tensor for key, tensor in tensors.items() if tensor is not None}
    save_file(kept, folder / "model.safetensors", {"format": "pt"})


def test_weights_that_the_files_lack_are_refused(tmp_path):
    job = tiny.write_job(tmp_path, max_steps=1)
    rewrite(tmp_path / "base", {"lm_head.weight": None})
    first, second = run_ranks(2, rank_runs, [job], [job, "lora={}"])
    for code, _, err in first:
        assert (code, err.count("\n"), "has no values for lm_head.weight" in err) == (2, 1, True), err
    assert second == [(2, "", "")] * 2


def change_the_base_between_runs(job, base):
    def again():
        code, _, err = rank_runs([job])[0]
        return code, f"the weights of {base} have changed" in err

    model = plain.load(shutil.copytree(base, base.with_name("copy")))
    rewrite(base, {"model.norm.weight": torch.full([16], 1.001)})
    unfinished = again()
    (base / "model.safetensors").unlink()
    model.save_pretrained(base, max_shard_size="10KB")
    in_shards = again()
    model.lm_head.weight.data[7, 3] += 1
    model.save_pretrained(base, max_shard_size="10KB")
    return unfinished, in_shards, again()


def test_a_base_with_other_weights_is_refused_but_not_one_in_other_shards(tmp_path):
    job = tiny.write_job(tmp_path, max_steps=3)
    run(job, first=[partial(before_call, "train_step", 1, signal.SIGTERM)], code=75)
    assert run_ranks(1, change_the_base_between_runs, job, tmp_path / "base") == [((2, True), (0, False), (2, True))]


def publish(cache, revision, folder):
    """As a download leaves it in the hub's cache."""
    repository = cache / "models--tiny--chat"
    (repository / "refs").mkdir(parents=True, exist_ok=True)
    (repository / "refs/main").write_text(revision)
    return shutil.copytree(folder, repository / "snapshots" / revision)


def offline_with(cache):
    from huggingface_hub import constants

    constants.HF_HUB_CACHE, constants.HF_HUB_OFFLINE = str(cache), True


def test_an_adapter_names_its_revision_and_a_job_can_go_on_from_an_earlier_one(tmp_path):
    tiny.save(base := tmp_path / "base")
    first = publish(cache := tmp_path / "cache", "a" * 40, base)
    job = tiny.write_job(tmp_path, model="tiny/chat", max_steps=3, lora={})
    again, offline = partial(run, job, ranks=1), partial(offline_with, cache)
    again(f"output_dir={tmp_path}/unbroken", first=[offline])
    config = json.loads((tmp_path / "unbroken/model/adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("tiny/chat", "a" * 40)

    again(first=[offline, partial(before_call, "train_step", 1, signal.SIGTERM)], code=75)
    rewrite(base, {"model.norm.weight": torch.zeros(16)})
    publish(cache, "b" * 40, base)
    err = again(first=[offline], code=2).err
    assert ("the weights of tiny/chat have changed" in err, f"model_revision={'a' * 40}" in err) == (True, True)
    again(f"model_revision={'a' * 40}", first=[offline, partial(before_call, "train_step", 1, signal.SIGTERM)], code=75)
    again(f"model={first}", first=[offline])
    assert results(tmp_path / "out") == results(tmp_path / "unbroken")


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("kind", ["qwen3_5", *(pytest.param(kind, marks=FULL) for kind in list(COMPOSITES)[1:])])
def test_a_model_with_a_vision_tower_keeps_it_and_its_architecture(tmp_path, kind):
    import peft

    text, vision = COMPOSITES[kind]
    config = transformers.AutoConfig.for_model(kind, text_config=TEXT | text, vision_config=vision)
    torch.manual_seed(0)
    whole = transformers.AutoModelForImageTextToText.from_config(config)
    whole.save_pretrained(base := tmp_path / "base")
    tiny.tokenizer().save_pretrained(base)
    for name in ("preprocessor_config.json", "LICENSE"):
        (base / name).write_text("{}")
    keys = {"max_steps": 2, "optimizer": {"lr": 0.01}, "engine": {"precision": "fp32"}}
    job = tiny.write_job(tmp_path, model=str(base), **keys)
    lora = [job, "lora={}", f"output_dir={tmp_path}/adapter"]
    finish(2, [job], lora, [*lora, "lora.merge=true", f"output_dir={tmp_path}/merged"])

    ids, before, logits = torch.tensor([[5, 9, 40, 7]]), load_file(base / "model.safetensors"), {}
    for name in ("out", "merged"):
        after = load_file((folder := tmp_path / name / "model") / "model.safetensors")
        assert after.keys() == before.keys()
        assert all(torch.equal(after[key], before[key]) for key in before if "vis" in key)
        assert [(folder / file).read_text() for file in ("preprocessor_config.json", "LICENSE")] == ["{}"] * 2
        loaded, report = transformers.AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True)
        assert (type(loaded), loaded.config.architectures, any(report.values())) == (
            type(whole),
            [type(whole).__name__],
            False,
        )
        logits[name] = loaded(input_ids=ids).logits
        torch.testing.assert_close(plain.load(folder)(input_ids=ids).logits, logits[name])
        assert not torch.allclose(logits[name], whole.eval()(input_ids=ids).logits, atol=1e-3)
    for adapted in (
        peft.PeftModel.from_pretrained(type(whole).from_pretrained(base), tmp_path / "adapter/model"),
        peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter/model"),
    ):
        torch.testing.assert_close(adapted(input_ids=ids).logits, logits["merged"])


def test_layers_for_multi_token_prediction_are_kept(tmp_path):
    job = tiny.write_job(tmp_path, model=tiny.save(tmp_path / "base", num_nextn_predict_layers=1), max_steps=1)
    extra = {"model.layers.2.eh_proj.weight": torch.rand(16, 32).bfloat16(), "model.layers.2.scale": torch.rand(())}
    rewrite(tmp_path / "base", extra)
    finish(2, [job])
    exported = load_file(tmp_path / "out/model/model.safetensors")
    torch.testing.assert_close({key: exported[key] for key in extra}, extra, rtol=0, atol=0)
