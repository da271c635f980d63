"""Small vision-language models with their processors, generated images, and what plain transformers makes of them."""

import json
import re
import sys
from importlib import import_module

import numpy as np
import torch
import transformers
from finetune import jobs, plain, tiny
from PIL import Image

from phalanx.finetune.vision import processor as processing
from phalanx.parallel.zero import units
from support.ranks import run_ranks

LR = 0.02
SIZES = [(16, 16), (24, 16), (16, 32), (32, 24)]
_HARMLESS = r"(warning: (tensor.plan splits only|the model used its parameters in a new order).*\n)*"
_TEXT = {
    **{"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "head_dim": 8, "initializer_range": 0.2},
    **{"num_attention_heads": 2, "num_key_value_heads": 2, "bos_token_id": 0, "eos_token_id": 3, "pad_token_id": 1},
    "max_position_embeddings": 512,
}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
_SQUARE = _VISION | {"image_size": 16, "patch_size": 4}
_WINDOWED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 6}
_MROPE = {"rope_type": "default", "rope_theta": 10.0, "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
_DELTA_NET = {
    **{"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 4, "linear_value_head_dim": 4},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 2},
}
_QWEN_VISION = {
    **{"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 16},
    **{"patch_size": 4, "num_position_embeddings": 16},
}
_QWEN = {
    "tokens": {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
    | {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"},
    "written": "<|vision_start|><|image_pad|><|vision_end|>",
    "processor": ("Qwen3VLProcessor", {}),
    "images": ("Qwen2VLImageProcessor", {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 768}}),
}
_GEMMA_TOKENS = {"image_token": "<soft>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
_TILES = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
_IDEFICS = {
    "tokens": {"image_token": "<image>", "fake_image_token": "<fake_token_around_image>"}
    | {"global_image_token": "<global-img>", "end_of_utterance_token": "<end_of_utterance>"}
    | {f"tile{row}{column}_token": f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)},
    "text": {"model_type": "llama"},
    "vision": _SQUARE,
    "config": {"scale_factor": 2, "pad_token_id": 1},
    "only_parts": True,
}
FAMILIES = {
    "qwen3_5": _QWEN | {"text": _DELTA_NET | {"rope_parameters": _MROPE}, "vision": _QWEN_VISION},
    "qwen3_vl": _QWEN
    | {"text": {"rope_parameters": _MROPE}, "vision": _QWEN_VISION | {"deepstack_visual_indexes": [0, 1]}},
    "gemma3": {
        "tokens": _GEMMA_TOKENS,
        "written": "<boi>",
        "processor": ("Gemma3Processor", {"image_seq_length": 4}),
        "images": ("Gemma3ImageProcessor", {"size": {"height": 16, "width": 16}}),
        "text": _WINDOWED,
        "vision": _SQUARE | {"vision_use_head": False},
        "config": {"mm_tokens_per_image": 4},
    },
    "gemma4": {
        "tokens": _GEMMA_TOKENS
        | {"video_token": "<|video|>", "audio_token": "<a>", "boa_token": "<boa>", "eoa_token": "<eoa>"},
        "processor": ("Gemma4Processor", {}),
        "images": ("Gemma4ImageProcessor", {"patch_size": 2, "pooling_kernel_size": 2, "max_soft_tokens": 70}),
        "text": _WINDOWED
        | {"use_bidirectional_attention": "vision", "global_head_dim": 8}
        # With 4, its norms make even plain transformers differ by 1e-4 between fp32 and fp64.
        | {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": 400},
        "vision": _VISION
        | {"num_key_value_heads": 2, "head_dim": 8, "patch_size": 2, "pooling_kernel_size": 2}
        | {"position_embedding_size": 64, "use_clipped_linears": True, "standardize": True},
    },
    "mistral3": {
        "tokens": {"image_token": "[IMG]", "image_break_token": "[IMG_BREAK]", "image_end_token": "[IMG_END]"},
        "processor": ("PixtralProcessor", {"patch_size": 4, "spatial_merge_size": 2}),
        "images": ("PixtralImageProcessor", {"size": {"longest_edge": 32}, "patch_size": {"height": 4, "width": 4}}),
        "text": {"model_type": "mistral", "sliding_window": None},
        "vision": _SQUARE | {"model_type": "pixtral", "image_size": 32, "head_dim": 8},
    },
    "llava": {
        "tokens": {"image_token": "<image>"},
        "written": "<image>\n",
        "processor": (
            "LlavaProcessor",
            {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1},
        ),
        "images": ("CLIPImageProcessor", {"size": {"shortest_edge": 16}, "crop_size": {"height": 16, "width": 16}}),
        "text": {"model_type": "llama"},
        "vision": _SQUARE | {"model_type": "clip_vision_model", "patch_size": 8},
        "only_parts": True,
    },
    "idefics3": _IDEFICS
    | {"processor": ("Idefics3Processor", {"image_seq_len": 4}), "images": ("Idefics3ImageProcessor", _TILES)},
    "smolvlm": _IDEFICS
    | {"processor": ("SmolVLMProcessor", {"image_seq_len": 4}), "images": ("SmolVLMImageProcessor", _TILES)},
}


def _template(family):
    """ChatML. Like LLaVA's own, a template with `only_parts` writes nothing of a content that is a string."""
    written = json.dumps(family.get("written", family["tokens"]["image_token"]))
    parts = (
        "{% for part in m.content %}{% if part.type == 'image' %}{{ " + written + " }}"
        "{% elif part.type == 'text' %}{{ part.text }}{% endif %}{% endfor %}"
    )
    if not family.get("only_parts"):
        parts = "{% if m.content is string %}{{ m.content }}{% else %}" + parts + "{% endif %}"
    return tiny.CHATML.replace("\n{{ m.content }}", '{{ "\\n" }}' + parts)


def save_processor(folder, kind):
    """Writes the files as the hub's older models have them, and returns the model's config."""
    family = FAMILIES[kind]
    template = None if family.get("only_parts") else _template(family)
    tokenizer = tiny.tokenizer(template, pad_token="</s>", extra_special_tokens=family["tokens"])
    tokenizer.save_pretrained(folder)
    (processor, settings), (images, image_settings) = family["processor"], family["images"]
    files = {
        "processor_config.json": {"processor_class": processor, **settings},
        "preprocessor_config.json": {"image_processor_type": images, **image_settings},
        "chat_template.json": {"chat_template": _template(family)},
    }
    for name, values in files.items():
        (folder / name).write_text(json.dumps(values))
    config = transformers.AutoConfig.for_model(
        kind,
        text_config=_TEXT | {"vocab_size": len(tokenizer) + len(tokenizer) % 2} | family["text"],
        vision_config=dict(family["vision"]),
        image_token_id=tokenizer.image_token_id,
        **family.get("config", {}),
    )
    config.save_pretrained(folder)
    return config


def save(folder, kind):
    config = save_processor(folder, kind)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for parameter in model.parameters():  # some projectors start at zero, or so small that no image would matter
        if parameter.dim() > 1:
            torch.nn.init.normal_(parameter, std=0.2)
    model.generation_config.eos_token_id = [1, 3]
    model.save_pretrained(folder)
    return str(folder)


def load(folder):
    model, report = transformers.AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def allow_pixtral():
    """Pixtral's processor needs torchvision only to import a function, which its module for Pillow has too."""
    if not transformers.utils.is_torchvision_available():
        package = "transformers.models.pixtral"
        sys.modules[f"{package}.image_processing_pixtral"] = import_module(f"{package}.image_processing_pil_pixtral")
        for library in (transformers, processing.transformers):  # it replaces itself in sys.modules when first used
            library.PixtralProcessor = import_module(f"{package}.processing_pixtral").PixtralProcessor


def rank_runs(*arguments):
    allow_pixtral()
    units.UNIT_ELEMENTS = 1000  # or the whole model would be one unit, which hides a wrong order of collectives
    return jobs.rank_runs(*arguments)


def finish(ranks, *arguments, run=run_ranks):
    """Runs the jobs, and returns what each printed."""
    first, *_ = run(ranks, rank_runs, *arguments)
    for job, (code, _, err) in zip(arguments, first, strict=True):
        assert code == 0 and re.fullmatch(_HARMLESS, err), (job, err)
    return [out for _, out, _ in first]


def load_processor(folder):
    """Loads a processor through its own class. Its video processor would need torchvision."""
    allow_pixtral()
    settings, _ = transformers.ProcessorMixin.get_processor_dict(folder)
    own = getattr(transformers, settings["processor_class"].replace("SmolVLM", "Idefics3"))
    if set(own.get_attributes()) == {"image_processor", "tokenizer"}:
        return own.from_pretrained(folder)

    class WithoutVideo(own):
        def check_argument_for_proper_class(self, *_):
            pass

    parts = {"image_processor": transformers.AutoImageProcessor, "tokenizer": transformers.AutoTokenizer}
    loaded = {name: auto.from_pretrained(folder) for name, auto in parts.items()}
    return WithoutVideo.from_dict(settings | dict.fromkeys(own.get_attributes()) | loaded)


def picture(number):
    width, height = SIZES[number % len(SIZES)]
    return Image.fromarray(np.random.default_rng(number).integers(0, 256, (height, width, 3), np.uint8))


def message(role, *parts):
    """A number among the parts is that picture."""
    content = [
        {"type": "image", "path": f"{p}.png"} if isinstance(p, int) else {"type": "text", "text": p} for p in parts
    ]
    return {"role": role, "content": content}


def conversations():
    """Four with images, and then four without, so that the second of two ranks has none."""
    questions = [[0, "red"], ["the", 1, "a stone", 2], [3], [4, "sits"], *([each] for each, _ in tiny.exchanges(4))]
    answers = [answer for _, answer in tiny.exchanges(8)]
    chats = [
        [message("user", *parts), message("assistant", each)] for parts, each in zip(questions, answers, strict=True)
    ]
    chats[3] += [message("user", "and", 5), message("assistant", "blue river")]
    return chats


def write_job(folder, kind, chats=None, data=(), **keys):
    for number in range(6):
        picture(number).save(folder / f"{number}.png")
    rows = [{"messages": chat} for chat in chats or conversations()]
    data = {"path": tiny.write_lines(folder / "pictures.jsonl", rows), "shuffle": False, **dict(data)}
    usual = {"max_steps": 2, "optimizer": {"name": "sgd", "lr": LR}, "schedule": {"warmup_steps": 0}}
    engine = {"precision": "fp32", "clip_grad_norm": None}
    data = {"max_length": 200 if kind == "gemma4" else 112} | data
    return tiny.write_job(folder, model=save(folder / "base", kind), data=data, **usual | {"engine": engine} | keys)


def document(processor, chat):
    """Returns what the processor makes of a conversation, with labels for its answers."""

    def encode(messages, answer=""):
        text = processor.tokenizer.apply_chat_template(
            messages, chat_template=processor.chat_template, add_generation_prompt=True, tokenize=False
        )
        parts = [part for each in messages for part in each["content"] if part["type"] == "image"]
        images = [picture(int(part["path"].removesuffix(".png"))) for part in parts]
        return processor(text=[text + answer], images=[images] if images else None, return_tensors="pt")

    spans = []
    for index in range(1, len(chat), 2):
        inputs = encode(chat[:index], chat[index]["content"][0]["text"] + "<|close|>")
        spans.append(slice(encode(chat[:index])["input_ids"].shape[1], inputs["input_ids"].shape[1]))
    labels = torch.full_like(inputs["input_ids"], -100)
    for span in spans:
        labels[:, span] = inputs["input_ids"][:, span]
    return {**inputs, "labels": labels}


def train(base, is_trained=lambda name: True, chats=None):
    """Takes a job's two steps one document at a time. Returns the model, and each step's loss and gradient norm."""
    model, processor = load(base), load_processor(base)
    documents = [document(processor, chat) for chat in chats or conversations()]
    trained = [parameter for name, parameter in model.named_parameters() if is_trained(name)]
    optimizer, steps = torch.optim.SGD(trained, lr=LR), []
    for _ in range(2):
        model.zero_grad()
        (loss := plain.mean_loss(model, documents)).backward()
        steps += [loss.item(), torch.nn.utils.clip_grad_norm_(trained, torch.inf).item()]
        optimizer.step()
    return model, steps
