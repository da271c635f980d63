"""Trainers as scripts build them, each on a tiny saved model, and their results in stock Trainer and on the engine."""

import importlib
import math
import os
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import datasets
import numpy as np
import torch
import torch.distributed as dist
import transformers
from datasets import Dataset
from finetune import tiny
from peft import LoraConfig
from torch.nn import functional

import simulated_cuda
from support.ranks import run_ranks

SAMPLES, HELD_OUT = 19, 7  # in global batches of 6, the last holds one sample
GLOBAL_BATCH = 6
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
TIMES = ("runtime", "per_second", "time", "total_flos")


def save_models(folder):
    torch.manual_seed(0)
    tiny.save(folder / "llama")
    tiny.save(folder / "gpt2", "gpt2")
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "initializer_range": 0.2}
    transformers.BertModel(transformers.BertConfig(vocab_size=320, **SIZES, **no_dropout)).save_pretrained(
        folder / "bert"
    )
    config = transformers.ViTConfig(image_size=16, patch_size=8, num_labels=3, **SIZES, **no_dropout)
    transformers.ViTForImageClassification(config).save_pretrained(folder / "vit")
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0}
    config = transformers.T5Config(vocab_size=320, decoder_start_token_id=0, **sizes)
    transformers.T5ForConditionalGeneration(config).save_pretrained(folder / "t5")
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4, 8], depths=[1, 1], num_labels=3)
    transformers.ResNetForImageClassification(config).save_pretrained(folder / "resnet")
    return folder


def tokenizer():
    return tiny.tokenizer(pad_token="<s>")


def texts(count, start=0):
    return tiny.exchanges(start + count)[start:]


def both_splits(row):
    """Returns the training and evaluation sets of `row(number, question, answer)`."""
    splits = {"train_dataset": texts(SAMPLES), "eval_dataset": texts(HELD_OUT, SAMPLES)}
    return {key: Dataset.from_list([row(n, *pair) for n, pair in enumerate(pairs)]) for key, pairs in splits.items()}


def tokens(text):
    return tokenizer()(text)["input_ids"]


def accuracy(prediction):
    logits = prediction.predictions[0] if isinstance(prediction.predictions, tuple) else prediction.predictions
    labels = prediction.label_ids
    return {"accuracy": float((logits.argmax(-1) == labels)[labels != -100].mean()), "counted": len(labels)}


@dataclass
class Build:
    """What a script has at hand. `wrap` is `with_engine`, or nothing."""

    models: Path
    arguments: dict
    wrap: object = field(default=lambda trainer_class: trainer_class)

    def trainer(self, kind, options=transformers.TrainingArguments, extra=(), **parts):
        return self.wrap(kind)(args=options(**{**dict(extra), **self.arguments}), **parts)


def language_model(build, name="llama", kind=transformers.Trainer, **parts):
    data = both_splits(lambda _, q, a: {"input_ids": tokens(q + a), "labels": [-100] * 2 + tokens(q + a)[2:]})
    model = transformers.AutoModelForCausalLM.from_pretrained(build.models / name)
    collator = transformers.DataCollatorForSeq2Seq(tokenizer())
    return build.trainer(kind, **{"model": model, "data_collator": collator, **data, **parts})


def classifier(build, kind=transformers.Trainer, **parts):
    data = both_splits(lambda n, _, answer: {"input_ids": tokens(answer), "label": n * n % 3})
    model = transformers.AutoModelForSequenceClassification.from_pretrained(build.models / "bert", num_labels=3)
    return build.trainer(kind, model=model, processing_class=tokenizer(), compute_metrics=accuracy, **data, **parts)


def tagger(build):
    data = both_splits(lambda _, q, a: {"input_ids": tokens(a), "labels": [token % 3 for token in tokens(a)]})
    model = transformers.AutoModelForTokenClassification.from_pretrained(build.models / "bert", num_labels=3)
    collator = transformers.DataCollatorForTokenClassification(tokenizer())
    return build.trainer(transformers.Trainer, model=model, data_collator=collator, compute_metrics=accuracy, **data)


def own_loss(build):
    """A subclass whose loss has class weights, a sum, and a penalty on the weights."""

    class Weighted(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            labels = inputs.pop("labels")
            outputs = model(**inputs)
            loss = functional.cross_entropy(outputs.logits, labels, weight=labels.new_tensor([1, 2, 5]).float())
            loss = loss + 0.01 * outputs.logits.square().sum() + 0.1 * model.classifier.weight.square().sum()
            return (loss, outputs) if return_outputs else loss

    return classifier(build, Weighted)


def seq2seq(build):
    def generated(prediction):
        kept = np.where(prediction.predictions > 0, prediction.predictions, 0)
        return {"checksum": float((kept.sum(1) * np.arange(1, len(kept) + 1)).sum())}

    return build.trainer(
        transformers.Seq2SeqTrainer,
        transformers.Seq2SeqTrainingArguments,
        {"predict_with_generate": True, "generation_max_length": 4},
        model=transformers.AutoModelForSeq2SeqLM.from_pretrained(build.models / "t5"),
        data_collator=transformers.DataCollatorForSeq2Seq(tokenizer()),
        compute_metrics=generated,
        **both_splits(lambda _, question, answer: {"input_ids": tokens(question), "labels": tokens(answer)}),
    )


def vision(build, name="vit", side=16):
    def row(number, *_):
        pixels = torch.randn(3, side, side, generator=torch.Generator().manual_seed(number))
        return {"pixel_values": pixels.tolist(), "label": number % 3}

    model = transformers.AutoModelForImageClassification.from_pretrained(build.models / name)
    return build.trainer(transformers.Trainer, model=model, compute_metrics=accuracy, **both_splits(row))


def on_disk(rows, folder):
    if dist.get_rank() == 0:
        rows.save_to_disk(folder)
    dist.barrier()
    return Dataset.load_from_disk(folder)


def of_trl(name, row, extra=(), **parts):
    def build_trainer(build, lora=False):
        import trl

        task = "SEQ_CLS" if name == "Reward" else "CAUSAL_LM"
        adapter = LoraConfig(r=2, target_modules="all-linear", task_type=task) if lora else None
        kind, options = getattr(trl, f"{name}Trainer"), getattr(trl, f"{name}Config")
        given = {"model": str(build.models / "llama"), "processing_class": tokenizer(), "peft_config": adapter}
        data = both_splits(row)
        if "precompute_ref_log_probs" in extra:  # TRL's ranks share the results through the data set's folder
            data = {key: on_disk(rows, Path(build.arguments["output_dir"], key)) for key, rows in data.items()}
        return build.trainer(kind, options, extra, **given, **data, **parts)

    return build_trainer


def pair(_, question, answer):
    return {"prompt": question, "chosen": f" {answer}", "rejected": f" {question} stone"}


sft = of_trl("SFT", lambda _, question, answer: {"prompt": question, "completion": f" {answer}"})
dpo = of_trl("DPO", pair)
kto = of_trl("KTO", lambda n, question, answer: {"prompt": question, "completion": f" {answer}", "label": n % 3 > 0})
reward = of_trl("Reward", pair)

CASES = {
    "language model": language_model,
    "gpt2": lambda build: language_model(build, "gpt2"),
    "classifier": classifier,
    "tagger": tagger,
    "own loss": own_loss,
    "seq2seq": seq2seq,
    "vit": vision,
    "resnet": lambda build: vision(build, "resnet", 32),  # over fewer pixels, BatchNorm magnifies fp32's rounding
    "sft": sft,
    "dpo": dpo,
    "kto": kto,
    "reward": reward,
    "sft with lora": lambda build: sft(build, lora=True),
    "dpo with lora": lambda build: dpo(build, lora=True),
    "kto with lora": lambda build: kto(build, lora=True),
    "reward with lora": lambda build: reward(build, lora=True),
    "packed sft": of_trl("SFT", lambda _, q, a: {"text": f"{q} {a}"}, {"packing": True, "max_length": 24}),
    "precomputed dpo": of_trl("DPO", pair, {"precompute_ref_log_probs": True}),
}


def arguments(output, shares=1, on_gpu=False, **changes):
    """SGD shows a wrong scale of the gradient, which Adam would hide."""
    return {
        "output_dir": str(output),
        "per_device_train_batch_size": GLOBAL_BATCH // shares,
        "per_device_eval_batch_size": GLOBAL_BATCH // shares,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": 2,
        "optim": "sgd",
        "learning_rate": 0.1,
        "max_grad_norm": 4.0,
        "logging_steps": 1,
        "eval_strategy": "epoch",
        "save_strategy": "no",
        "use_cpu": not on_gpu,
        "bf16": False,
        "disable_tqdm": True,
        "report_to": "none",
        **changes,
    }


def shares_of(config):
    return dist.get_world_size() // math.prod(
        config.get(k, {}).get("size", 1) for k in ("tensor", "context", "pipeline")
    )


def start(models, output, config, on_gpu=False, **changes):
    """Returns a `Build` for stock Trainer if `config` is None, and else for the engine."""
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", RANK=str(dist.get_rank()), WORLD_SIZE=str(dist.get_world_size()))
    datasets.disable_progress_bars()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    transformers.set_seed(1)
    if on_gpu and simulated_cuda.is_active():  # it cannot run TRL's Triton kernels, so TRL takes its torch operations
        importlib.import_module("trl.kernels.chunked_logprob")._use_triton = lambda _: False
    if config is None:
        for name in ("LOCAL_RANK", "LOCAL_WORLD_SIZE", "RANK", "WORLD_SIZE"):
            os.environ.pop(name, None)
        return Build(models, arguments(output, 1, **changes))
    from phalanx.integrations.transformers import with_engine

    return Build(
        models, arguments(output, shares_of(config), on_gpu, **changes), lambda kind: with_engine(kind, config)
    )


def outcome(trainer):
    logs = [{k: v for k, v in entry.items() if not k.endswith(TIMES)} for entry in trainer.state.log_history]
    for entry in logs if getattr(trainer.args, "packing", False) else ():  # TRL counts each rank's padding too
        entry.pop("num_tokens", None), entry.pop("eval_num_tokens", None)
    for entry in logs[:1]:  # the policy still equals its reference, so the last bits decide each comparison
        entry.pop("rewards/accuracies", None)
    weights = {name: value.detach().cpu().clone() for name, value in trainer.model.state_dict().items()}
    return SimpleNamespace(logs=logs, weights=weights)


def train_all(models, output, runs, on_gpu=False):
    """Trains each (case, config), and returns the outcomes."""
    outcomes = []
    for number, (case, config) in enumerate(runs):
        trainer = CASES[case](start(models, output / str(number), config, on_gpu))
        trainer.train()
        outcomes.append(outcome(trainer))
    return outcomes


def in_one_process(function, *args, **kwargs):
    return run_ranks(1, function, *args, **kwargs)[0]


def assert_same_outcome(actual, expected, what="", logged=None):
    """`logged` limits the keys of the logs that are compared."""
    close = {"rtol": 1e-5, "atol": 1e-5}
    torch.testing.assert_close(actual.weights, expected.weights, **close, msg=lambda text: f"{what}: {text}")
    assert len(actual.logs) == len(expected.logs), what
    for ours, theirs in zip(actual.logs, expected.logs, strict=True):
        keys = [key for key in theirs if logged is None or key in logged]
        ours, theirs = ({key: float(entry[key]) for key in keys} for entry in (ours, theirs))
        torch.testing.assert_close(ours, theirs, **close, equal_nan=True, msg=lambda text: f"{what}: {text}")
