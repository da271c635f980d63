"""Cuts a model that is too large for a check down to its first blocks. Every width stays as it is."""

import copy
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from phalanx.config.engine import PipelineConfig
from phalanx.errors import ConfigError
from phalanx.finetune.check.memory import Room
from phalanx.finetune.config import JobConfig
from phalanx.finetune.model.pretrained import ModelSource

_LEAST = 2  # blocks, so that one hands over to another


@dataclass(frozen=True)
class Cut:
    config: Any  # the model's
    left_out: tuple[str, ...]  # patterns of the keys of the other blocks
    pipeline: PipelineConfig
    kept: str  # in words
    remark: str


def fit_depth(source: ModelSource, job: JobConfig, room: Room) -> Cut | None:
    """None if the model is to be checked whole."""
    model = source.empty_model()
    if (size := _bytes(model)) <= room.ample:
        return None
    depth = getattr(source.config.get_text_config(), "num_hidden_layers", None)
    lists = [(name, m) for name, m in model.named_modules() if isinstance(m, nn.ModuleList) and len(m) == depth]
    if not lists:
        _require_room(job, size, room, "it has no list of blocks to cut")
        return None
    name, blocks = max(lists, key=lambda found: _bytes(found[1]))
    stem = name.rpartition(".")[2]
    numbered = re.compile(rf"(?<![^.]){stem}\.(\d+)(?![^.])")
    pipeline = _renumbered(job.engine.pipeline, numbered, len(blocks))
    needed = max(_LEAST, _for_stages(pipeline), _for_names(job, pipeline, numbered))
    firsts = _first_of_each_kind(source.config.get_text_config(), blocks)
    # `auto` may give a rank two stages. That and rare kinds of block are kept only if there is room.
    wanted = max(needed, firsts[-1] + 1, 2 * pipeline.size * (pipeline.schedule == pipeline.split == "auto"))
    count = wanted if size - _bytes(blocks[wanted:]) <= room.ample else needed
    if count >= len(blocks):
        _require_room(job, size, room, f"the layout needs all its {len(blocks)} blocks")
        return None
    _require_room(job, size - _bytes(blocks[count:]), room, f"that is with only {count} of its {len(blocks)} blocks")
    config = _shallower(source.config, count)
    if not _shapes(replace(source, config=config).empty_model()) < _shapes(model):
        _require_room(job, size, room, "with fewer blocks its other weights change")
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
    return Cut(config, (left_out,), pipeline, kept, remark)


def _require_room(job: JobConfig, size: int, room: Room, reason: str) -> None:
    if size > room.most:
        raise ConfigError(
            f"{job.model} cannot be checked here: the free memory is enough for {_gib(room.most)} of fp32 weights, and "
            f"it has {_gib(size)}; {reason}. Each rank on a host holds two copies, so fewer ranks a host leave more"
        )


def _renumbered(pipeline: PipelineConfig, numbered: re.Pattern[str], depth: int) -> PipelineConfig:
    """Named cuts move up, so that a stage has one block. A name that the whole model lacks stays, and is refused."""
    if pipeline.split == "auto":
        return pipeline
    order = sorted({0, *(number for number in _numbers(pipeline.split, numbered) if number < depth)})

    def moved(found: re.Match[str]) -> str:
        number = int(found[1])
        return found[0].removesuffix(found[1]) + str(order.index(number) if number < depth else number)

    return pipeline.model_copy(update={"split": [numbered.sub(moved, name) for name in pipeline.split]})


def _for_stages(pipeline: PipelineConfig) -> int:
    return 0 if pipeline.split != "auto" else pipeline.size * (2 if pipeline.schedule in ("interleaved", "zbv") else 1)


def _for_names(job: JobConfig, pipeline: PipelineConfig, numbered: re.Pattern[str]) -> int:
    """A block that a setting names by its number is treated unlike the others, so it must stay."""
    settings = (pipeline.split, pipeline.shared_params, job.engine.tensor.plan, job.lora.targets if job.lora else ())
    names = [name for setting in settings if not isinstance(setting, str) for name in setting]
    return max(_numbers(names, numbered), default=0) + 1


def _numbers(names: Sequence[str], numbered: re.Pattern[str]) -> list[int]:
    return [int(number) for name in names for number in numbered.findall(name)]


def _first_of_each_kind(config: Any, blocks: nn.ModuleList) -> list[int]:
    """Blocks differ in their weights, as dense ones and experts do, or in the reach of their attention."""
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
