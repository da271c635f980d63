"""Exports of PEFT models, against peft's own loading and merging."""

import copy
import warnings
from functools import partial

import peft
import pytest
import torch
from safetensors.torch import load_file

import phalanx
from support.models import CASES, Case, gpt2, llama, token_batch
from support.parity import adamw, assert_close, check_parity, engine_for, share, start_engine
from support.pretrained import MODELS, assert_same_bits, on_meta, reopened, with_lora
from support.ranks import run_ranks

ADAPTERS = {
    "linear": (llama, {}),
    "transposed": (gpt2, {}),
    "copied head": (llama, {"use_dora": True, "modules_to_save": ["lm_head"]}),
    "one side of a tie": (partial(llama, tie_word_embeddings=True), {"target_modules": ["embed_tokens", "v_proj"]}),
    "trainable tokens": (llama, {"trainable_token_indices": [3, 5]}),
    "experts": (MODELS["mixtral"], {"target_modules": [], "target_parameters": ["experts.down_proj"]}),
}


def adapted(name):
    build, options = ADAPTERS[name]
    return with_lora(build(), init_lora_weights=False, **options)


def export_adapters(folder):
    config = {"activation_checkpointing": True}
    check_parity(
        Case(partial(adapted, "linear"), token_batch), [{"stage": 3, "config": config, "unit": 3000}], rows=(5, 1)
    )
    states = {}
    for name in ADAPTERS:
        case = Case(partial(adapted, name), token_batch)
        with engine_for(case, adamw, stage=3, unit=None) as engine:
            engine.train_step(*share(case.batches([5])[0], engine))
            states[name] = engine.full_state_dict()
            engine.export(folder / name / "merged", merge=True)
            engine.export(folder / name / "adapter")
            assert_same_bits(engine.full_state_dict(), states[name])
    return states


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_a_peft_model_exports_its_adapter_or_the_merged_model(tmp_path):
    states, _ = run_ranks(2, export_adapters, tmp_path)
    inputs, _ = CASES["llama"].batches([3])[0]
    for name, (build, _) in ADAPTERS.items():
        assert not list((tmp_path / name / "adapter").glob("model*"))
        base = Case(build, None).model()
        merged = reopened(base, tmp_path / name / "merged")
        model = peft.PeftModel.from_pretrained(base, tmp_path / name / "adapter").eval()
        assert_same_bits(model.state_dict(), states[name])
        assert_close(merged(**inputs).logits, model(**inputs).logits, name)
        if name != "one side of a tie":  # peft's own merge would change the other side too
            assert_same_bits(merged.state_dict(), model.merge_and_unload().state_dict())


def train_beside_the_adapter(folder):
    model = with_lora(on_meta(llama), target_modules=["q_proj"], init_lora_weights=False)
    inner = model.get_base_model().model
    for module in (inner.norm, inner.layers[0].self_attn.q_proj, inner.layers[1].mlp):
        module.requires_grad_(True)
    start = {"weights": folder / "base", "init": inner._init_weights}
    with start_engine(model, adamw(p for p in model.parameters() if p.requires_grad), stage=3, **start) as engine:
        engine.train_step(*share(CASES["llama"].batches([5])[0], engine))
        inner.norm.requires_grad_(False)
        engine.export(folder / "adapter")
        return engine.full_state_dict()


def test_an_adapter_holds_the_base_weights_that_were_trained_or_that_the_files_lack(tmp_path):
    state = (base := llama()).state_dict()
    base.save_pretrained(tmp_path / "base", state_dict={key: state[key] for key in state if key != "lm_head.weight"})
    trained, _ = run_ranks(2, train_beside_the_adapter, tmp_path)
    assert_same_bits(peft.PeftModel.from_pretrained(base, tmp_path / "adapter").state_dict(), trained)
    assert not [key for key in load_file(tmp_path / "adapter/adapter_model.safetensors") if "k_proj" in key]


def resume_on_another_base(folder):
    for name in ("first", "first", "second"):
        model = with_lora(type(llama()).from_pretrained(folder / name), init_lora_weights=False)
        layout = {"stage": 3, "config": {"precision": "bf16"}}
        with start_engine(model, **layout) as engine, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            engine.load(folder / "checkpoints", missing_ok=True)
            engine.save(folder / "checkpoints")
            engine.export(folder / f"adapter-{name}")
            state = engine.full_state_dict()
    return state, [str(each.message) for each in caught]


def test_an_adapter_that_resumed_on_a_changed_base_holds_the_weights_that_it_was_trained_on(tmp_path):
    (base := llama()).save_pretrained(tmp_path / "first")
    base.lm_head.weight.data[-1] += 0.01
    base.save_pretrained(tmp_path / "second")
    (state, said), _ = run_ranks(2, resume_on_another_base, tmp_path)
    assert any("frozen base_model.model.lm_head.weight differ" in line for line in said), said
    assert_same_bits(peft.PeftModel.from_pretrained(base, tmp_path / "adapter-second").state_dict(), state)
    assert all("lora_" in key for key in load_file(tmp_path / "adapter-first/adapter_model.safetensors"))


def test_what_an_adapter_cannot_share_or_merge_is_named(tmp_path):
    model = adapted("linear")
    with start_engine(model, adamw(model.parameters())) as engine:
        engine.export(tmp_path / "adapter")
        engine.export(tmp_path / "merged", merge=True)
        for folder, merge, message in (("adapter", True, "holds an adapter"), ("merged", False, "holds a model")):
            with pytest.raises(phalanx.UsageError, match=message):
                engine.export(tmp_path / folder, merge=merge)
    with start_engine(llama()) as engine, pytest.raises(phalanx.UsageError, match="LlamaForCausalLM has none"):
        engine.export(tmp_path / "plain", merge=True)


def test_another_kind_of_adapter_exports_but_does_not_merge(tmp_path):
    base = llama()
    config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3, prefix_projection=True)
    with start_engine(model := peft.get_peft_model(copy.deepcopy(base), config), stage=3) as engine:
        engine.export(tmp_path / "ours")
        with pytest.raises(phalanx.UsageError, match="only LoRA can be merged"):
            engine.export(tmp_path / "merged", merge=True)
    model.save_pretrained(tmp_path / "theirs")
    assert_same_bits(*(load_file(tmp_path / folder / "adapter_model.safetensors") for folder in ("ours", "theirs")))


def test_each_of_several_adapters_gets_its_folder(tmp_path):
    model = adapted("linear")
    model.add_adapter("second", peft.LoraConfig(r=3, target_modules=["q_proj"], init_lora_weights=False))
    with start_engine(model, stage=3) as engine:
        engine.export(tmp_path / "ours")
    model.save_pretrained(tmp_path / "theirs")
    for folder in ("", "second"):
        ours, theirs = (tmp_path / side / folder for side in ("ours", "theirs"))
        assert_same_bits(load_file(ours / "adapter_model.safetensors"), load_file(theirs / "adapter_model.safetensors"))
        assert peft.PeftConfig.from_pretrained(ours) == peft.PeftConfig.from_pretrained(theirs)


def test_an_adapter_that_transformers_added_starts_and_exports_too(tmp_path):
    (base := llama()).save_pretrained(tmp_path / "base")
    inputs, _ = CASES["llama"].batches([3])[0]
    model = on_meta(llama)
    model.add_adapter(peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False))
    with start_engine(model, stage=3, weights=tmp_path / "base") as engine:
        logits = engine.predict(inputs).logits
        engine.export(tmp_path / "adapter")
        engine.export(tmp_path / "merged", merge=True)
    assert not torch.allclose(base(**inputs).logits, logits, atol=1e-3)
    assert_close(reopened(base, tmp_path / "merged")(**inputs).logits, logits)
    assert_close(peft.PeftModel.from_pretrained(base, tmp_path / "adapter")(**inputs).logits, logits)


@pytest.mark.parametrize("add", [peft.get_peft_model, lambda model, lora: peft.inject_adapter_in_model(lora, model)])
def test_an_adapter_that_is_added_in_mid_run_is_exported_with_the_weights_trained_before(tmp_path, add):
    model, (inputs, _) = llama(), Case(llama, token_batch).batches([3])[0]
    base, optimizer = copy.deepcopy(model), torch.optim.SGD(model.parameters(), lr=0.1)
    with phalanx.Engine(model, optimizer, {"device": "cpu", "precision": "fp32"}) as engine:
        engine.train_step(inputs)
        add(model, peft.LoraConfig(r=2, target_modules=["q_proj"]))
        optimizer.add_param_group({"params": [p for p in model.parameters() if p.requires_grad]})
        engine.train_step(inputs)
        engine.export(tmp_path)
    assert_close(peft.PeftModel.from_pretrained(base, tmp_path)(**inputs).logits, model.eval()(**inputs).logits)
