"""Merges a LoRA model into the plain model that computes the same. peft merges each layer on a shadow copy."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from phalanx.checkpoint.hf.shadow_copies import Unwrapped, shadow_copy
from phalanx.checkpoint.lazy import Latest, LazyTensor
from phalanx.errors import UsageError, failing_as
from phalanx.model.huggingface import is_hugging_face


def merged_state(model: nn.Module, lazy: Callable[[Tensor], LazyTensor]) -> tuple[Any, dict[str, LazyTensor], bool]:
    """Returns the plain model, its state, and whether weights that were tied now differ.

    An adapter on one side of a tie changes that side alone. `merge_and_unload` would change both.
    """
    for name, config in getattr(model, "peft_config", {}).items():
        if config.peft_type != "LORA":
            raise UsageError(f"only LoRA can be merged, and adapter '{name}' is a {type(config).__name__}")
    plain, latest = Unwrapped(model, trained=True), Latest()
    if not plain.layers:
        raise UsageError(f"merge=True is for a model with a LoRA adapter, and this {type(model).__name__} has none")
    state = {name: lazy(tensor) for name, tensor in plain.model.state_dict(keep_vars=True).items()}
    tables: dict[Any, LazyTensor] = {}  # merged with their trainable tokens, which a tied head shares
    for path, module in plain.model.named_modules(remove_duplicate=False):
        if (layer := plain.layers.get(module)) is not None:
            _require_mergeable(path, layer)
            merge = partial(_merge, path, layer, lazy)
            for name, parameter in module.named_parameters(recurse=False):
                before = lazy(parameter)
                state[f"{path}.{name}"] = LazyTensor(before.dtype, before.shape, partial(latest.read, merge, name))
            if is_hugging_face(layer, "TrainableTokensLayer"):
                state[f"{path}.weight"] = tables.setdefault(layer.tied_adapter or layer, state[f"{path}.weight"])
    return plain.model, state, _breaks_a_tie(Unwrapped(model).model, state)


def _require_mergeable(path: str, layer: Any) -> None:
    known = is_hugging_face(layer, "LoraLayer") and is_hugging_face(
        layer, "Linear", "Embedding", "_ConvNd", "ParamWrapper"
    )
    if not (known or is_hugging_face(layer, "TrainableTokensLayer")):
        raise UsageError(f"{path} cannot be merged, since its adapter is a {type(layer).__name__}")
    if getattr(layer, "parameter_name", "weight") not in layer.get_base_layer()._parameters:
        raise UsageError(f"{path} cannot be merged, since its weight is computed from other parameters")


def _merge(path: str, layer: nn.Module, lazy: Callable[[Tensor], LazyTensor]) -> dict[str, Tensor]:
    whole = shadow_copy(layer, lambda tensor: lazy(tensor).read(()))
    with failing_as(UsageError, f"{path} cannot be merged"):
        while is_hugging_face(whole, "BaseTunerLayer"):  # one module's parameters may each have a wrapper
            whole.merge()
            whole = whole.base_layer
    return dict(whole.named_parameters(recurse=False))


def _breaks_a_tie(original: Any, state: dict[str, LazyTensor]) -> bool:
    if not is_hugging_face(original, "PreTrainedModel"):
        return False
    before = original.state_dict(keep_vars=True)
    for name, source in original.get_expanded_tied_weights_keys(all_submodels=True).items():
        if before[name] is before[source] and state[name] is not state[source]:
            if original.config.is_encoder_decoder:  # there the setting can also scale the output, as in T5
                raise UsageError(f"{name} and {source} cannot be merged, since they are tied and were trained apart")
            return True
    return False
