"""A job's model on the meta device, from its config.json alone, and the engine's own plans for splitting it."""

import os
from collections.abc import Collection
from contextlib import suppress
from functools import cache, cached_property, partial
from itertools import accumulate
from typing import Any

from torch import nn
from transformers import AutoConfig

from phalanx.checkpoint.hf.locate import is_repo_id
from phalanx.distributed.layout import TensorSplit
from phalanx.errors import ConfigError
from phalanx.finetune.config import JobConfig
from phalanx.finetune.hub import hub_answers
from phalanx.finetune.model.lora import with_adapter
from phalanx.finetune.model.pretrained import ModelSource, open_source, why_untrainable
from phalanx.finetune.planner.candidate import Layout
from phalanx.finetune.tasks.registry import task_for
from phalanx.finetune.vision.parts import require_whole_sequences
from phalanx.finetune.vision.sources import for_plan
from phalanx.model.blocks import find_blocks
from phalanx.model.precision import DTYPES, compute_dtypes
from phalanx.model.quantization import BlockCodec
from phalanx.model.quantization.selection import quantizable_matrices
from phalanx.model.recompute import recomputers
from phalanx.optim.muon_adamw import hidden_matrices
from phalanx.parallel.context import plan_context
from phalanx.parallel.context.layers import run_whole
from phalanx.parallel.expert import plan_experts
from phalanx.parallel.pipeline.runtime import plan_pipeline
from phalanx.parallel.pipeline.runtime.plan import PipelinePlan
from phalanx.parallel.tensor import TensorPlan, plan_tensor
from phalanx.parallel.zero.units import UnitPlan, plan_units


def find_config(job: JobConfig) -> ModelSource | None:
    """Returns a model's source without its tokenizer, or None if the job would refuse the model."""
    name, task = job.model, task_for(job)
    folder = os.path.expanduser(name)
    is_folder = os.path.isdir(folder)
    place = folder if is_folder else name
    for online in (False, True):
        if not online or (not is_folder and is_repo_id(name) and hub_answers(name, "config.json", "model")):
            with suppress(Exception):  # `open_source` names each cause
                config = AutoConfig.from_pretrained(
                    place, revision=job.model_revision, local_files_only=not online, trust_remote_code=False
                )
                return None if why_untrainable(config, task) else ModelSource(place, config, 0, None, task)
    return None


def open_config(job: JobConfig) -> ModelSource:
    return find_config(job) or open_source(job.model, True, task_for(job), job.model_revision)


def _plan_codecs(model: nn.Module, config: Any, quantize: str) -> dict[nn.Parameter, BlockCodec]:
    """Returns the form of each quantized weight. For quantized files it goes by what such files usually hold."""
    stored = getattr(config, "quantization_config", None) or {}
    method, codecs = stored and stored.get("quant_method", "bitsandbytes"), {}
    for parameter, is_transposed in quantizable_matrices(model):
        codec = partial(BlockCodec, shape=tuple(parameter.shape), transposed=is_transposed)
        if parameter.requires_grad:
            continue
        if method == "mxfp4" and parameter.dim() == 3:
            codecs[parameter] = codec("mxfp4", block=32, transposed=True)
        elif method == "bitsandbytes" and parameter.dim() == 2:
            codecs[parameter] = codec("nf4", block=64, nested=bool(stored.get("bnb_4bit_use_double_quant")))
        elif quantize == "nf4":
            codecs[parameter] = codec("nf4", block=64, nested=True)
        elif method == "fp8":
            codecs[parameter] = codec("fp8", block=128)
    return codecs


class MetaModel:
    def __init__(self, job: JobConfig, source: ModelSource, *, has_bf16: bool) -> None:
        source = for_plan(source, job)
        self.job, self.source = job, source
        self.length = source.max_length(None if isinstance(job.data.max_length, str) else job.data.max_length)
        self.precision = job.engine.precision if job.engine.precision != "auto" else "bf16" if has_bf16 else "fp32"
        self.base: Any = source.empty_model()
        self.model: nn.Module = with_adapter(self.base, job.lora, source.task) if job.lora else self.base
        self.dtypes = compute_dtypes(self.model, DTYPES[self.precision])
        self.codecs = _plan_codecs(self.model, source.config, job.engine.quantize)
        # Each raises what the engine would.
        self.tensor, self.pipeline = cache(self._plan_tensor), cache(self._plan_pipeline)
        self.units, self.experts = cache(self._plan_units), cache(partial(plan_experts, self.model))
        self.context = cache(partial(plan_context, self.model))

    def splits(self, layout: Layout) -> dict[nn.Parameter, TensorSplit]:
        """Returns the parameters that tensor and expert parallelism split. Raises if the engine refuses an axis."""
        if layout.context > 1:
            self.context()
        tensor = self.tensor(layout.tensor, layout.sequence_parallel)
        return tensor.splits | self.experts(layout.expert, layout.tensor).splits

    @cached_property
    def can_be_cut(self) -> bool:
        """Whether every layer would work on a context rank's own tokens, as a dry run takes it to."""
        with suppress(ConfigError):
            runners = set(self.context().layers.values())
            return (
                bool(runners)
                and run_whole not in runners
                and self.job.engine.fuse_layers
                and not self.source.has_images
            )
        return False

    @cached_property
    def blocks(self) -> list[nn.Module]:
        """The blocks of the language model. A vision tower's hold weights, and never run."""
        decoder = self.base.get_decoder()
        return find_blocks(decoder if isinstance(decoder, nn.Module) else self.base)

    @cached_property
    def members(self) -> dict[nn.Module, list[nn.Parameter]]:
        return {block: list(block.parameters()) for block in self.blocks}

    @cached_property
    def trained_blocks(self) -> int:
        return sum(any(p.requires_grad for p in found) for found in self.members.values())

    @cached_property
    def kinds(self) -> dict[nn.Module, Any]:
        """A key for each block, which is equal for blocks that are alike."""
        members = self.members.items()
        return {block: (type(block), *((p.shape, p.requires_grad) for p in found)) for block, found in members}

    @cached_property
    def gradients_made(self) -> list[float]:
        """The share of all gradients that backward has made when it leaves the embedding, each block, and the head."""
        front = set(self.base.get_input_embeddings().parameters())
        head = set(self.base.get_output_embeddings().parameters()) - front
        sizes = (sum(p.numel() for p in found if p.requires_grad) for found in (head, *[*self.members.values()][::-1]))
        total = sum(p.numel() for p in self.dtypes if p.requires_grad)
        return [1, *[size / total for size in accumulate(sizes)][::-1]]

    @cached_property
    def updated_whole(self) -> set[nn.Parameter]:
        """The weights that the optimizer brings whole to one rank."""
        if self.job.optimizer.name == "muon":
            return hidden_matrices(self.model)
        return {p for p in self.dtypes if p.requires_grad and self.job.optimizer.name in ("lamb", "adafactor")}

    @cached_property
    def checkpoint_bytes(self) -> int:
        """A checkpoint leaves out the frozen weights that the base model's files have."""
        job, is_muon = self.job, self.job.optimizer.name == "muon"
        parameters = [p for p in self.dtypes if p.requires_grad]
        moment = 4 if job.engine.optimizer_state == "fp32" else 2
        trained = [(p.numel(), job.optimizer.moments - (is_muon and p in self.updated_whole)) for p in parameters]
        frozen = sum(p.numel() * dtype.itemsize for p, dtype in self.dtypes.items() if not p.requires_grad)
        return sum(numel * (4 + moment * moments) for numel, moments in trained) + frozen * job.from_scratch

    def parameters_of(self, blocks: Collection[nn.Module]) -> list[nn.Parameter]:
        """Returns the parameters of these blocks, and all that are outside any block."""
        others = {p for block, found in self.members.items() if block not in blocks for p in found}
        others -= {p for block in blocks for p in self.members[block]}
        return [parameter for parameter in self.dtypes if parameter not in others]

    def _plan_tensor(self, size: int, sequence_parallel: bool) -> TensorPlan:
        if sequence_parallel and self.source.has_images:
            require_whole_sequences(self.base)
        config = self.job.engine.tensor.model_copy(update={"size": size, "sequence_parallel": sequence_parallel})
        return plan_tensor(self.model, config) if size > 1 else TensorPlan(1)

    def _plan_pipeline(self, size: int, schedule: str, recomputes: bool) -> PipelinePlan | None:
        config = self.job.engine.pipeline.model_copy(update={"size": size, "schedule": schedule})
        return plan_pipeline(self.model, config, recomputers(self.model) if recomputes else ()) if size > 1 else None

    def _plan_units(
        self, experts: tuple[nn.Module, ...], *pipeline: Any
    ) -> list[tuple[UnitPlan, dict[nn.Parameter, int]]]:
        """Returns each pipeline rank's own ZeRO units, and its replicated parameters with their number of copies."""
        plan = self.pipeline(*pipeline)
        holders = plan.holders if plan else {}
        by_rank = []
        for rank in range(pipeline[0]):
            others = {p: ranks for p, ranks in holders.items() if ranks != (rank,)}
            copied = {p: len(ranks) for p, ranks in others.items() if rank in ranks}
            by_rank.append((plan_units(self.model, {}, others, experts), copied))
        return by_rank
