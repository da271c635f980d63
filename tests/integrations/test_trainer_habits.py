"""What scripts do around a trainer: other data, other losses, their own use of the model, and mistaken settings."""

import os
import random
import signal
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from datasets import Dataset
from torch.utils.data import DataLoader, DistributedSampler
from trainer_cases import (
    HELD_OUT,
    SAMPLES,
    assert_same_outcome,
    classifier,
    in_one_process,
    language_model,
    outcome,
    save_models,
    sft,
    start,
    texts,
    tokenizer,
)

import phalanx
from phalanx.config import Config
from phalanx.integrations.deferred import DeferredParameter
from phalanx.integrations.loader import SharedLoader
from phalanx.integrations.ranks import DataLayout, loop_ranks
from phalanx.integrations.transformers import load_in_shards, with_engine
from support.gpus import on_gpus
from support.pretrained import PeakBytes
from support.ranks import run_ranks

ZERO_3 = {"zero": {"stage": 3}}
DEEPSPEED = {
    "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}, "reduce_bucket_size": "auto"},
    "fp16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW", "params": dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto")},
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": dict.fromkeys(["warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"], "auto"),
    },
    **dict.fromkeys(["train_batch_size", "gradient_accumulation_steps", "gradient_clipping"], "auto"),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return save_models(tmp_path_factory.mktemp("models"))


def with_a_stream(build):
    trainer = language_model(build)
    trainer.train_dataset = trainer.train_dataset.to_iterable_dataset().shuffle(seed=3, buffer_size=5)
    trainer.eval_dataset = trainer.eval_dataset.to_iterable_dataset()
    trainer.args.max_steps = 3
    trainer.train()
    return trainer


def with_a_loader_of_its_own(build):
    class Own(transformers.Trainer):
        def get_train_dataloader(self):
            sampler = DistributedSampler(
                self.train_dataset, self.args.world_size, self.args.process_index, shuffle=False
            )
            return DataLoader(
                self.train_dataset, self._train_batch_size, sampler=sampler, collate_fn=self.data_collator
            )

    trainer = language_model(build, kind=Own)
    trainer.train()
    return trainer


def in_several_stages(build):
    """Evaluates first, trains twice with one optimizer, and gives the model to another trainer."""
    build.arguments |= {"optim": "adamw_torch", "learning_rate": 1e-3, "adam_epsilon": 1e-3, "num_train_epochs": 1}
    with load_in_shards():
        trainer = language_model(build)
    before = trainer.evaluate()["eval_loss"]
    trainer.model.model.norm.weight.requires_grad_(False)
    trainer.train()
    trainer.train()
    second = language_model(build, model=trainer.model)
    second.train()
    second.state.log_history.append(
        {"before": before, "predicted": len(second.predict(second.eval_dataset).predictions)}
    )
    return second


def with_many_arguments(build):
    build.arguments |= {"gradient_checkpointing": True, "label_smoothing_factor": 0.1, "dataloader_drop_last": True}
    build.arguments |= {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": {"patience": 0}}
    build.arguments |= {"greater_is_better": True, "eval_on_start": True, "dataloader_num_workers": 1}
    build.arguments["dataloader_multiprocessing_context"] = "fork"
    trainer = language_model(build)
    trainer.train()
    return trainer


def with_deepspeeds_json(build, is_stock):
    from phalanx.compat.deepspeed.optimizers import WarmupDecayLR

    build.arguments |= {"learning_rate": 1e-3, "adam_epsilon": 1e-3, "weight_decay": 0.5, "warmup_steps": 2}
    trainer = language_model(build)
    if is_stock:
        trainer.optimizer = torch.optim.AdamW(trainer.model.parameters(), 1e-3, eps=1e-3, weight_decay=0.5)
        trainer.lr_scheduler = WarmupDecayLR(trainer.optimizer, 4, 0.0, 1e-3, warmup_num_steps=2)
    trainer.train()
    return trainer


def run_habits(models, output, is_stock):
    habits = [with_a_stream, with_a_loader_of_its_own, in_several_stages, with_many_arguments]
    outcomes = {each.__name__: outcome(each(start(models, output, None if is_stock else ZERO_3))) for each in habits}
    build = start(models, output, None if is_stock else DEEPSPEED)
    return outcomes | {"deepspeed": outcome(with_deepspeeds_json(build, is_stock))}


def test_habits_of_scripts_equal_one_process(models, tmp_path):
    stock = in_one_process(run_habits, models, tmp_path, True)
    for name, ours in run_ranks(2, run_habits, models, tmp_path, False)[0].items():
        assert_same_outcome(ours, stock[name], name)


def train_in_16_bits(models, output):
    losses = {}
    for precision in ("fp32", "bf16", "fp16"):
        config = ZERO_3 | {"precision": precision, "loss_scale": {"initial": 2.0**20, "hysteresis": 1}}
        trainer = sft(start(models, output, config, bf16=precision == "bf16", num_train_epochs=4))
        trainer.train()
        losses[precision] = [
            (e["loss"], e["learning_rate"], e["grad_norm"]) for e in outcome(trainer).logs if "loss" in e
        ]
    return losses


@pytest.mark.slow
def test_mixed_precision_follows_fp32_and_an_overflow_stops_the_schedule(models, tmp_path):
    logs = {name: torch.tensor(rows) for name, rows in run_ranks(2, train_in_16_bits, models, tmp_path)[0].items()}
    torch.testing.assert_close(logs["bf16"][:, 0], logs["fp32"][:, 0], rtol=0.02, atol=0)
    _, rates, norms = logs["fp16"].T
    assert not norms[0].isfinite() and norms[-1].isfinite()
    assert torch.equal(rates.diff() < 0, norms[:-1].isfinite())


def count_samples_seen(models, output):
    trainer, seen = classifier(start(models, output, ZERO_3)), Counter()
    trainer.model.register_forward_pre_hook(
        lambda model, _, inputs: seen.update({model.training: len(inputs["input_ids"])}), with_kwargs=True
    )
    trainer.train()
    return seen


def deal_out_random_batches():
    ranks, draw = loop_ranks(60), random.Random(0)
    layout = DataLayout.of(Config(), ranks)
    for _ in range(40):
        count, size, drops, skipped = draw.randint(1, 30), draw.randint(1, 4), draw.random() < 0.3, draw.randint(0, 2)
        torch.manual_seed(ranks.rank)  # only rank 0's order counts
        loader = SharedLoader(DataLoader(range(count), size, True, drop_last=drops), ranks, layout, batches=layout.size)
        own = [batch.tolist()[: share.own] for share, batch in loader.shares(skipped)]
        torch.manual_seed(0)
        alone = [batch.tolist() for batch in DataLoader(range(count), size * layout.size, True, drop_last=drops)]
        together = [[n for part in parts for n in part] for parts in zip(*ranks.all_gather(own, "test"), strict=True)]
        assert (together, len(loader)) == (alone[skipped:], len(alone))


def see_each_sample_once(models, output):
    deal_out_random_batches()
    return count_samples_seen(models, output)


def test_no_sample_is_repeated_or_dropped(models, tmp_path):
    assert sum(run_ranks(3, see_each_sample_once, models, tmp_path), Counter()) == {
        True: 2 * SAMPLES,
        False: 2 * HELD_OUT,
    }


def use_the_model_on_rank_0(models, output):
    trainer = sft(start(models, output, ZERO_3), lora=True)
    trainer.train()
    prompt, found = torch.tensor([[5, 6, 7]]), None
    if trainer.is_world_process_zero():
        trainer.save_model(str(output / "adapter"))
        generated = trainer.model.generate(input_ids=prompt, max_new_tokens=3, do_sample=False)
        trainer.model.merge_and_unload().save_pretrained(output / "merged")
        found = generated
    dist.barrier()
    merged = transformers.AutoModelForCausalLM.from_pretrained(output / "merged")
    assert found is None or torch.equal(found, merged.generate(prompt, max_new_tokens=3, do_sample=False))
    assert (output / "adapter/adapter_model.safetensors").exists() and (output / "adapter/tokenizer.json").exists()
    with pytest.raises(phalanx.UsageError, match="optimizer's state was dropped"):
        trainer.train()


def test_rank_0_alone_can_save_generate_and_merge(models, tmp_path):
    run_ranks(2, use_the_model_on_rank_0, models, tmp_path)


def load_and_change(models, output):
    def build():
        torch.manual_seed(0)
        model = transformers.AutoModelForSequenceClassification.from_pretrained(models / "bert", dtype=torch.float64)
        model.resize_token_embeddings(324, mean_resizing=False)
        model.bert.pooler.dense.bias.data[:2] = 7
        return model

    with load_in_shards():
        deferred = build()
    assert type(deferred.bert.encoder.layer[0].output.dense.weight) is DeferredParameter
    torch.testing.assert_close(deferred.state_dict(), build().state_dict(), rtol=0, atol=0)

    config = transformers.LlamaConfig(vocab_size=320, hidden_size=64, intermediate_size=512, num_hidden_layers=12)
    config.num_attention_heads = config.num_key_value_heads = 2
    config.head_dim = 32
    if dist.get_rank() == 0:
        transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(output / "large")
    dist.barrier()
    build = start(models, output, ZERO_3)
    with PeakBytes() as memory, mock.patch("phalanx.parallel.zero.units.UNIT_ELEMENTS", 100_000):
        with load_in_shards():
            model = transformers.AutoModelForCausalLM.from_pretrained(output / "large", dtype=torch.float32)
        size = 4 * model.num_parameters()
        language_model(build, model=model).evaluate(Dataset.from_list([{"input_ids": [5, 6], "labels": [5, 6]}]))
    assert memory.peak < 0.75 * size
    assert all(type(parameter) is DeferredParameter for parameter in model.parameters())


def test_a_model_loads_without_any_rank_holding_all_of_it(models, tmp_path):
    run_ranks(3, load_and_change, models, tmp_path)


def make_mistakes(models, output):
    for config, changes, message in [
        ({"clip_grad_norm": 0.5}, {}, "max_grad_norm is 4.0, but .* clip_grad_norm 0.5"),
        ({"precision": "fp32"}, {"bf16": True}, "bf16 is True, but .* precision fp32"),
        ({"micro_batch_size": 1}, {}, "per_device_train_batch_size is 3"),
        ({}, {"auto_find_batch_size": True}, "auto_find_batch_size cannot be used"),
        ({"data_size": 1}, {}, "leave 1 of the 2 ranks idle"),
        (DEEPSPEED | {"gradient_accumulation_steps": 8}, {}, "gradient_accumulation_steps is 8 in DeepSpeed's"),
        ({"pipeline": {"size": 2}}, {"label_smoothing_factor": 0.1}, "a pipeline runs only .* label_smoothing_factor"),
    ]:
        with pytest.raises(phalanx.ConfigError, match=message):
            language_model(start(models, output, config, **changes)).train()

    class RootOfMean(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return model(**inputs).logits.square().mean().sqrt()

    with pytest.raises(phalanx.UsageError, match=r"applies sqrt .* sync_batch_norm: false"):
        classifier(start(models, output, ZERO_3), RootOfMean).train()
    with pytest.raises(phalanx.UsageError, match="takes transformers' Trainer"):
        with_engine(dict)
    for moved in (None, lambda self, batches, device: None):
        with (
            mock.patch.object(transformers.Trainer, "_get_num_items_in_batch", moved),
            pytest.raises(phalanx.UsageError, match=r"Trainer._get_num_items_in_batch.* install transformers"),
        ):
            language_model(start(models, output, ZERO_3))


def test_mistakes_are_refused_by_name(models, tmp_path):
    run_ranks(2, make_mistakes, models, tmp_path)


def stop_by_signal(models, output):
    class Preempt(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if state.global_step == 2 and dist.get_rank() == 1:
                os.kill(os.getpid(), signal.SIGTERM)

    trainer = language_model(start(models, output, ZERO_3, save_strategy="steps"), callbacks=[Preempt])
    with pytest.raises(SystemExit, match="75"):
        trainer.train()


def test_a_stop_signal_saves_and_exits_as_unfinished(models, tmp_path):
    run_ranks(2, stop_by_signal, models, tmp_path)
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-3"]


def train_grpo(models, output, config, completions=None, on_gpu=False):
    """With `completions`, each prompt gets those that another run has sampled for it."""
    import trl

    sampled = {}

    class Replaying(trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *args, **kwargs):
            own, *rest = super()._generate_single_turn(prompt_ids, *args, **kwargs)
            keys = [(self.state.global_step, tuple(prompt)) for prompt in prompt_ids]
            if completions:
                own = [completions[key].pop() for key in keys]
            for key, completion in zip(keys, own, strict=True):
                sampled.setdefault(key, []).append(completion)
            return own, *rest

    options = {"num_generations": 3, "max_completion_length": 5, "beta": 0.1, "eval_strategy": "no", "max_steps": 2}
    trainer = start(models, output, config, on_gpu, **options).trainer(
        Replaying,
        trl.GRPOConfig,
        model=str(models / "llama"),
        reward_funcs=[
            lambda completion_ids, **_: [float(sum(ids) % 7) for ids in completion_ids],
            str(models / "judge"),
        ],
        reward_processing_classes=[None, tokenizer()],
        processing_class=tokenizer(),
        train_dataset=Dataset.from_list([{"prompt": f"{q} {a}"} for q, a in texts(8)]),
    )
    trainer.train()
    return outcome(trainer), sampled


@pytest.mark.parametrize("link", [None, pytest.param("nccl", marks=pytest.mark.gpu)])
def test_grpo_equals_one_process_on_the_same_completions(models, tmp_path, link):
    judge = transformers.AutoModelForSequenceClassification.from_pretrained(models / "llama", num_labels=1)
    judge.save_pretrained(models / "judge")
    if link:
        by_rank = on_gpus(link, train_grpo, models, tmp_path, ZERO_3, on_gpu=True)
    else:
        by_rank = run_ranks(2, train_grpo, models, tmp_path, ZERO_3)
    completions = {}
    for _, sampled in by_rank:
        for key, found in sampled.items():
            completions.setdefault(key, []).extend(found)
    stock, _ = in_one_process(train_grpo, models, tmp_path, None, completions)
    assert all(entry["grad_norm"] > 0.01 for entry in stock.logs[:2])
    assert_same_outcome(by_rank[0][0], stock, logged=("loss", "grad_norm", "reward", "reward_std", "num_tokens"))
