"""Images in a job's data: every public spelling gives the same sample, and a bad image is named before training."""

import base64
import csv
import io
import json
import os
import random
import struct
import zlib
from itertools import chain

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from finetune import tiny, tiny_vision
from finetune.tiny_vision import message
from PIL import Image

from phalanx.cli.preview import show_preview
from phalanx.errors import DataError
from phalanx.finetune.config import JobConfig
from phalanx.finetune.data.rows import read_rows
from phalanx.finetune.model.pretrained import open_source
from phalanx.finetune.planner.meta_model import MetaModel, open_config
from phalanx.finetune.tasks.sft.task import SFTTask
from phalanx.finetune.vision import files
from phalanx.finetune.vision.sources import reading_images
from phalanx.model.batch import PerSample, split_batch, without_samples

ANSWER = {"role": "assistant", "content": "blue"}


def encoded(image, format="PNG", **options):
    image.save(buffer := io.BytesIO(), format, **options)
    return buffer.getvalue()


PNG = encoded(tiny_vision.picture(1))
BASE64 = base64.b64encode(PNG).decode()


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    tiny_vision.save_processor(folder := tmp_path_factory.mktemp("model"), "qwen3_vl")
    return open_source(str(folder), False, SFTTask())


@pytest.fixture
def folder(tmp_path):
    for number in range(4):
        tiny_vision.picture(number).save(tmp_path / f"{number}.png")
    return tmp_path


def job_of(source, path, vision=(), **data):
    keys = {"model": source.name, "data": {"path": str(path), **data}, "vision": dict(vision), "output_dir": "out"}
    return JobConfig.from_mapping(keys)


def read(source, path, **keys):
    """Returns the task, the reader and the samples."""
    job = job_of(source, path, **keys)
    task = reading_images(source, job).task
    reader = task.build_reader(job.data, source.tokenizer, job.data.max_length or 512)
    return task, reader, list(reader.fit(read_rows(job.data, "train")))


def inputs_of(source, path, **keys):
    """Returns what the model gets for the file's one sample, with its labels."""
    task, _, [sample] = read(source, path, **keys)
    [batch] = split_batch(*task.collate([sample.pieces], packed=False, with_positions=False, round_within=None), None)
    tensors = {key: value for key, value in batch.inputs.items() if key != "use_cache"}
    return tensors | {"labels": batch.target["labels"].roll(1)}


def assert_reads_as(source, path, *question, more=(), **keys):
    chat = [message("user", *question), message("assistant", "blue"), *more]
    expected = tiny_vision.document(tiny_vision.load_processor(source.name), chat)
    del expected["attention_mask"]
    torch.testing.assert_close(inputs_of(source, path, **keys), expected, rtol=0, atol=0)


def asking(*content):
    return {"messages": [{"role": "user", "content": [*content, {"type": "text", "text": "red"}]}, ANSWER]}


def saying(text, **columns):
    return {"messages": [{"role": "user", "content": text}, ANSWER], **columns}


SPELLINGS = {
    "path": asking({"type": "image", "path": "1.png"}),
    "image": asking({"type": "image", "image": "./1.png"}),
    "untyped": asking({"image": "1.png"}),
    "url": asking({"type": "image", "url": "1.png"}),
    "openai": asking({"type": "image_url", "image_url": {"url": f"data:image/png;base64,{BASE64}", "detail": "low"}}),
    "responses": asking({"type": "input_image", "image_url": f"data:image/png;base64,{BASE64.rstrip('=')}"}),
    "anthropic": asking({"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": BASE64}}),
    "ollama": {"messages": [{"role": "user", "content": "red", "images": [BASE64]}, ANSWER]},
    "trl": asking({"type": "image", "text": None}) | {"images": ["1.png"]},
    "trl_with_text": saying("red", image="1.png"),
    "trl_completion": {"prompt": asking({"type": "image"})["messages"][:1], "completion": [ANSWER], "Image": " 1.png"},
    "llama_factory": saying("<image>red", images=["1.png"]),
    "llava": {
        "conversations": [{"from": "human", "value": "<image>\nred"}, {"from": "gpt", "value": "blue"}],
        "image": "1.png",
    },
    "alpaca": {"instruction": "<image>red", "output": "blue", "images": [{"bytes": None, "path": "1.png"}]},
    "prompt": {"prompt": "red", "completion": "blue", "images": ".\\1.png"},
}


@pytest.mark.parametrize("row", SPELLINGS.values(), ids=SPELLINGS)
def test_each_spelling_gives_what_the_processor_gives(source, folder, row):
    assert_reads_as(source, tiny.write_lines(folder / "a.jsonl", [row]), 1, "red")


def test_tables_hold_images_as_bytes_or_as_json(source, folder):
    row = saying("<image>red<image>", images=[{"bytes": PNG, "path": "gone.png"}, {"bytes": None, "path": "2.png"}])
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), folder / "a.parquet")
    assert_reads_as(source, folder / "a.parquet", 1, "red", 2)
    with open(folder / "a.csv", "w", newline="") as file:
        messages = json.dumps(asking({"type": "image", "index": 1}, {"type": "image", "index": 0})["messages"])
        csv.writer(file).writerows([["messages", "photos"], [messages, '["1.png", "2.png"]']])
    assert_reads_as(source, folder / "a.csv", 2, 1, "red", columns={"images": "photos"})


def test_a_hub_data_sets_images_stay_encoded(source, folder, monkeypatch):
    import datasets

    from phalanx.finetune.data import hub_data

    table = datasets.Dataset.from_list([saying("red", images=[tiny_vision.picture(1)])])
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: table)
    job = job_of(source, "someone/pictures")
    task = reading_images(source, job).task
    rows = read_rows(job.data, "train", hub_data.load_hub_data(job.data, "train", may_download=False))
    [sample] = task.build_reader(job.data, source.tokenizer, 512).fit(rows)
    [image] = task.images_of(sample.pieces[0])
    torch.testing.assert_close(image.tensors, task.processor.process(tiny_vision.picture(1)).tensors)


def test_a_relative_path_begins_at_the_file_or_the_named_folder(source, folder, monkeypatch):
    (folder / "data").mkdir()
    path = tiny.write_lines(folder / "data/a.jsonl", [saying("red", image="1.png")])
    assert_reads_as(source, path, 1, "red", vision={"image_folder": str(folder)})
    monkeypatch.chdir(folder)
    assert_reads_as(source, path, 1, "red")
    tiny_vision.picture(2).save(folder / "data/1.png")
    assert_reads_as(source, path, 2, "red")
    assert_reads_as(source, "data", 2, "red")
    tiny_vision.picture(3).save(folder / "caf\u00e9.png")
    assert_reads_as(source, tiny.write_lines(folder / "b.jsonl", [saying("red", image="cafe\u0301.png")]), 3, "red")
    tiny_vision.picture(3).save(spaced := folder / "a b.png")
    assert_reads_as(source, tiny.write_lines(folder / "b.jsonl", [saying("red", image=spaced.as_uri())]), 3, "red")


def test_an_image_is_read_as_a_viewer_shows_it():
    def pixels(content):
        return np.asarray(files.ImageFiles(".", None).open(content, "")[1])

    picture, exif = tiny_vision.picture(1), Image.Exif()
    exif[0x0112] = 6  # the camera was on its side
    assert np.array_equal(pixels(encoded(picture.transpose(Image.ROTATE_90), exif=exif)), picture)
    assert (pixels(encoded(Image.new("RGBA", (4, 4), (0, 0, 0, 0)))) == 255).all()
    assert (pixels(encoded(Image.fromarray(np.full((4, 4), 0x4000, np.uint16)))) == 0x40).all()
    assert (pixels(encoded(Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "TIFF")) == (255, 0, 0)).all()
    assert (pixels(encoded(Image.new("L", (4, 4), 7), "GIF")) == 7).all()


def with_size(width, height):
    """Returns a PNG whose header claims this size."""
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (None, "there is no image bad.png in .*vision.image_folder"),
        (b"", "bad.png is empty"),
        (PNG[:200], "bad.png is broken"),
        (encoded(tiny_vision.picture(3), "JPEG")[:-200], "bad.png is broken"),
        (b"<html>", "bad.png is broken, or in none of the formats"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "none of the formats"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (with_size(9000, 9000), "more pixels than the limit of 80,000,000"),
        (with_size(12000, 12000), "more pixels than the limit"),
        (with_size(100_000, 100_000), "more pixels than the limit"),
        (with_size(1, 5000), "1 x 5000, beyond the limit of 200"),
        (encoded(Image.new("F", (8, 8)), "TIFF"), "32-bit values"),
        (os.mkfifo, "bad.png is not a file"),
        (os.mkdir, "bad.png is not a file"),
        (lambda path: (path.touch(), os.truncate(path, 10**10)), "larger than the limit of 100 MB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_named_with_its_file_and_line(source, folder, content, complaint):
    if content is not None:
        content(folder / "bad.png") if callable(content) else (folder / "bad.png").write_bytes(content)
    path = tiny.write_lines(folder / "a.jsonl", [saying("red", image="1.png"), saying("red", image="bad.png")])
    with pytest.raises(DataError, match=f"a.jsonl, line 2: .*{complaint}"):
        read(source, path)


@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        (saying("red", image="https://example.invalid/1.png"), "is a URL, and none is fetched"),
        (asking({"type": "image_url", "image_url": {"url": "s3://bucket/1.png"}}), "is a URL, and none is fetched"),
        (saying("red", image="data:image/png;base64,@@"), "not valid base64"),
        (saying("<image><image>red", image="1.png"), "2 <image> placeholders, and its column of images has 1"),
        (asking({"type": "image"}), "1 image part without a path or bytes, and its column of images has 0"),
        (asking({"type": "image", "path": "1.png"}) | {"image": "2.png"}, "its column of images has 1"),
        (saying("red", image="1.png", images=["2.png"]), "both 'images' and 'image'"),
        (saying("red", image="1.png\0"), "there is no image"),
        (saying("red", images="['1.png']"), "json.dumps"),
        (saying("red", images=["1.png", None]), "should hold the paths or the bytes"),
        (saying("red", images=["1.png"] * 1001), "more images than the limit"),
        (saying("<|image_pad|>red"), "the model's token for an image, and has no image"),
        (saying("<|image_pad|>red", image="1.png"), "the model's own token"),
        ({"messages": [message("user", "a"), message("assistant", 1)]}, "a message by the assistant holds an image"),
        (asking({"type": "video", "path": "1.mp4"}), "not one of type 'video'"),
    ],
)
def test_a_sample_whose_images_are_in_doubt_is_refused(source, folder, row, complaint):
    with pytest.raises(DataError, match=f"a.jsonl, line 1: .*{complaint}"):
        read(source, tiny.write_lines(folder / "a.jsonl", [row]))


def test_a_template_that_leaves_out_images_is_refused(source, folder, monkeypatch):
    template = source.tokenizer.chat_template.replace("<|image_pad|>", "")
    monkeypatch.setattr(source.tokenizer, "chat_template", template)
    with pytest.raises(DataError, match=r"line 1: the chat template .* leaves out an image"):
        read(source, tiny.write_lines(folder / "a.jsonl", [saying("red", image="1.png")]))


def test_a_placeholder_without_an_image_gets_a_warning(source, folder):
    _, _, samples = read(source, tiny.write_lines(folder / "a.jsonl", [saying("<image>red", images=[]), saying("a")]))
    assert [sample.fates for sample in samples] == [["kept with <image> as text, for having no image"], []]


def test_a_column_that_may_hold_images_gets_a_warning(source, folder):
    path = tiny.write_lines(folder / "a.jsonl", [saying("red", image_path="1.png")])
    assert read(source, path)[1].remarks("")[-1].endswith("set data.columns.images=image_path")
    assert len(read(source, path, columns={"images": "image_path"})[1].remarks("")) == 1


def test_workers_decode_as_one_process_does_and_name_a_bad_image(source, folder):
    rows = [saying("red", image=f"{number % 4}.png") for number in range(100)]
    _, reader, expected = read(source, path := tiny.write_lines(folder / "a.jsonl", rows))
    found = list(reader.fit(read_rows(reader.data, "train"), workers=2))
    assert [(each.pieces[0].ids.tolist(), each.pieces[0].attachment) for each in found] == [
        (each.pieces[0].ids.tolist(), each.pieces[0].attachment) for each in expected
    ]
    tiny.write_lines(folder / "a.jsonl", [*rows, saying("red", image="gone.png")])
    with pytest.raises(DataError, match=f"{path}, line 101: there is no image gone.png"):
        list(reader.fit(read_rows(reader.data, "train"), workers=2))


def test_a_sample_keeps_only_the_place_of_its_image_and_notices_a_change(source, folder):
    task, reader, [sample] = read(source, tiny.write_lines(folder / "a.jsonl", [saying("red", image="1.png")]))
    assert len(sample.pieces[0].attachment) < 50 and reader.is_current(sample.pieces)
    tiny_vision.picture(5).save(folder / "1.png")
    assert not reader.is_current(sample.pieces)
    with pytest.raises(DataError, match=r"1\.png has changed"):
        task.images_of(sample.pieces[0])


@pytest.mark.parametrize("seed", range(4))
def test_no_cut_parts_an_image_and_no_image_token_is_trained(source, folder, seed):
    draw, rows = random.Random(seed), []
    for _ in range(12):
        turns = [[draw.choice([draw.randrange(4), "red "]) for _ in range(draw.randint(1, 3))] for _ in range(3)]
        rows.append({"messages": [m for parts in turns for m in (message("user", *parts), message("assistant", "a"))]})
    path, length = tiny.write_lines(folder / "a.jsonl", rows), draw.randint(30, 70)
    task, _, samples = read(source, path, max_length=length, train_on_prompt=seed % 2 == 1)
    pieces = [piece for sample in samples for piece in sample.pieces]
    assert any("cut" in fate for sample in samples for fate in sample.fates)
    for piece in pieces:
        is_image = piece.ids == source.config.image_token_id
        assert len(piece) <= length and not piece.trained[is_image].any()
        assert sum(len(image.ids) for image in task.images_of(piece)) == is_image.sum()


def test_the_preview_counts_an_images_tokens(source, folder, capsys):
    show_preview(job_of(source, tiny.write_lines(folder / "a.jsonl", [saying("red", image="3.png")])))
    out = capsys.readouterr().out
    assert "context | <|vision_start|><|image_pad|> (12 times)<|vision_end|>red<|close|>" in out
    assert "trained > blue<|close|>" in out


def test_a_plan_has_the_tower_and_freezes_it(source, folder):
    job = job_of(source, tiny.write_lines(folder / "a.jsonl", [saying("a"), saying("red", image="3.png")]))
    model = MetaModel(job, open_config(job), has_bf16=False).model
    trained = {name.split(".")[2] for name, p in model.named_parameters() if p.requires_grad and ".visual." in name}
    assert trained == {"merger", "deepstack_merger_list"}


def test_inputs_that_are_kept_by_sample_are_joined_for_each_micro_batch():
    patches = PerSample([[1, 2], [], [], [], [3]], lambda some: {"patches": [*chain(*some)]} if any(some) else {})
    inputs = {"ids": torch.arange(5), "images": patches}
    batches = split_batch(inputs, None, 2)
    assert [batch.inputs.get("patches") for batch in batches] == [[1, 2], None, [3]]
    assert split_batch(inputs, None, None)[0].inputs.keys() == {"ids", "patches"}
    assert split_batch(without_samples(inputs, 5), None, 2) == []
