"""Truncates a model that is too large for a check to its first blocks. Every width stays as it is."""

import copy
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from phalanx.config.engine import PipelineConfig
from phalanx.errors import ConfigError
from phalanx.finetune.check.memory import MemoryBudget
from phalanx.finetune.config import JobConfig
from phalanx.finetune.model.pretrained import ModelSource
from phalanx.parallel.expert import plan_experts
from phalanx.parallel.pipeline.schedule import SCHEDULES

_MIN_BLOCKS = 2  # blocks, so that one hands over to another


@dataclass(frozen=True)
class Truncation:
    config: Any  # the model's
    left_out: tuple[str, ...]  # patterns of the keys of the other blocks
    pipeline: PipelineConfig
    kept: str  # in words
    remark: str


def fit_depth(source: ModelSource, job: JobConfig, budget: MemoryBudget) -> Truncation | None:
    """Chooses how many blocks to keep. Returns None if the whole model is checked."""
    model = source.empty_model()
    if (size := _bytes(model)) <= budget.ample:
        return None
    depth = getattr(source.config.get_text_config(), "num_hidden_layers", None)
    lists = [(name, m) for name, m in model.named_modules() if isinstance(m, nn.ModuleList) and len(m) == depth]
    if not lists:
        _require_room(job, size, budget, "it has no list of blocks to cut")
        return None
    name, blocks = max(lists, key=lambda found: _bytes(found[1]))
    stem = name.rpartition(".")[2]
    numbered = re.compile(rf"(?<![^.]){stem}\.(\d+)(?![^.])")
    pipeline = _renumbered(job.engine.pipeline, numbered, len(blocks))
    needed = max(_MIN_BLOCKS, _for_stages(pipeline), _for_names(job, pipeline, numbered))
    needed = max(needed, _for_experts(model, job, numbered))
    firsts = _first_of_each_kind(source.config.get_text_config(), blocks)
    # `auto` may give a rank two stages. That and rare kinds of block are kept only if there is room.
    wanted = max(needed, firsts[-1] + 1)
    if pipeline.schedule == pipeline.split == "auto":
        wanted = max(wanted, 2 * pipeline.size)
    count = wanted if size - _bytes(blocks[wanted:]) <= budget.ample else needed
    if count >= len(blocks):
        _require_room(job, size, budget, f"the layout needs all its {len(blocks)} blocks")
        return None
    _require_room(job, size - _bytes(blocks[count:]), budget, f"that is with only {count} of its {len(blocks)} blocks")
    config = _shallower(source.config, count)
    if not _shapes(replace(source, config=config).empty_model()) < _shapes(model):
        _require_room(job, size, budget, "with fewer blocks its other weights change")
        return None
    kept = f"the first {count} of {len(blocks)} blocks"
    remark = (
        f"{job.model} has {_gib(size)} of fp32 weights, too much for one process to check, "
        f"so the check keeps every width and {kept}"
    )
    if pipeline != job.engine.pipeline:
        remark += f", with stages from {', '.join(pipeline.split)}"
    if unseen := [first for first in firsts if first >= count]:
        remark += f"; block {unseen[0]} is of another kind, which is not checked"
    left_out = rf"(^|\.){stem}\.(?!({'|'.join(map(str, range(count)))})\.)\d+\."
    return Truncation(config, (left_out,), pipeline, kept, remark)


def _require_room(job: JobConfig, size: int, budget: MemoryBudget, reason: str) -> None:
    if size > budget.most:
        raise ConfigError(
            f"{job.model} cannot be checked here: the free memory is enough for {_gib(budget.most)} of fp32 weights, "
            f"and it has {_gib(size)}; {reason}. Each rank holds two copies, so fewer ranks per node leave more"
        )


def _renumbered(pipeline: PipelineConfig, numbered: re.Pattern[str], depth: int) -> PipelineConfig:
    """Moves the named split points up, so that a stage has one block. A name that the model lacks is left as it is."""
    if pipeline.split == "auto":
        return pipeline
    order = sorted({0, *(number for number in _numbers(pipeline.split, numbered) if number < depth)})

    def moved(found: re.Match[str]) -> str:
        number = int(found[1])
        return found[0].removesuffix(found[1]) + str(order.index(number) if number < depth else number)

    return pipeline.model_copy(update={"split": [numbered.sub(moved, name) for name in pipeline.split]})


def _for_stages(pipeline: PipelineConfig) -> int:
    """Returns the blocks that an automatic split needs: one for each stage."""
    if pipeline.split != "auto":
        return 0
    return pipeline.size * (1 if pipeline.schedule == "auto" else SCHEDULES[pipeline.schedule].stages_per_rank)


def _for_names(job: JobConfig, pipeline: PipelineConfig, numbered: re.Pattern[str]) -> int:
    """Returns the blocks needed to keep each one that a setting names, since it is treated unlike the others."""
    settings = (pipeline.split, pipeline.shared_params, job.engine.tensor.plan, job.lora.targets if job.lora else ())
    names = [name for setting in settings if not isinstance(setting, str) for name in setting]
    return max(_numbers(names, numbered), default=0) + 1


def _for_experts(model: nn.Module, job: JobConfig, numbered: re.Pattern[str]) -> int:
    """Returns the blocks needed to reach the first whose experts are split. Many models begin with dense ones."""
    layers = plan_experts(model, job.engine.expert.size, job.engine.tensor.size).layers
    return min(_numbers([layer.name for layer in layers], numbered), default=0) + 1


def _numbers(names: Sequence[str], numbered: re.Pattern[str]) -> list[int]:
    return [int(number) for name in names for number in numbered.findall(name)]


def _first_of_each_kind(config: Any, blocks: nn.ModuleList) -> list[int]:
    """Returns the index of the first block of each kind. Kinds differ in their weights' shapes or their attention."""
    types = getattr(config, "layer_types", None) or [None] * len(blocks)
    kinds = [(kind, _shapes(block)) for kind, block in zip(types, blocks, strict=False)]
    return sorted(set(map(kinds.index, kinds)))


def _shallower(config: Any, count: int) -> Any:
    config = copy.deepcopy(config)
    text = config.get_text_config()
    for key, value in list(vars(text).items()):
        if isinstance(value, list | tuple) and len(value) == text.num_hidden_layers and not key.endswith("token_id"):
            vars(text)[key] = value[:count]
    if text.num_hidden_layers != count:  # some configs derive it from such a list
        text.num_hidden_layers = count
    return config


def _shapes(module: nn.Module) -> frozenset[tuple[str, tuple[int, ...]]]:
    return frozenset((name, tuple(parameter.shape)) for name, parameter in module.named_parameters())


def _bytes(module: nn.Module) -> int:
    return 4 * sum(parameter.numel() for parameter in module.parameters())


def _gib(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB"
