"""Everything before the first step. The cheap checks come first, and no rank ever holds the whole model."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import nn

from phalanx.config import Config
from phalanx.engine import Engine, EngineInternals
from phalanx.errors import ConfigError, some
from phalanx.finetune.closing import closing_on_error
from phalanx.finetune.config import JobConfig
from phalanx.finetune.data.corpus import Corpus
from phalanx.finetune.data.loading import fetch_sources, load_corpus
from phalanx.finetune.data.packing import Collated, PackedSequence, PackedSequences
from phalanx.finetune.job_group import JobGroup
from phalanx.finetune.model.adapter_files import fetch_adapter
from phalanx.finetune.model.base_files import fetch_base_files
from phalanx.finetune.model.building import ModelInputs, build_model, choose_lora_tokens
from phalanx.finetune.model.opening import open_model
from phalanx.finetune.model.optimizers import build_optimizer
from phalanx.finetune.model.probing import probe_model
from phalanx.finetune.model.special_tokens import find_special_tokens
from phalanx.finetune.schedule import count_steps, ignored_keys, warmup_steps
from phalanx.finetune.tasks.interface import LossOptions, ProbeResults, Task, TaskLoss
from phalanx.finetune.tasks.registry import task_for, with_task
from phalanx.finetune.vision.parts import require_whole_sequences
from phalanx.finetune.vision.sources import for_corpus, reading_images, require_parts


@dataclass(frozen=True, kw_only=True)
class JobInputs(ModelInputs):
    """What is known before the model is built."""

    corpus: Corpus
    length: int  # the most tokens in a sequence
    kept: dict[str, Any]  # keys of `data` that an earlier run has resolved
    may_pack: bool = True  # false if an earlier run could not pack this model


@dataclass(frozen=True, kw_only=True)
class PreparedJob:
    """A job that is ready for its first step."""

    job: JobConfig  # with every `auto` resolved
    inputs: JobInputs
    engine: Engine
    optimizer: torch.optim.Optimizer
    loss_fn: TaskLoss
    probes: ProbeResults
    train: PackedSequences
    validation: PackedSequences
    steps_per_epoch: int
    steps: int

    @property
    def task(self) -> Task:
        return self.inputs.source.task

    @cached_property
    def flops_per_token(self) -> tuple[int, int]:
        """The FLOPs of the body and of the head: 6 for a trained weight, 4 for a frozen one, none for an embedding."""

        def flops(parameters: set[nn.Parameter]) -> int:
            return sum(self.numel(parameter) * (6 if parameter.requires_grad else 4) for parameter in parameters)

        model: Any = self.engine.model
        head = set(model.get_output_embeddings().parameters())
        embeddings = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
        return flops(set(model.parameters()) - head - embeddings), flops(head)

    @cached_property
    def carried(self) -> dict[str, int]:
        """The sizes in bytes of the tensors that a whole export copies from the base model, such as a vision tower."""
        origin = EngineInternals(self.engine).origin
        return {key: tensor.nbytes for key, tensor in origin.carried.items()} if origin else {}

    def collate(self, sequences: Sequence[PackedSequence]) -> Collated:
        # A GPU's attention and matmul libraries plan anew for each shape, so there the widths are rounded up.
        limit = self.inputs.length if self.engine.device.type == "cuda" else None
        packed, with_positions = self.probes.packed, self.probes.with_positions
        return self.task.collate(sequences, packed=packed, with_positions=with_positions, round_within=limit)

    def numel(self, parameter: nn.Parameter) -> int:
        """Counts the whole parameter's elements, of which tensor parallelism leaves this rank a shard."""
        return EngineInternals(self.engine).global_numel(parameter)


def read_inputs(
    job: JobConfig, group: JobGroup, kept: dict[str, Any] | None = None, *, owns_output: bool = False
) -> JobInputs:
    """Opens the model's small files, tokenizes the data and then fetches the weights. Collective."""
    task = task_for(job)
    source = group.download_once("opening the model", partial(open_model, job, task=task))
    data = job.data.model_copy(update=kept)
    length = group.run_on_all("checking the length", partial(source.max_length, data.max_length or "longest"))
    sources, as_read = fetch_sources(data, group), job.model_copy(update={"data": data})
    source = replace(source, task=task_for(as_read))  # now that hub data is there too
    source = group.run_on_all("opening the model", partial(reading_images, source, job))
    corpus = load_corpus(
        as_read,
        sources,
        lambda own: source.task.build_reader(own, source.tokenizer, length),
        group,
        owns_output=owns_output,
    )
    samples, checksum = len(corpus.train) + len(corpus.validation), corpus.contents.fingerprint
    group.require_same({"the number of samples in the data": samples, "the checksum of the data's tokens": checksum})
    group.require_same({f"the checksum of the config.json of {job.model}": source.fingerprint})
    if not isinstance(data.max_length, int):
        length = max(corpus.contents.longest, 0 if data.max_length else source.max_length(None))
    source = for_corpus(source, job, corpus)
    base, tokens = fetch_base_files(job, source, group), find_special_tokens(source.tokenizer, corpus, group)
    adapter = fetch_adapter(job.lora, group)
    return JobInputs(
        job=job, source=source, base=base, tokens=tokens, adapter=adapter, corpus=corpus, length=length, kept=kept or {}
    )


def prepare(inputs: JobInputs, group: JobGroup) -> PreparedJob:
    """Builds the model, the optimizer, the engine and the loss, and packs the data. Collective."""
    job, task, length = inputs.job.model_copy(update={"lora": inputs.lora}), inputs.source.task, inputs.length
    _report_data(inputs, group)
    group.run_on_all("building the model", partial(_require_embeddings, inputs))
    inputs = _with_lora_tokens(inputs, group)
    base, model = group.run_on_all("building the model", partial(build_model, inputs))
    group.run_on_all("building the model", partial(require_parts, base, inputs.source, job.vision))
    if inputs.source.has_images and job.engine.tensor.sequence_parallel:
        group.run_on_all("building the model", partial(require_whole_sequences, base))
    optimizer = build_optimizer(job.optimizer, model)
    torch.manual_seed(job.seed)
    engine = Engine(
        model,
        optimizer,
        _overlapping(job.engine),
        loss_fn=lambda output, target: loss_fn(output, target),  # built below, since its options need the engine
        weights=None if job.from_scratch else inputs.source.weights,
        init=base._init_weights,
    )
    with closing_on_error(engine):
        pack, longest = job.data.packed and inputs.may_pack, inputs.corpus.contents.longest
        probes = probe_model(task, base, engine, group, length=task.documents * length, pack=pack, longest=longest)
        loss_fn: TaskLoss = task.build_loss(model, _loss_options(engine, base, probes))
        resolved = {"format": inputs.corpus.contents.format, "max_length": length, "packed": probes.packed}
        data = job.data.model_copy(update=inputs.kept | resolved)
        train = task.pack(inputs.corpus.train, data, length)
        validation = task.pack(inputs.corpus.validation, data, length)
        steps_per_epoch, steps = group.run_on_all("counting the steps", partial(count_steps, job, len(train)))
        _report_schedule(job, len(train), steps, group)
        schedule = job.schedule.model_copy(update={"warmup_steps": warmup_steps(job.schedule, steps)})
        engine_config = job.engine.model_copy(update={"precision": engine.precision})
    return PreparedJob(
        job=with_task(job, task).model_copy(update={"data": data, "schedule": schedule, "engine": engine_config}),
        inputs=inputs,
        engine=engine,
        optimizer=optimizer,
        loss_fn=loss_fn,
        probes=probes,
        train=train,
        validation=validation,
        steps_per_epoch=steps_per_epoch,
        steps=steps,
    )


def _report_data(inputs: JobInputs, group: JobGroup) -> None:
    contents = inputs.corpus.contents
    for remark in contents.remarks:
        group.log(remark)
    tokenizer = inputs.source.tokenizer
    if unused := [
        text for text in inputs.job.special_tokens if tokenizer.convert_tokens_to_ids(text) not in inputs.tokens.used
    ]:
        group.log(f"warning: special_tokens: no training sample holds {some(unused)}")
    if inputs.kept:
        keys = " ".join(f"data.{key}={json.dumps(value)}" for key, value in inputs.kept.items())
        group.log(f"this run goes on reading its data as it began, with {keys}")
    elif inputs.job.data.max_length is None and inputs.length > inputs.source.max_length(None):
        group.log(
            f"sequences have up to {inputs.length:,} tokens, to hold the longest sample ({contents.longest_place}); "
            "a lower data.max_length takes less memory, and cuts what is longer"
        )


def _report_schedule(job: JobConfig, sequences: int, steps: int, group: JobGroup) -> None:
    if job.data.drop_last and (left_over := sequences % job.batch_size):
        group.log(f"data.drop_last leaves out {left_over} of the {sequences:,} sequences of each epoch")
    if (warmup := warmup_steps(job.schedule, steps)) > steps:
        group.log(f"warning: the job ends at step {steps}, before its {warmup} warm-up steps do")
    if keys := ignored_keys(job.schedule):
        group.log(f"warning: schedule.name is constant, which ignores {' and '.join(keys)}; choose linear or cosine")


def _with_lora_tokens(inputs: JobInputs, group: JobGroup) -> JobInputs:
    """Chooses the tokens whose embeddings the adapter trains, unless an earlier run has."""
    if not inputs.job.lora:
        return inputs
    if inputs.lora_tokens is None:
        tokens = group.broadcast_result("looking for new tokens", partial(choose_lora_tokens, inputs))
        inputs = replace(inputs, lora_tokens=tokens)
    if inputs.lora_tokens:
        names = inputs.source.tokenizer.convert_ids_to_tokens(inputs.lora_tokens)
        group.log(f"the adapter also trains the embeddings of {some(names)}; lora.tokens chooses them")
    return inputs


def _require_embeddings(inputs: JobInputs) -> None:
    highest, model = inputs.corpus.contents.highest, inputs.job.model
    base: Any = inputs.source.empty_model()
    if highest >= (embeddings := base.get_input_embeddings().weight.shape[0]):
        token = inputs.source.tokenizer.convert_ids_to_tokens(highest)
        advice = "; name it in special_tokens to add it" if token else ""
        raise ConfigError(
            f"model: the data holds token {highest} ({token}), but {model} embeds only {embeddings}{advice}"
        )


def _loss_options(engine: Engine, base: Any, probes: ProbeResults) -> LossOptions:
    config, on_gpu = engine.config, engine.device.type == "cuda"
    is_pipelined = config.pipeline.size > 1  # a pipeline makes the embeddings' gradients sparse by itself
    return LossOptions(
        transform=probes.transform,
        vocab_shard=EngineInternals(engine).vocab_shard(base.get_output_embeddings()),
        compile=config.compile,
        fuse=config.fuse_layers,
        on_gpu=on_gpu,
        sparse_embedding_grads=config.fuse_layers and not (on_gpu or is_pipelined),
        share_prompts=probes.shares_prompts and not (config.compile or config.tensor.sequence_parallel),
    )


def _overlapping(config: Config) -> Config:
    """Between its steps a job reads no weight with native code, so an update's all-gathers may outlast the step."""
    zero = config.zero.model_copy(update={"overlap_param_gather": config.zero.overlap_param_gather is not False})
    return config.model_copy(update={"zero": zero})
