"""Jobs on vision-language models give the numbers of plain transformers, which sees one sample at a time."""

import io
import json
import math
import signal
import sys
from contextlib import nullcontext, redirect_stderr, redirect_stdout
from functools import partial

import pytest
import torch
from finetune import plain, tiny, tiny_vision
from finetune.jobs import before_call, rank_runs, results, run
from finetune.test_check import passes
from finetune.tiny_vision import finish
from safetensors.torch import load_file

from phalanx.cli import main
from support.ranks import run_ranks

FULL, SLOW = pytest.mark.full, pytest.mark.slow
EVERYTHING = {"freeze_tower": False}
UNPACKED = "data.packed=false"
LAYOUTS = {
    "packed": [],
    "a_rank_without_images": [UNPACKED],
    "micro_batches": [
        UNPACKED,
        "engine.micro_batch_size=3",
        "engine.zero.stage=2",
        "engine.activation_checkpointing=true",
    ],
    "tensor": ["engine.tensor.size=2", "engine.micro_batch_size=1"],
    "pipeline": ["engine.pipeline.size=2"],
    "unpacked_pipeline": ["engine.pipeline.size=2", UNPACKED],
}


def families(*quick, slow=()):
    return [pytest.param(k, marks=() if k in quick else SLOW if k in slow else FULL) for k in tiny_vision.FAMILIES]


def is_in_tower(name):
    return ("vision_tower" in name or "vision_model" in name or ".visual." in name) and "merger" not in name


def is_language(name):
    return "language_model" in name or "text_model" in name or "lm_head" in name


def assert_equals(folder, expected, steps):
    found = [line[key] for line in tiny.read_metrics(folder) for key in ("loss", "grad_norm")]
    assert found == pytest.approx(steps, rel=1e-4), folder.name
    exported = tiny_vision.load(folder / "model")
    assert (type(exported), exported.config.architectures) == (type(expected), [type(expected).__name__])
    torch.testing.assert_close(exported.state_dict(), expected.state_dict(), rtol=1e-5, atol=1e-5)


def run_layouts(tmp_path, job, layouts):
    return finish(2, *([job, *keys, f"output_dir={tmp_path / name}"] for name, keys in layouts.items()))


@pytest.mark.parametrize("kind", families("qwen3_vl", slow=["gemma3"]))
def test_every_layout_equals_the_samples_alone(tmp_path, kind):
    job = tiny_vision.write_job(tmp_path, kind, vision=EVERYTHING)
    outputs = run_layouts(tmp_path, job, LAYOUTS)
    assert "packed sequences" in outputs[0], outputs[0]
    model, steps = tiny_vision.train(tmp_path / "base")
    for name in LAYOUTS:
        assert_equals(tmp_path / name, model, steps)
    assert (
        load_file(tmp_path / "packed/model/model.safetensors").keys()
        == load_file(tmp_path / "base/model.safetensors").keys()
    )
    chat = tiny_vision.conversations()[1]
    before, after = (tiny_vision.load_processor(tmp_path / name) for name in ("base", "packed/model"))
    torch.testing.assert_close(tiny_vision.document(after, chat), tiny_vision.document(before, chat))


@pytest.mark.parametrize("kind", ["llava", *(pytest.param(kind, marks=FULL) for kind in ("qwen3_vl", "gemma3"))])
def test_images_come_and_go_between_steps_and_ranks(tmp_path, kind):
    chats = [tiny_vision.conversations()[number] for number in (4, 5, 0, 6, 7, 4, 5, 1, 6, 7, 2, 3)]
    optimizer = {"lr": tiny_vision.LR, "momentum": 0.5, "weight_decay": 0.1}
    keys = {"vision": EVERYTHING, "batch_size": 2, "max_steps": 6, "optimizer": {"name": "sgd", **optimizer}}
    job = tiny_vision.write_job(tmp_path, kind, chats, data={"packed": False}, **keys)
    layouts = {"sharded": [], "pipeline": LAYOUTS["pipeline"]}
    run_layouts(tmp_path, job, layouts)
    model, processor = tiny_vision.load(tmp_path / "base"), tiny_vision.load_processor(tmp_path / "base")
    sgd, steps = torch.optim.SGD(model.parameters(), **optimizer), []
    for start in range(0, len(chats), 2):
        sgd.zero_grad()
        loss = plain.mean_loss(model, [tiny_vision.document(processor, chat) for chat in chats[start : start + 2]])
        loss.backward()
        steps += [loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), torch.inf).item()]
        sgd.step()
    for name in layouts:
        assert_equals(tmp_path / name, model, steps)


@pytest.mark.parametrize("kind", families(slow=["qwen3_5"]))
def test_the_tower_and_the_projector_are_each_frozen(tmp_path, kind):
    cases = {
        "default": ([], lambda name: not is_in_tower(name)),
        "both": (["vision.freeze_projector=true", "engine.pipeline.size=2"], is_language),
        "projector": (
            ["vision.freeze_projector=true", "vision.freeze_tower=false"],
            lambda name: is_language(name) or is_in_tower(name),
        ),
    }
    run_layouts(tmp_path, tiny_vision.write_job(tmp_path, kind), {name: keys for name, (keys, _) in cases.items()})
    base = tiny_vision.load(tmp_path / "base").state_dict()
    for name, (_, is_trained) in cases.items():
        assert_equals(tmp_path / name, *tiny_vision.train(tmp_path / "base", is_trained))
        exported = tiny_vision.load(tmp_path / name / "model").state_dict()
        assert all(torch.equal(exported[key], base[key]) for key in base if not is_trained(key))


@pytest.mark.parametrize("kind", families("mistral3"))
def test_text_alone_trains_the_language_model_and_keeps_the_rest(tmp_path, kind):
    chats = tiny_vision.conversations()[4:]
    job = tiny_vision.write_job(tmp_path, kind, chats)
    run_layouts(tmp_path, job, {name: LAYOUTS[name] for name in ("packed", "pipeline")})
    for name in ("packed", "pipeline"):
        assert_equals(tmp_path / name, *tiny_vision.train(tmp_path / "base", is_language, chats))


@FULL
def test_dpo_takes_a_wrapper_for_text_and_refuses_images(tmp_path):
    job = tiny_vision.write_job(tmp_path, "llava")
    pairs = [{"prompt": tiny.conversation(ask), "chosen": good, "rejected": "a"} for ask, good in tiny.exchanges(4)]
    text, pictured = (
        tiny.write_lines(tmp_path / f"{len(more)}.jsonl", [pair | more for pair in pairs])
        for more in ({}, {"images": ["0.png"]})
    )
    [(trained, refused)] = run_ranks(1, rank_runs, [job, f"data.path={text}"], [job, f"data.path={pictured}"])
    first, second = (line["loss"] for line in tiny.read_metrics(tmp_path / "out"))
    assert (trained[0], first) == (0, pytest.approx(math.log(2))) and second < first
    assert (refused[0], "only task sft on a model with a vision tower takes images" in refused[2]) == (2, True)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize("kind", families("idefics3"))
def test_lora_adapts_the_parts_that_are_not_frozen(tmp_path, kind):
    import peft

    job = tiny_vision.write_job(tmp_path, kind, lora={"rank": 2})
    tower = ["vision.freeze_tower=false"]
    run_layouts(tmp_path, job, {"language": [], "tower": tower, "merged": [*tower, "lora.merge=true"]})
    keys = {name: load_file(tmp_path / name / "model/adapter_model.safetensors") for name in ("language", "tower")}
    assert all(is_language(key) and ".lora_" in key for key in keys["language"])
    assert {is_in_tower(key) for key in keys["tower"].keys() - keys["language"].keys()} == {True}
    assert any(value.any() for key, value in keys["tower"].items() if is_in_tower(key) and "lora_B" in key)
    inputs = tiny_vision.document(tiny_vision.load_processor(tmp_path / "base"), tiny_vision.conversations()[1])
    base = tiny_vision.load(tmp_path / "base")
    before = base(**inputs).logits
    adapted = peft.PeftModel.from_pretrained(base, tmp_path / "tower/model")(**inputs)
    torch.testing.assert_close(
        adapted.logits, tiny_vision.load(tmp_path / "merged/model")(**inputs).logits, rtol=1e-4, atol=1e-4
    )
    assert not torch.allclose(adapted.logits, before, atol=1e-3)


def allowing_pixtral():
    return nullcontext(tiny_vision.allow_pixtral())


@pytest.mark.parametrize("kind", families(slow=["qwen3_vl"]))
@pytest.mark.parametrize("keys", [[], ["lora={}", "vision.freeze_tower=false", "engine.tensor.size=2"]])
def test_the_check_passes(tmp_path, kind, keys):
    job = tiny_vision.write_job(tmp_path, kind)
    passes(2, job, *keys, plants=[allowing_pixtral])


def test_settings_that_cannot_apply_are_refused(tmp_path):
    job = tiny_vision.write_job(tmp_path, "gemma3")
    text_model = f"model={tiny.save(tmp_path / 'text')}"
    cases = {
        "has no vision tower": [text_model, "vision.freeze_tower=false"],
        "line 1: .*": [text_model],
        "no layer of the projector": ["lora={}", "vision.freeze_projector=false"],
        "has no setting 'pixels'": ["vision.processor.pixels=3"],
    }
    [outcomes] = run_ranks(1, rank_runs, *([job, *keys] for keys in cases.values()))
    for expected, (code, _, err) in zip(cases, outcomes, strict=True):
        assert (code, err.count("\n"), expected.removesuffix(".*") in err) == (2, 1, True), err


@SLOW
def test_sequence_parallelism_is_refused_where_images_enter_between_blocks(tmp_path):
    job = tiny_vision.write_job(tmp_path, "qwen3_vl")
    [(code, _, err)], _ = run_ranks(2, rank_runs, [job, "engine.tensor.size=2", "engine.tensor.sequence_parallel=true"])
    assert (code, "adds image features between its blocks" in err) == (2, True), err


def test_the_processors_settings_apply_and_are_exported(tmp_path):
    job = tiny_vision.write_job(tmp_path, "qwen3_vl", vision={"processor": {"max_pixels": 128}}, max_steps=1)
    finish(1, [job])
    processors = [tiny_vision.load_processor(tmp_path / name) for name in ("out/model", "base")]
    small, large = (
        sum(tiny_vision.document(each, chat)["input_ids"].numel() for chat in tiny_vision.conversations())
        for each in processors
    )
    assert tiny.read_metrics(tmp_path / "out")[0]["tokens"] == small < large


@SLOW
def test_the_other_commands_take_a_job_with_images(tmp_path):
    held_out = tiny.write_lines(tmp_path / "held.jsonl", [{"messages": chat} for chat in tiny_vision.conversations()])
    keys = {"data": {"validation_file": held_out}, "eval": {"prompts": 2, "max_new_tokens": 3}}
    finish(2, [job := tiny_vision.write_job(tmp_path, "qwen3_5", **keys)])
    commands = (
        ["plan", job, "--devices", "4", "--gpu", "h100"],
        ["export", str(tmp_path / "out"), "--to", str(tmp_path / "again")],
        ["report", str(tmp_path / "out")],
    )
    plan, *_ = (run_ranks(1, command, *arguments)[0] for arguments in commands)
    assert "counts the vision tower's weights" in plan
    model, processor = tiny_vision.load(tmp_path / "out/model"), tiny_vision.load_processor(tmp_path / "again")
    torch.testing.assert_close(tiny_vision.load(tmp_path / "again").state_dict(), model.state_dict(), rtol=0, atol=0)
    last = tiny.read_metrics(tmp_path / "out")[-1]
    documents = [tiny_vision.document(processor, chat) for chat in tiny_vision.conversations()]
    assert last["validation_loss"] == pytest.approx(plain.mean_loss(model, documents).item(), rel=1e-5)


def command(*arguments):
    sys.argv = ["phalanx", *arguments]
    with redirect_stdout(out := io.StringIO()), redirect_stderr(out), pytest.raises(SystemExit) as ended:
        main()
    assert not ended.value.code, out.getvalue()
    return out.getvalue()


@SLOW
def test_a_job_resumes_in_a_moved_folder_but_not_with_another_image(tmp_path):
    (first := tmp_path / "first").mkdir()
    job = tiny_vision.write_job(first, "llava", max_steps=3, batch_size=2, data={"validation": 2})
    run(job, f"output_dir={tmp_path}/unbroken", ranks=1)
    run(job, first=[partial(before_call, "train_step", 1, signal.SIGTERM)], code=75, ranks=1)
    (second := tmp_path / "second").mkdir()
    for path in [*first.glob("*.png"), first / "pictures.jsonl"]:
        path.rename(second / path.name)
    moved = f"data.path={second}/pictures.jsonl"
    tiny_vision.picture(4).save(second / "0.png")
    assert "the data has changed" in run(job, moved, code=2, ranks=1).err
    tiny_vision.picture(0).save(second / "0.png")
    run(job, moved, ranks=1)
    assert results(first / "out") == results(tmp_path / "unbroken")
    assert json.loads((first / "out/model/config.json").read_text())["model_type"] == "llava"
