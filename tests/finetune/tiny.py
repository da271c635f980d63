"""Small models and tokenizers, built on the spot, and data to train them on."""

import json
from functools import cache

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

VOCABULARY = 320
CHATML = (
    "{% for m in messages %}<|open|>{{ m.role }}\n{{ m.content }}<|close|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|open|>assistant\n{% endif %}"
)
DROPOUT = {"resid_pdrop": 0.1, "embd_pdrop": 0.1, "attn_pdrop": 0.1}  # GPT-2's
WORDS = ["red", "green", "blue", "stone", "river", "the", "a", "runs", "sits", "under"]


@cache
def _vocabulary():
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<s>", "</s>", "<|open|>", "<|close|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator([" ".join(WORDS * 2), "user\nassistant\n"], trainer)
    return core.to_str()


def tokenizer(template=CHATML, adds="$A", **special):
    core = Tokenizer.from_str(_vocabulary())
    core.post_processor = processors.TemplateProcessing(single=adds, special_tokens=[("<s>", 0), ("</s>", 1)])
    special = {"bos_token": "<s>", "eos_token": "</s>", **special}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, **special)


def model(kind="llama", **changes):
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 128}
    if kind == "gpt2":
        sizes |= {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    else:
        sizes |= {"intermediate_size": 24, "num_key_value_heads": 2}
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(kind, **{**sizes, **tokens, "initializer_range": 0.2, **changes})
    torch.manual_seed(0)
    built = transformers.AutoModelForCausalLM.from_config(config)
    built.generation_config.eos_token_id = [1, 3]  # as a chat model, it stops at the template's end token too
    return built


def save(folder, kind="llama", template=CHATML, **changes):
    model(kind, **changes).save_pretrained(folder)
    tokenizer(template).save_pretrained(folder)
    return str(folder)


class Examples(list):
    """In place of a store's."""

    @property
    def lengths(self):
        return np.fromiter(map(len, self), int)


def exchanges(count):
    """Questions and answers of many lengths."""

    def words(start, length):
        return " ".join(WORDS[(start + 3 * index) % len(WORDS)] for index in range(length))

    return [(words(row, 1 + row % 3), words(row * 7, 1 + row * 5 % 13)) for row in range(count)]


def conversation(*contents):
    return [{"role": ("user", "assistant")[index % 2], "content": content} for index, content in enumerate(contents)]


def write_lines(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return str(path)


def write_job(folder, rows=12, data=(), **keys):
    """A job's file, with its model and data unless they are given."""
    chats = [{"messages": conversation(*pair)} for pair in exchanges(rows)]
    job = {
        "model": keys.pop("model", None) or save(folder / "base"),
        "data": {"path": write_lines(folder / "chats.jsonl", chats), "max_length": 64, **dict(data)},
        "output_dir": str(folder / "out"),
        **keys,
    }
    (folder / "job.yaml").write_text(json.dumps(job))
    return str(folder / "job.yaml")


def read_metrics(folder):
    return [json.loads(line, parse_constant=_refuse) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def _refuse(constant):
    raise ValueError(f"{constant} is not JSON")
