"""Everything before the first step. The cheap checks come first, and nothing is written until all have passed."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch

from phalanx.errors import ConfigError
from phalanx.finetune.corpus import Corpus, read_corpus
from phalanx.finetune.job import Job
from phalanx.finetune.objective import Objective
from phalanx.finetune.packing import Row, pack
from phalanx.finetune.pretrained import Source, open_source
from phalanx.finetune.probes import choose_objective, isolates_documents
from phalanx.finetune.rows import load_hub_data, names_hub_data, read_rows
from phalanx.finetune.schedule import count_steps, warmup_steps
from phalanx.finetune.team import Stopped, Team


@dataclass(frozen=True)
class Prepared:
    job: Job  # with what was left open filled in
    model: Any
    tokenizer: Any
    objective: Objective
    train: list[Row]
    validation: list[Row]
    steps_per_epoch: int
    steps: int
    remarks: list[str]

    @cached_property
    def weights_applied(self) -> tuple[int, int]:
        """How many weights multiply every token, and how many only the trained ones. An embedding multiplies none."""
        head = self.model.get_output_embeddings().weight
        tables = {id(module.weight) for module in self.model.modules() if isinstance(module, torch.nn.Embedding)}
        return sum(p.numel() for p in self.model.parameters() if id(p) not in {*tables, id(head)}), head.numel()


def prepare(job: Job, team: Team) -> Prepared:
    source = team.download_once("opening the model", partial(open_source, job.model))
    length = team.together("checking the length", partial(source.max_length, job.data.max_length))
    path = job.data.path
    hub_data = team.download_once("fetching the data", partial(load_hub_data, path)) if names_hub_data(path) else None
    corpus = team.together(
        "reading the data", lambda: read_corpus(read_rows(path, hub_data), job.data, source.tokenizer, length, job.seed)
    )
    if len(set(team.exchange(corpus.fingerprint(), "comparing the data"))) > 1:
        raise Stopped(f"{path}: the ranks read different data; each host needs the same file, model and job")
    torch.manual_seed(job.seed)
    model, missing = team.download_once("loading the model", lambda _: source.load_model())
    return team.together("probing the model", partial(_arrange, job, source, model, missing, corpus, length))


def _arrange(job: Job, source: Source, model: Any, missing: list[str], corpus: Corpus, length: int) -> Prepared:
    name, remarks = type(model).__name__, list(corpus.remarks)
    highest = max(int(example.ids.max()) for example in [*corpus.train, *corpus.validation])
    if highest >= (embeddings := model.get_input_embeddings().weight.shape[0]):
        token = source.tokenizer.convert_ids_to_tokens(highest)
        raise ConfigError(f"model: the data holds token {highest} ({token}), but {job.model} embeds only {embeddings}")
    if missing:
        remarks.append(
            f"warning: {job.model} lacks {len(missing)} weights, which start at random (first: {missing[0]})"
        )
    objective = choose_objective(model, length)
    if objective.squash is None:
        remarks.append(f"warning: the head of {name} cannot be chunked, so each step holds all its logits")
    packed = job.data.packed and isolates_documents(model, length)
    if packed != job.data.packed:
        remarks.append(f"warning: {name} does not isolate packed documents, so each gets a row of its own")
    train, validation = (
        pack(examples, length, keep_order=not job.data.shuffle) if packed else [[example] for example in examples]
        for examples in (corpus.train, corpus.validation)
    )
    per_epoch, steps = count_steps(job, len(train))
    if job.data.drop_last and (left_over := len(train) % job.batch_size):
        remarks.append(f"data.drop_last leaves out {left_over} of the {len(train):,} rows of each epoch")
    if (warmup := warmup_steps(job.schedule, steps)) > steps:
        remarks.append(f"warning: the job ends at step {steps}, before its {warmup} warm-up steps do")
    data = job.data.model_copy(update={"format": corpus.format, "max_length": length, "packed": packed})
    job = job.model_copy(update={"data": data, "schedule": job.schedule.model_copy(update={"warmup_steps": warmup})})
    return Prepared(job, model, source.tokenizer, objective, train, validation, per_epoch, steps, remarks)
