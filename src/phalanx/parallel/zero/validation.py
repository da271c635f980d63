"""Refuses, before anything is changed, a model that cannot be trained correctly."""

from torch import Tensor, jit, nn

from phalanx.errors import UsageError
from phalanx.parallel.zero.parameters import NO_ACCUMULATION, ManagedParameter
from phalanx.parallel.zero.registry import ParamRegistry
from phalanx.runtime.torch_private import BatchNormBase


def check_model(model: nn.Module, stage: int) -> dict[str, str]:
    """Returns the facts about the model that must be the same on all ranks."""
    if not isinstance(model, nn.Module):
        raise UsageError(f"the model should be a torch.nn.Module, not {type(model).__name__}")
    for name, module in model.named_modules():
        if complaint := _module_complaint(module, stage):
            raise UsageError(f"{f'module {name}' if name else 'the model'} {complaint}")
    owners: dict[int, str] = {}
    for name, parameter in model.named_parameters():
        if complaint := _parameter_complaint(parameter):
            raise UsageError(f"parameter {name} {complaint}")
        if (
            parameter.numel()
            and not parameter.is_meta
            and (owner := owners.setdefault(parameter.data_ptr(), name)) != name
        ):
            raise UsageError(
                f"parameters {owner} and {name} share memory but are two objects; to tie them, assign one "
                "parameter to both modules"
            )
    facts = {
        f"parameter {name}": _describe(p, "trainable" if p.requires_grad else "frozen")
        for name, p in model.named_parameters()
    }
    for name, buffer in model.named_buffers():
        facts[f"buffer {name}"] = _describe(buffer)
    return facts


def _describe(tensor: Tensor, *details: str) -> str:
    text = " ".join([str(tuple(tensor.shape)), str(tensor.dtype), *details])
    return f"{text} on the meta device" if tensor.is_meta else text


def check_additions(registry: ParamRegistry, stage: int, *, is_split: bool) -> dict[str, str]:
    """Like `check_model`, for what was unfrozen or added since. `is_split` means that ranks run different parts."""
    model, newcomers = registry.model, registry.newcomers()
    for name in (name for name, parameter in newcomers.items() if parameter in registry.codecs):
        raise UsageError(
            f"parameter {name} is stored quantized, so it cannot be unfrozen; make it trainable before the engine"
        )
    added = {name: parameter for name, parameter in newcomers.items() if parameter not in registry.origins}
    for name, parameter in added.items():
        owner = model.get_submodule(name.rpartition(".")[0])
        if not registry.origins.keys() <= set(model.parameters()):
            complaint = (
                "was added or replaced, and another parameter has left the model; close the engine and build a new one"
            )
        elif is_split:
            complaint = (
                "was added after the model was split into stages, parts of layers or experts; "
                "add it frozen before building the engine, and unfreeze it when it should train"
            )
        elif isinstance(owner, BatchNormBase):
            complaint = (
                "belongs to a new BatchNorm, which the ranks cannot synchronize; add it before building the engine"
            )
        elif parameter.is_meta:
            complaint = "was added on the meta device; give it values"
        elif not (complaint := _parameter_complaint(parameter) or _module_complaint(owner, stage) or ""):
            continue
        raise UsageError(f"parameter {name} {complaint}")
    return {
        f"parameter {name}": f"new with shape {tuple(p.shape)} {p.dtype}, requires_grad={p.requires_grad}"
        if name in added
        else "unfrozen"
        for name, p in newcomers.items()
    }


def _module_complaint(module: nn.Module, stage: int) -> str | None:
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return f"is wrapped in {type(module).__name__}; give the engine the plain model"
    if "_orig_mod" in module._modules or module._compiled_call_impl is not None:
        return "is compiled; give the engine the plain model, and set `compile: true` in its config"
    if isinstance(module, jit.ScriptModule) and stage == 3 and next(module.parameters(), None) is not None:
        return "is TorchScript, whose parameters cannot be gathered on use; use the plain module or zero.stage 2"
    if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
        return "has max_norm, which rewrites its weight from each rank's own batch; remove it"
    return None


def _parameter_complaint(parameter: nn.Parameter) -> str | None:
    if isinstance(parameter, ManagedParameter):
        return "already belongs to an engine; a model is wrapped once, so close that engine first"
    if isinstance(parameter, nn.UninitializedParameter):
        return "is lazy and has no shape yet; run the model once before wrapping it"
    if type(parameter).__name__ == "WeightWithDynamicFloat8CastTensor":
        return "is made for FSDP's float8 all-gather; convert the model without torchao's enable_fsdp_float8_all_gather"
    if type(parameter) is not nn.Parameter or parameter.is_sparse:
        return f"is a {type(parameter).__name__} with a storage of its own; only plain dense parameters are supported"
    if parameter._post_accumulate_grad_hooks:
        return NO_ACCUMULATION
    if parameter.is_complex():
        return "is complex; store it as real numbers, with torch.view_as_real"
    return None
