"""Decides, before any rank connects, how each parameter is split, and refuses a size that does not fit."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn

from torch import nn

from phalanx.config.engine import TensorConfig
from phalanx.distributed.grid import divisors
from phalanx.distributed.layout import TensorSplit
from phalanx.errors import ConfigError
from phalanx.model.blocks import find_blocks
from phalanx.model.huggingface import is_hugging_face
from phalanx.parallel.tensor.styles import base_layer, find_styles, is_matrix

_HEAD_WIDTHS = ("head_dim", "head_size", "attention_head_size")
_HEAD_COUNTS = (
    "n_head",
    "n_heads",
    "num_heads",
    "num_attention_heads",
    "n_kv_heads",
    "num_kv_heads",
    "num_key_value_heads",
)
_ALL_HEADS = ("split_size", "all_head_size")


@dataclass
class TensorPlan:
    size: int
    layers: dict[nn.Module, str] = field(default_factory=dict)  # with their styles, less any sections
    parents: dict[nn.Module, None] = field(default_factory=dict)  # of column layers
    splits: dict[nn.Parameter, TensorSplit] = field(default_factory=dict)  # as rank 0 has them
    summed: dict[nn.Module, None] = field(default_factory=dict)  # modules whose whole parameters get partial gradients
    biased: dict[nn.Module, None] = field(default_factory=dict)  # those whose bias goes into a sum over the ranks
    counts: dict[tuple[nn.Module, str], int] = field(default_factory=dict)  # attributes, and their whole values
    blocks: list[nn.Module] = field(default_factory=list)  # in which the sequence is split
    remarks: list[str] = field(default_factory=list)

    @property
    def between_layers(self) -> list[nn.Module]:
        """The wrapped modules that do other work than one matrix product."""
        return [*self.parents, *(module for module in self.summed if module._parameters and not is_matrix(module))]

    def describe(self) -> Iterator[str]:
        if self.splits:
            styles = ", ".join(f"{count} {style}" for style, count in Counter(self.layers.values()).items())
            weights = sum(math.prod(split.shape) for split in self.splits.values())
            sequence = "; the sequence is split too" * bool(self.blocks)
            yield f"{weights:,} weights are split over {self.size} tensor ranks: {styles}{sequence}"


def plan_tensor(model: nn.Module, config: TensorConfig) -> TensorPlan:
    return _Planner(model, config).plan


class _Planner:
    def __init__(self, model: nn.Module, config: TensorConfig) -> None:
        self._names = {module: name for name, module in model.named_modules()}
        self._parents = {child: module for module in self._names for child in module.children()}
        styles = find_styles(model, config.plan)
        self.plan = plan = TensorPlan(config.size, remarks=styles.remarks)
        self._units: dict[tuple[int, str], None] = {}  # counts that the size must divide, and of what
        self._split_in: set[nn.Module] = set()
        for layer, style in styles.by_module.items():
            self._add(layer, *style.replace("packed_colwise", "colwise:1,1").split(":"))
        for parent in (p for p in plan.parents if any(plan.layers.get(c) == "colwise" for c in p.children())):
            for key in (*_HEAD_COUNTS, *_ALL_HEADS) if styles.counts_heads else ():
                if type(count := vars(parent).get(key)) is int:
                    plan.counts[parent, key] = count
                    self._units |= {(count, "attention heads"): None} if key in _HEAD_COUNTS else {}
        if not plan.splits:
            raise ConfigError(f"tensor.plan: no layer of {type(model).__name__} can be split; give a plan")
        self._require_fit()
        self._require_ties_split_alike()
        share = sum(p.numel() for p in plan.splits) / sum(p.numel() for p in model.parameters())
        if share < 0.5:
            plan.remarks.append(f"tensor.plan splits only {share:.0%} of the weights, and every rank holds the rest")
        if config.sequence_parallel:
            self._split_sequences(model)

    def _add(self, layer: nn.Module, style: str, proportions: str = "1") -> None:
        plan, base = self.plan, base_layer(layer)
        if style.startswith("replicate"):
            plan.summed |= dict.fromkeys(layer.modules() if style != "replicate" else ())
            return
        plan.layers[layer] = style
        if style == "embedding_rowwise":
            if not isinstance(layer, nn.Embedding) or layer.scale_grad_by_freq:
                self._refuse(layer, f"is no plain embedding, so it cannot be {style}")
            self._split(layer, "weight", 0)
            return
        if not is_matrix(base):
            self._refuse(layer, f"is no plain linear layer, so it cannot be {style}")
        by_output, shares = not style.startswith("rowwise"), [int(share) for share in proportions.split(",")]
        sections = self._split(base, "weight", int(by_output != isinstance(base, nn.Linear)), shares)
        if style in ("colwise", "rowwise"):
            self._note_heads(layer, sections)
        if by_output and style != "head":
            plan.parents[self._parents[layer]] = None
        for down, up in self._adapters(layer):
            self._split(up if by_output else down, "weight", int(not by_output), shares)
            plan.summed[down if by_output else up] = None
        for adder in (base, *(up for _, up in self._adapters(layer))):
            if adder.bias is not None and by_output:
                self._split(adder, "bias", 0, shares)
            elif adder.bias is not None:
                plan.summed[adder] = plan.biased[adder] = None

    def _adapters(self, layer: Any) -> Iterator[tuple[nn.Module, nn.Module]]:
        if is_hugging_face(layer, "BaseTunerLayer"):
            if not is_hugging_face(layer, "LoraLayer") or layer.lora_variant:
                self._refuse(layer, "has an adapter other than plain LoRA, which cannot be split")
            yield from zip(layer.lora_A.values(), layer.lora_B.values(), strict=True)

    def _split(self, module: Any, key: str, dim: int, shares: list[int] | None = None) -> tuple[int, ...]:
        parameter, shares = getattr(module, key), shares or [1]
        if (length := parameter.shape[dim]) % sum(shares):
            self._refuse(module, f"has {length} outputs, which make no sections in the ratio {shares}")
        sections = tuple(length // sum(shares) * share for share in shares)
        if min(sections) < self.plan.size:
            self._units[min(sections), f"features of {self._names[module]}"] = None
        split = TensorSplit(tuple(parameter.shape), dim, sections, self.plan.size)
        if self.plan.splits.setdefault(parameter, split) != split:
            self._refuse(module, f"shares its {key} with a layer that is split in another way")
        self._split_in.add(module)
        return sections

    def _note_heads(self, layer: nn.Module, sections: tuple[int, ...]) -> None:
        attributes = vars(self._parents[layer])
        width = next((attributes[key] for key in _HEAD_WIDTHS if type(attributes.get(key)) is int), 0)
        of_keys = self._names[layer].rpartition(".")[2].startswith(("k_", "v_", "wk", "wv"))
        for section in (section for section in sections if width and section % width == 0):
            self._units[section // width, "key-value heads" if of_keys else "attention heads"] = None

    def _require_fit(self) -> None:
        size, common = self.plan.size, math.gcd(*(count for count, _ in self._units))
        for count, what in (unit for unit in self._units if unit[0] % size):
            fitting = divisors(common, least=2)
            advice = f"try {fitting}" if fitting else "no size above 1 fits, so use ZeRO or a pipeline"
            raise ConfigError(f"tensor.size: {size} does not divide the {count} {what}; {advice}")

    def _require_ties_split_alike(self) -> None:
        for module in (module for module in self._names if module not in self._split_in):
            if module._parameters.get("weight") in self.plan.splits:
                self._refuse(module, "shares its weight with a layer that is split, and needs a style too")

    def _split_sequences(self, model: nn.Module) -> None:
        """In a block, all that is not split must treat each position on its own, as norms and residual sums do."""
        plan = self.plan
        plan.blocks = [block for block in find_blocks(model) if not plan.parents.keys().isdisjoint(block.modules())]
        lists = {self._parents[block] for block in plan.blocks}
        if len(lists) != 1 or list(lists.pop().children()) != plan.blocks:
            raise ConfigError("tensor.sequence_parallel: it needs one list of blocks, each of which has split layers")
        for module in (module for block in plan.blocks for module in block.modules()):
            own = [parameter for parameter in module.parameters(recurse=False) if parameter not in plan.splits]
            mixes = module not in plan.summed and any(parameter.dim() > 1 for parameter in own)
            if (
                mixes
                or (module in plan.parents and module in plan.blocks)
                or plan.layers.get(module, "colwise") not in ("colwise", "rowwise")
            ):
                raise ConfigError(
                    f"tensor.sequence_parallel: {self._names[module]} needs the whole sequence; each matrix of a "
                    "block must be colwise or rowwise, inside a module such as the attention"
                )
            plan.summed |= {module: None} if own else {}

    def _refuse(self, module: nn.Module, complaint: str) -> NoReturn:
        raise ConfigError(f"tensor.plan: {self._names[module]} {complaint}")
