"""Decides, before any rank connects, how each parameter is split, and refuses a size that does not fit."""

import math
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn

from torch import nn

from phalanx.config.engine import TensorConfig
from phalanx.distributed.grid import divisors
from phalanx.distributed.layout import TensorSplit
from phalanx.errors import ConfigError
from phalanx.model.blocks import find_blocks
from phalanx.model.huggingface import is_hugging_face
from phalanx.parallel.tensor.heads import (
    Heads,
    count_heads,
    head_width,
    is_key_or_value,
    key_value_sections,
    local_attributes,
)
from phalanx.parallel.tensor.styles import base_layer, find_styles, is_matrix


@dataclass
class TensorPlan:
    size: int
    layers: dict[nn.Module, str] = field(default_factory=dict)  # with their styles, without the ratios
    parents: dict[nn.Module, None] = field(default_factory=dict)  # the parents of column-parallel layers
    splits: dict[nn.Parameter, TensorSplit] = field(default_factory=dict)  # as rank 0 has them
    summed: dict[nn.Module, list[str]] = field(default_factory=dict)  # parameters whose gradients are all-reduced
    biased: dict[nn.Module, None] = field(default_factory=dict)  # those of them whose output is all-reduced
    # Summed parameters of which a rank uses only its own rows, or else the rows of its key-value heads.
    sliced: dict[tuple[nn.Module, str], Heads | None] = field(default_factory=dict)
    shared_heads: dict[nn.Module, tuple[Heads, tuple[int, ...]]] = field(default_factory=dict)  # with their sections
    rotary_widths: dict[nn.Module, int] = field(default_factory=dict)  # of latent attention's down-projections
    unsplit_adapters: list[nn.Module] = field(default_factory=list)  # those beside column-parallel layers
    counts: dict[tuple[nn.Module, str], tuple[int, int]] = field(default_factory=dict)  # whole, and on one rank
    blocks: list[nn.Module] = field(default_factory=list)  # those with sequence parallelism
    remarks: list[str] = field(default_factory=list)

    @property
    def between_layers(self) -> list[nn.Module]:
        """Lists the wrapped modules that do more than one matmul."""
        return [*self.parents, *(module for module in self.summed if module._parameters and not is_matrix(module))]

    def describe(self) -> Iterator[str]:
        if self.splits:
            styles = ", ".join(f"{count} {style}" for style, count in Counter(self.layers.values()).items())
            weights = sum(math.prod(split.shape) for split in self.splits.values())
            sequence = "; the sequence is split too" if self.blocks else ""
            yield f"{weights:,} weights are split over {self.size} tensor ranks: {styles}{sequence}"


def plan_tensor(model: nn.Module, config: TensorConfig, experts: Collection[nn.Parameter] = ()) -> TensorPlan:
    """`experts` are the parameters that expert parallelism spreads over the tensor group too."""
    return _Planner(model, config, experts).plan


class _Planner:
    def __init__(self, model: nn.Module, config: TensorConfig, experts: Collection[nn.Parameter]) -> None:
        self._names = {module: name for name, module in model.named_modules()}
        self._parents = {child: module for module in self._names for child in module.children()}
        styles = find_styles(model, config.plan, splits_vocabulary=config.split_vocabulary)
        self.plan = plan = TensorPlan(config.size, remarks=styles.remarks)
        self._divisible: dict[tuple[int, str], None] = {}  # counts that the size must divide, and of what
        self._split_in: set[nn.Module] = set()
        self._sections: dict[nn.Module, tuple[int, ...]] = {}
        for layer, style in styles.by_module.items():
            self._add(layer, *style.replace("packed_colwise", "colwise:1,1").split(":"))
        for module, key in styles.sliced:
            plan.summed[module] = list(dict.fromkeys([*plan.summed.get(module, ()), key]))
            plan.sliced[module, key] = None
        for parent in plan.parents:
            self._divide_heads(parent, counts_too=styles.counts_heads)
            others = (m for child in parent.children() if child not in plan.layers for m in child.modules())
            plan.unsplit_adapters += [
                m for m in others if is_hugging_face(m, "BaseTunerLayer") and m not in plan.layers | plan.summed
            ]
        if not plan.splits:
            raise ConfigError(f"tensor.plan: no layer of {type(model).__name__} can be split; give a plan")
        self._require_fit()
        self._require_ties_split_alike()
        fraction = sum(p.numel() for p in {*plan.splits, *experts}) / sum(p.numel() for p in model.parameters())
        if fraction < 0.5:
            plan.remarks.append(f"tensor.plan splits only {fraction:.0%} of the weights, and every rank holds the rest")
        if config.sequence_parallel:
            self._split_sequences(model)

    def _add(self, layer: nn.Module, style: str, proportions: str = "1") -> None:
        plan, base = self.plan, base_layer(layer)
        if style.startswith("replicate"):
            if style != "replicate":
                self._sum(*layer.modules())
            return
        if style == "mla_kv_a_proj":
            if not (width := getattr(self._parents[layer], "qk_rope_head_dim", None)):
                self._refuse(layer, f"cannot be {style}, since the module around it has no qk_rope_head_dim")
            plan.rotary_widths[layer] = width
            return
        plan.layers[layer] = style
        if style == "embedding_rowwise":
            if not isinstance(layer, nn.Embedding) or layer.scale_grad_by_freq:
                self._refuse(layer, f"is no plain embedding, so it cannot be {style}")
            self._split(layer, "weight", 0)
            self._sum(*(m for m in layer.modules() if any(p is not layer.weight for p in m.parameters(recurse=False))))
            return
        if not is_matrix(base):
            self._refuse(layer, f"is no plain linear layer, so it cannot be {style}")
        is_colwise, ratios = not style.startswith("rowwise"), [int(ratio) for ratio in proportions.split(",")]
        output_dim = 0 if isinstance(base, nn.Linear) else 1  # transformers' Conv1D stores its weight transposed
        self._sections[layer] = self._split(base, "weight", output_dim if is_colwise else 1 - output_dim, ratios)
        if is_colwise and style != "head":
            plan.parents[self._parents[layer]] = None
        for down, up in self._adapters(layer):
            self._split(up if is_colwise else down, "weight", int(not is_colwise), ratios)
            self._sum(down if is_colwise else up)
        for linear in (base, *(up for _, up in self._adapters(layer))):
            if linear.bias is not None and is_colwise:
                self._split(linear, "bias", 0, ratios)
            elif linear.bias is not None:
                self._sum(linear)
                plan.biased[linear] = None

    def _sum(self, *modules: nn.Module) -> None:
        self.plan.summed |= {m: [key for key, _ in m.named_parameters(recurse=False)] for m in modules}

    def _adapters(self, layer: Any) -> Iterator[tuple[nn.Module, nn.Module]]:
        if is_hugging_face(layer, "BaseTunerLayer"):
            if not is_hugging_face(layer, "LoraLayer") or layer.lora_variant:
                self._refuse(layer, "has an adapter other than plain LoRA, which cannot be split")
            yield from zip(layer.lora_A.values(), layer.lora_B.values(), strict=True)

    def _split(self, module: Any, key: str, dim: int, ratios: list[int] | None = None) -> tuple[int, ...]:
        parameter, ratios = getattr(module, key), ratios or [1]
        if (length := parameter.shape[dim]) % sum(ratios):
            self._refuse(module, f"has {length} outputs, which make no sections in the ratio {ratios}")
        sections = tuple(length // sum(ratios) * ratio for ratio in ratios)
        if min(sections) < self.plan.size:
            self._divisible[min(sections), f"features of {self._names[module]}"] = None
        split = TensorSplit(tuple(parameter.shape), dim, sections, self.plan.size)
        if self.plan.splits.setdefault(parameter, split) != split:
            self._refuse(module, f"shares its {key} with a layer that is split in another way")
        self._split_in.add(module)
        return sections

    def _divide_heads(self, parent: nn.Module, *, counts_too: bool) -> None:
        plan = self.plan
        layers = {name: child for name, child in parent.named_children() if plan.layers.get(child) == "colwise"}
        if not layers:
            return
        inputs = next((self._sections[c][0] for c in parent.children() if plan.layers.get(c) == "rowwise"), 0)
        heads = count_heads(parent, {name: self._sections[layer] for name, layer in layers.items()}, inputs, plan.size)
        if heads:
            self._divisible[heads.query, "attention heads"] = None
        if type(blocks := vars(parent).get("mp_num")) is int:  # CodeGen interleaves its query, key and value in these
            self._divisible[blocks, "blocks of the fused projection"] = None
        if heads and heads.key_value < heads.query:
            self._share_heads(parent, layers, heads)
        for key, local in local_attributes(parent, heads, plan.size, counts_too=counts_too).items():
            plan.counts[parent, key] = getattr(parent, key), local

    def _share_heads(self, parent: nn.Module, layers: dict[str, nn.Module], heads: Heads) -> None:
        """Plans grouped-query attention. Its key-value heads need not divide, if we know which outputs they are."""
        plan = self.plan
        found = {layer: key_value_sections(name, self._sections[layer]) for name, layer in layers.items()}
        # A layer that reuses an earlier one's keys and values has only queries.
        has_only_queries = [self._sections[layer] for layer in found] == [(heads.query * (head_width(parent) or 0),)]
        if not (any(found.values()) or has_only_queries):
            self._divisible[heads.key_value, "key-value heads"] = None
        elif heads.are_shared:
            plan.shared_heads |= {layer: (heads, sections) for layer, sections in found.items() if sections}
            for name, module in [("", parent), *parent.named_children()]:
                keys = (key for key in module._parameters if is_key_or_value(name or key))
                plan.sliced |= {(module, key): heads for key in keys if (module, key) in plan.sliced}

    def _require_fit(self) -> None:
        size, common = self.plan.size, math.gcd(*(count for count, _ in self._divisible))
        for count, what in (unit for unit in self._divisible if unit[0] % size):
            fitting = divisors(common, least=2)
            advice = f"try {fitting}" if fitting else "no size above 1 fits, so use ZeRO or a pipeline"
            raise ConfigError(f"tensor.size: {size} does not divide the {count} {what}; {advice}")

    def _require_ties_split_alike(self) -> None:
        for module in (module for module in self._names if module not in self._split_in):
            if module._parameters.get("weight") in self.plan.splits:
                self._refuse(module, "shares its weight with a layer that is split, and needs a style too")

    def _split_sequences(self, model: nn.Module) -> None:
        """Plans sequence parallelism. What a block does not split must treat each position on its own, as norms do."""
        plan = self.plan
        blocks = find_blocks(model)
        plan.blocks = [block for block in blocks if not plan.parents.keys().isdisjoint(block.modules())]
        self._require_one_list_of_split_blocks(model, blocks)
        for module in (module for block in plan.blocks for module in block.modules()):
            replicated = [parameter for parameter in module.parameters(recurse=False) if parameter not in plan.splits]
            has_unsplit_matrix = module not in plan.summed and any(parameter.dim() > 1 for parameter in replicated)
            is_block_and_parent = module in plan.parents and module in plan.blocks
            has_other_style = plan.layers.get(module, "colwise") not in ("colwise", "rowwise")
            if has_unsplit_matrix or is_block_and_parent or has_other_style:
                raise ConfigError(
                    f"tensor.sequence_parallel: {self._names[module]} needs the whole sequence; each matrix of a "
                    "block must be colwise or rowwise, inside a module such as the attention"
                )
            if replicated:
                self._sum(module)

    def _require_one_list_of_split_blocks(self, model: nn.Module, blocks: list[nn.Module]) -> None:
        lists = list(dict.fromkeys(self._parents[block] for block in self.plan.blocks))
        unsplit = [block for block in (lists[0].children() if lists else blocks) if block not in self.plan.blocks]
        if not blocks:
            problem = f"{type(model).__name__} has no blocks in a ModuleList or Sequential"
        elif len(lists) > 1:
            problem = f"the blocks are in several lists ({', '.join(self._names[each] for each in lists)})"
        elif unsplit:
            problem = f"block {self._names[unsplit[0]]} ({type(unsplit[0]).__name__}) has no colwise layer"
        else:
            return
        raise ConfigError(
            f"tensor.sequence_parallel: {problem}; it needs one list of blocks, each of which has split layers, so "
            "turn it off or give a tensor.plan that splits them"
        )

    def _refuse(self, module: nn.Module, problem: str) -> NoReturn:
        raise ConfigError(f"tensor.plan: {self._names[module]} {problem}")
