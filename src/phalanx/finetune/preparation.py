"""Everything before the first step. The cheap checks come first, and the model is never whole on its way in."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from phalanx.engine import Engine, EngineInternals
from phalanx.errors import ConfigError, some
from phalanx.finetune.config import JobConfig
from phalanx.finetune.data.corpus import Corpus, write_corpus
from phalanx.finetune.data.hub_data import load_hub_data, names_hub_data
from phalanx.finetune.data.packing import PackedRows, Row, collate, one_a_row, pack
from phalanx.finetune.data.rows import read_rows
from phalanx.finetune.data.sharing import share_corpus
from phalanx.finetune.job_group import JobGroup
from phalanx.finetune.model.base_files import BaseFiles, fetch_base_files, require_all_weights
from phalanx.finetune.model.lora import with_adapter
from phalanx.finetune.model.optimizers import build_optimizer
from phalanx.finetune.model.pretrained import ModelSource, open_source
from phalanx.finetune.model.special_tokens import SpecialTokens, find_special_tokens, untrained_tokens
from phalanx.finetune.schedule import count_steps, idle_keys, warmup_steps
from phalanx.finetune.tasks.sft.head import LogitTransform
from phalanx.finetune.tasks.sft.loss import CausalLMLoss
from phalanx.finetune.tasks.sft.probes import Widen, choose_objective, isolates_documents, takes_positions


@dataclass(frozen=True)
class Inputs:
    """What is known before the model is built."""

    job: JobConfig  # as it was given
    source: ModelSource
    corpus: Corpus
    length: int
    kept: dict[str, Any]  # keys of `data` that an earlier run has settled
    base: BaseFiles
    tokens: SpecialTokens
    lora_tokens: list[int] | None = None  # whose embeddings the adapter trains, once that is settled
    is_resumed: bool = False  # so a checkpoint has every weight


@dataclass(frozen=True)
class Prepared:
    job: JobConfig  # with what was left open filled in
    inputs: Inputs
    engine: Engine
    optimizer: torch.optim.Optimizer
    objective: CausalLMLoss
    train: PackedRows
    validation: PackedRows
    steps_per_epoch: int
    steps: int
    passes_positions: bool  # with rows that are not packed; transformers waits for the GPU to read ones that it made

    @cached_property
    def operations(self) -> tuple[int, int]:
        """For every token, and for trained ones only. A weight takes 6, a frozen one 4, and an embedding's none."""
        model: Any = self.engine.model
        head = set(model.get_output_embeddings().parameters())
        tables = {module.weight for module in model.modules() if isinstance(module, torch.nn.Embedding)}
        body = set(model.parameters()) - head - tables
        in_body, in_head = (sum(self.numel(p) * (6 if p.requires_grad else 4) for p in part) for part in (body, head))
        return in_body, in_head

    @cached_property
    def collate(self) -> Callable[[Sequence[Row]], tuple[dict[str, Tensor], dict[str, Tensor]]]:
        """A GPU's attention and matmul libraries plan anew for each shape, so there the widths are rounded up."""
        limit = self.inputs.length if self.engine.device.type == "cuda" else None
        return partial(collate, packed=self.job.data.packed, round_within=limit, with_positions=self.passes_positions)

    @cached_property
    def carried(self) -> dict[str, int]:
        """The sizes in bytes of the tensors that a whole export copies from the base model, such as a vision tower."""
        origin = EngineInternals(self.engine).origin
        return {key: tensor.nbytes for key, tensor in origin.carried.items()} if origin else {}

    def numel(self, parameter: nn.Parameter) -> int:
        """Of the whole, which under tensor parallelism the parameter no longer is."""
        return EngineInternals(self.engine).global_numel(parameter)


def read_inputs(job: JobConfig, team: JobGroup, kept: dict[str, Any] | None = None) -> Inputs:
    source = team.download_once("opening the model", partial(open_source, job.model))
    data, splits = job.data.model_copy(update=kept), []
    length = team.together("checking the length", partial(source.max_length, data.max_length or "longest"))
    for split in data.splits:
        load = partial(load_hub_data, data, split)
        hub_data = team.download_once("fetching the data", load) if names_hub_data(data.path) else None
        splits.append(read_rows(data, split, hub_data))
    write = partial(write_corpus, splits=splits, data=data, tokenizer=source.tokenizer, length=length, seed=job.seed)
    corpus = share_corpus(team, [data.path, source.name], write)
    rows, fingerprint = len(corpus.train) + len(corpus.validation), corpus.contents.fingerprint
    team.require_same({"the number of rows in the data": rows, "the checksum of the data's tokens": fingerprint})
    team.require_same({f"the checksum of the config.json of {job.model}": source.fingerprint})
    if not isinstance(data.max_length, int):
        length = max(corpus.contents.longest, 0 if data.max_length else source.max_length(None))
    base, tokens = fetch_base_files(job, source, team), find_special_tokens(source.tokenizer, corpus, team)
    return Inputs(job, source, corpus, length, kept or {}, base, tokens)


def prepare(inputs: Inputs, team: JobGroup) -> Prepared:
    job, corpus, length = inputs.job, inputs.corpus, inputs.length
    for remark in corpus.contents.remarks:
        team.say(remark)
    if inputs.kept:
        keys = " ".join(f"data.{key}={json.dumps(value)}" for key, value in inputs.kept.items())
        team.say(f"this run goes on reading its data as it began, with {keys}")
    elif job.data.max_length is None and length > inputs.source.max_length(None):
        team.say(
            f"sequences have up to {length:,} tokens, to hold the longest sample ({corpus.contents.longest_place}); "
            "a lower data.max_length takes less memory, and cuts what is longer"
        )
    if job.lora and inputs.lora_tokens is None:
        inputs = replace(inputs, lora_tokens=team.from_main("looking for new tokens", partial(_lora_tokens, inputs)))
    if job.lora and inputs.lora_tokens:
        names = inputs.source.tokenizer.convert_ids_to_tokens(inputs.lora_tokens)
        team.say(f"the adapter also trains the embeddings of {some(names)}; lora.tokens chooses them")
    base, model = team.together("building the model", partial(_build, inputs))
    optimizer = build_optimizer(job.optimizer, model)
    objective, weights = CausalLMLoss(model, None), None if job.from_scratch else inputs.source.folder
    torch.manual_seed(job.seed)
    engine = Engine(model, optimizer, job.engine, loss_fn=objective, weights=weights, init=base._init_weights)
    objective.transform, packed, passes_positions = _probe(engine, base, inputs, team)
    objective.compiles = job.engine.compile
    objective.fuses, objective.on_gpu = job.engine.fuse_layers, engine.device.type == "cuda"
    is_pipelined = job.engine.pipeline.size > 1  # and so looks up sparsely by itself
    objective.looks_up_sparsely = objective.fuses and not (objective.on_gpu or is_pipelined)
    objective.vocabulary = EngineInternals(engine).vocab_shard(base.get_output_embeddings())
    train, validation = (
        pack(examples, length, keep_order=not job.data.shuffle) if packed else one_a_row(examples)
        for examples in (corpus.train, corpus.validation)
    )
    per_epoch, steps = team.together("counting the steps", partial(count_steps, job, len(train)))
    if job.data.drop_last and (left_over := len(train) % job.batch_size):
        team.say(f"data.drop_last leaves out {left_over} of the {len(train):,} rows of each epoch")
    if (warmup := warmup_steps(job.schedule, steps)) > steps:
        team.say(f"warning: the job ends at step {steps}, before its {warmup} warm-up steps do")
    if idle := idle_keys(job.schedule):
        team.say(f"warning: schedule.name is constant, which ignores {' and '.join(idle)}; choose linear or cosine")
    settled = {
        "data": job.data.model_copy(
            update=inputs.kept | {"format": corpus.contents.format, "max_length": length, "packed": packed}
        ),
        "schedule": job.schedule.model_copy(update={"warmup_steps": warmup}),
        "engine": job.engine.model_copy(update={"precision": engine.precision}),
    }
    job = job.model_copy(update=settled)
    return Prepared(job, inputs, engine, optimizer, objective, train, validation, per_epoch, steps, passes_positions)


def _build(inputs: Inputs) -> tuple[Any, Any]:
    """The language model, and what trains: the same, or peft's wrapper around it."""
    job, source, base = inputs.job, inputs.source, _empty_model(inputs)
    if not (job.from_scratch or inputs.is_resumed):
        require_all_weights(base, source)
    return base, with_adapter(base, job.lora, inputs.lora_tokens or (), source.revision) if job.lora else base


def _lora_tokens(inputs: Inputs) -> list[int]:
    source, model = inputs.source, _empty_model(inputs)
    if not (inputs.job.lora and isinstance(named := inputs.job.lora.tokens, list)):
        return untrained_tokens(model, source, inputs.tokens)
    vocabulary, embeddings = source.tokenizer.get_vocab(), len(model.get_input_embeddings().weight)
    if unknown := [token for token in named if vocabulary.get(token, embeddings) >= embeddings]:
        raise ConfigError(f"lora.tokens: {source.name} has no token {unknown[0]!r}")
    return sorted({vocabulary[token] for token in named})


def _empty_model(inputs: Inputs) -> Any:
    job, highest = inputs.job, inputs.corpus.contents.highest
    base: Any = inputs.source.empty_model()
    if highest >= (embeddings := base.get_input_embeddings().weight.shape[0]):
        token = inputs.source.tokenizer.convert_ids_to_tokens(highest)
        raise ConfigError(f"model: the data holds token {highest} ({token}), but {job.model} embeds only {embeddings}")
    return base


def _probe(engine: Engine, base: Any, inputs: Inputs, team: JobGroup) -> tuple[LogitTransform | None, bool, bool]:
    """How the head can be chunked, whether to pack, and whether to pass positions otherwise.

    Rank 0 finds out, with weights that the others serve.
    """
    name, wanted = type(base).__name__, inputs.job.data.packed

    def find() -> list[Any] | None:
        with EngineInternals(engine).unwrapped(), _served(engine, team) as widen:
            if not team.is_main:
                return None
            transform = choose_objective(base, inputs.length, widen).transform
            packs = wanted and isolates_documents(base, inputs.length, widen)
            positions = not packs and engine.device.type == "cuda" and takes_positions(base, inputs.length, widen)
            return [transform and [transform.scale, transform.cap], packs, positions]

    transform, packed, positions = team.exchange(team.together("probing the model", find), "the probes' results")[0]
    if not transform:
        team.say(f"warning: the head of {name} cannot be chunked, so each step holds all its logits")
    if packed != wanted:
        team.say(f"warning: {name} does not isolate packed documents, so each gets a row of its own")
    return transform and LogitTransform(*transform), packed, positions


@contextmanager
def _served(engine: Engine, team: JobGroup) -> Iterator[Widen]:
    """Rank 0 may read every parameter inside it. The other ranks serve it as they leave."""
    if engine.config.pipeline.size == engine.config.tensor.size == 1:
        try:
            yield torch.Tensor.float
        finally:  # the others serve while they wait in an engine call, and its pass lets go of what was gathered
            engine.predict({"input_ids": torch.zeros(int(team.is_main), 2, dtype=torch.long), "use_cache": False})
        return
    parameters, internals = list(engine.model.parameters()), EngineInternals(engine)
    numbers = {parameter: number for number, parameter in enumerate(parameters)}

    def fetch(parameter: nn.Parameter | None) -> Any:
        number = team.exchange(numbers.get(parameter), "the probes' next parameter")[0]  # type: ignore[arg-type]
        return None if number is None else internals.gather(parameters[number]).to(engine.device, torch.float32)

    try:
        yield fetch
    finally:
        while fetch(None) is not None:
            pass
