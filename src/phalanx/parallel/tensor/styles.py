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
from phalanx.parallel.tensor.heads import head_width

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
_ATTENTION = {f"self_attn.{name}_proj": "colwise" for name in "qkv"} | {"self_attn.o_proj": "rowwise"}
_MLP = {"gate_proj": "colwise", "up_proj": "colwise", "down_proj": "rowwise"}
_FUSED_MLP = {"mlp.gate_up_proj": "packed_colwise", "mlp.down_proj": "rowwise"}
# These families' own plans split only the embedding, or all-gather inside the MLP.
_ADDED = {
    **dict.fromkeys(("phi3", "glm", "glm4"), _FUSED_MLP),
    **dict.fromkeys(("falcon_h1", "hunyuan_v1_dense"), _ATTENTION | _MLP),
    "gpt_oss": _ATTENTION | {"self_attn.sinks": "colwise"},
    "diffllama": _MLP,  # its attention subtracts one half of the heads from the other
}
# transformers' styles, where ours have another name. Routed experts are for expert parallelism to divide.
_TRANSLATED = {
    "unit_colwise": "colwise",
    "unit_rowwise": "rowwise",
    "colwise_rep": "colwise_gather_output",
    "rowwise_rep": "rowwise_split_input",
    **dict.fromkeys(("local_params", "embedding_colwise", "moe_tp_experts"), "replicate"),
}


@dataclass
class Styles:
    by_module: dict[nn.Module, str] = field(default_factory=dict)
    sliced: list[tuple[nn.Module, str]] = field(default_factory=list)  # parameters with a row for each head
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
    parameters = _places(modules)
    for pattern, style in plan.items():
        if not (found := _matches(pattern, modules)) and (rows := _matches(pattern, parameters)):
            if style != "colwise" or not all(_has_rows(*parameters[name]) for name in rows):
                raise ConfigError(
                    f"tensor.plan: {rows[0]} is a parameter; only one with a row for each head or feature can have a "
                    "style, which is colwise, and a layer's style goes on the layer"
                )
            styles.sliced += [parameters[name] for name in rows]
        elif not found:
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


def _places(modules: Mapping[str, nn.Module]) -> dict[str, tuple[nn.Module, str]]:
    """Returns each parameter's module and key, by its name."""
    return {f"{n}.{key}": (m, key) for n, m in modules.items() for key, _ in m.named_parameters(recurse=False)}


def _has_rows(module: nn.Module, key: str) -> bool:
    return getattr(module, key).dim() in (1, 2) and not (is_matrix(module) or isinstance(module, nn.Embedding))


def _automatic_styles(model: Any, modules: dict[str, nn.Module]) -> Styles:
    model_type = model.config.model_type if is_hugging_face(model, "PreTrainedModel") else None
    plan = dict(_BUILT_IN.get(model_type or "") or getattr(model, "tp_plan", None) or {})
    if not plan or (model_type in ("gpt2", "bert") and getattr(model.config, "add_cross_attention", False)):
        raise ConfigError(
            f"tensor.plan: {type(model).__name__} has no plan of its own; give one, as docs/reference/tensor.md shows"
        )
    styles = Styles(counts_heads=model_type is None or model_type in _BUILT_IN)
    plan = {pattern: _TRANSLATED.get(style, style) for pattern, style in plan.items()} | _ADDED.get(
        model_type or "", {}
    )
    by_name = {name: style for pattern, style in plan.items() for name in _matches(pattern, modules)}
    # An embedding with peft's trainable tokens stays replicated, which does not affect its sibling layers.
    by_name = {n: style for n, style in by_name.items() if not is_hugging_face(modules[n], "TrainableTokensWrapper")}
    unsplittable = {name: style for name, style in by_name.items() if not _is_usable(modules[name], style)}
    parameters = _places(modules)
    on_parameters = {name: style for pattern, style in plan.items() for name in _matches(pattern, parameters)}
    sliced = [name for name, style in on_parameters.items() if style == "colwise" and _has_rows(*parameters[name])]
    unsplittable |= {name: style for name, style in on_parameters.items() if name not in sliced}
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
    styles.sliced = [parameters[name] for name in sliced if not name.startswith(left_whole)]
    if model_type is not None:
        _style_vocabulary(model, styles.by_module)
        for parent in modules.values():
            _style_overlooked(parent, styles)
    return styles


def _style_overlooked(parent: nn.Module, styles: Styles) -> None:
    """Styles what many of transformers' plans leave out: a learned activation, and the norms of the heads."""
    children, width = dict(parent.named_children()), head_width(parent)
    matrices = {styles.by_module.get(child) for child in children.values() if is_matrix(base_layer(child))}
    if matrices not in ({"colwise", "rowwise"}, {"packed_colwise", "rowwise"}):
        return
    for name, child in children.items():
        places = _places(dict(child.named_modules())).values()
        shapes = {getattr(*place).shape for place in places}
        if child in styles.by_module or len(shapes) != 1:
            continue
        (shape,) = shapes
        if shape == (width,) or (name.startswith("act") and shape.numel() == 1):
            styles.by_module[child] = "replicated_with_grad_allreduce"
        elif shape[1:] == (width,):
            styles.sliced += places


def _is_usable(module: nn.Module, style: str) -> bool:
    if style != "mla_kv_a_proj" and not TENSOR_STYLE.fullmatch(style):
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
