"""Finds each layer's parallel style: in the user's plan, the model's own `tp_plan`, or a built-in one."""

from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from phalanx.config.engine import TENSOR_STYLE
from phalanx.errors import ConfigError
from phalanx.model.huggingface import base_of, is_hugging_face

_BUILT_IN = {
    "gpt2": {
        "attn.c_attn": "colwise:1,1,1",
        "attn.c_proj": "rowwise",
        "mlp.c_fc": "colwise",
        "mlp.c_proj": "rowwise",
    },
    "bert": {
        **dict.fromkeys(("attention.self.query", "attention.self.key", "attention.self.value"), "colwise"),
        "attention.output.dense": "rowwise",
        "intermediate.dense": "colwise",
        "layer.*.output.dense": "rowwise",
    },
    "vit": {
        **dict.fromkeys(("q_proj", "k_proj", "v_proj", "mlp.fc1"), "colwise"),
        **dict.fromkeys(("o_proj", "mlp.fc2"), "rowwise"),
        # The names in older releases of transformers.
        **dict.fromkeys(("attention.query", "attention.key", "attention.value", "intermediate.dense"), "colwise"),
        "output.dense": "rowwise",
    },
}
_FUSED_MLP = {
    "mlp.gate_up_proj": "packed_colwise",
    "mlp.down_proj": "rowwise",
}  # Phi-3's own plan all-gathers between them


@dataclass
class Styles:
    by_module: dict[nn.Module, str] = field(default_factory=dict)
    remarks: list[str] = field(default_factory=list)
    counts_heads: bool = True  # whether attributes that count a module's heads must become local


def find_styles(model: Any, plan: str | Mapping[str, str], *, splits_vocabulary: bool = True) -> Styles:
    if isinstance(plan, str):
        planned = _planned_part(base_of(model))
        styles = _automatic_styles(planned, dict(planned.named_modules()))
        left_whole = () if splits_vocabulary else ("head", "embedding_rowwise")
        styles.by_module = {module: style for module, style in styles.by_module.items() if style not in left_whole}
        return styles
    modules, styles = dict(base_of(model).named_modules()), Styles()
    for pattern, style in plan.items():
        if not (found := _matches(pattern, modules)):
            close = get_close_matches(pattern.rpartition(".")[2], {name.rpartition(".")[2] for name in modules}, 1)
            hint = f"; did you mean {close[0]}?" if close else ""
            raise ConfigError(f"tensor.plan: no module matches {pattern!r}{hint}")
        styles.by_module |= {modules[name]: style for name in found}
    return styles


def _planned_part(model: nn.Module) -> nn.Module:
    """Returns the model, or for a wrapper without a plan, such as a LightningModule, its largest transformers model."""
    if is_hugging_face(model, "PreTrainedModel") or hasattr(model, "tp_plan"):
        return model
    inside = (module for module in model.modules() if is_hugging_face(module, "PreTrainedModel"))
    return max(inside, key=lambda module: sum(p.numel() for p in module.parameters()), default=model)


def _matches(pattern: str, names: Mapping[str, Any]) -> list[str]:
    """Returns the names that end in `pattern`, whose `*` matches within one component."""
    wanted = pattern.split(".")
    ends = ((name, name.split(".")[-len(wanted) :]) for name in names if name)
    return [name for name, end in ends if len(end) == len(wanted) and all(map(fnmatchcase, end, wanted))]


def _automatic_styles(model: Any, modules: dict[str, nn.Module]) -> Styles:
    model_type = model.config.model_type if is_hugging_face(model, "PreTrainedModel") else None
    plan = dict(_BUILT_IN.get(model_type or "") or getattr(model, "tp_plan", None) or {})
    if not plan or (model_type in ("gpt2", "bert") and getattr(model.config, "add_cross_attention", False)):
        raise ConfigError(
            f"tensor.plan: {type(model).__name__} has no plan of its own; give one, as docs/reference/tensor.md shows"
        )
    styles = Styles(counts_heads=model_type is None or model_type in _BUILT_IN)
    if model_type == "phi3":
        plan |= _FUSED_MLP
    by_name = {name: style for pattern, style in plan.items() for name in _matches(pattern, modules)}
    # An embedding with peft's trainable tokens stays replicated, which does not affect its sibling layers.
    by_name = {n: style for n, style in by_name.items() if not is_hugging_face(modules[n], "TrainableTokensWrapper")}
    unsplittable = {name: style for name, style in by_name.items() if not _is_usable(modules[name], style)}
    parameters = dict(model.named_parameters())
    unsplittable |= {name: style for pattern, style in plan.items() for name in _matches(pattern, parameters)}
    # A rowwise layer's output is replicated. If it is not its module's last, that output would meet sharded heads.
    row_wise = [name for name, style in by_name.items() if style == "rowwise"]
    parents = Counter(name.rpartition(".")[0] for name in row_wise)
    unsplittable |= {name: "rowwise" for name in row_wise if parents[name.rpartition(".")[0]] > 1}
    left_whole = tuple(f"{name.rpartition('.')[0]}." for name in unsplittable)
    if unsplittable:
        name, style = next(iter(unsplittable.items()))
        styles.remarks.append(f"{name} cannot be split as {style!r}, so it and the layers beside it stay whole")
    styles.by_module = {
        modules[n]: s for n, s in by_name.items() if n not in unsplittable and not n.startswith(left_whole)
    }
    if model_type is not None:
        _style_vocabulary(model, styles.by_module)
    return styles


def _is_usable(module: nn.Module, style: str) -> bool:
    if not TENSOR_STYLE.fullmatch(style):
        return False
    return style.startswith(("replicate", "embedding")) or is_matrix(base_layer(module))


def _style_vocabulary(model: Any, styles: dict[nn.Module, str]) -> None:
    """Shards the embedding and the head by vocabulary, if every module that holds their weight is a plain one."""
    embedding, head = None, model.get_output_embeddings()
    with suppress(NotImplementedError):
        embedding = model.get_input_embeddings()
    for layer in (layer for layer in (embedding, head) if layer is not None):
        styles.pop(layer, None)
    for layer in (layer for layer in (embedding, head) if type(layer) is nn.Linear or isinstance(layer, nn.Embedding)):
        holders = [m for m in model.modules() if m._parameters.get("weight") is layer.weight]
        if all(m is head or m is embedding or (isinstance(m, nn.Embedding) and m in styles) for m in holders):
            styles |= {m: "embedding_rowwise" if isinstance(m, nn.Embedding) else "head" for m in holders}


def base_layer(module: Any) -> nn.Module:
    return module.get_base_layer() if is_hugging_face(module, "BaseTunerLayer") else module


def is_matrix(module: nn.Module) -> bool:
    return (isinstance(module, nn.Linear) or is_hugging_face(module, "Conv1D")) and "weight" in module._parameters
