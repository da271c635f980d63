"""Initializes a model from rank 0's weights, from files or with `init`. No rank holds more than a few at a time.

Every rank runs `init` on the CPU from rank 0's random state, in the order of `Module.apply`. A parameter
becomes whole when `init` first touches it, and each rank keeps its part. So every layout starts from the
weights that `model.apply(init)` gives in one process.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, ClassVar, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from phalanx.checkpoint.hf.new_weights import Init, completed
from phalanx.distributed import LocalWork, run_or_raise
from phalanx.distributed.mesh import Mesh
from phalanx.distributed.shared_errors import BUILDING
from phalanx.errors import UsageError, failing_as, some
from phalanx.model.quantization import BlockCodec
from phalanx.parallel.zero import ShardedModel, UninitializedShard
from phalanx.record import recorder
from phalanx.runtime.buffers import as_bytes, bytes_to_read, is_shared
from phalanx.runtime.torch_private import DisableTorchFunctionSubclass, swap_tensor_impl, tree_leaves

_UNSET = 0xFF  # in every byte, it is NaN in every floating type


@runtime_checkable
class Weights(Protocol):
    """Values in files, for the model's own parameters and buffers."""

    name: str

    @property
    def codecs(self) -> Mapping[nn.Parameter, BlockCodec]:
        """The codec of each parameter that `read_packed` can read."""

    def holds(self, tensor: Tensor) -> bool: ...

    def read_packed(self, parameter: Tensor) -> Tensor: ...

    def read(self, tensor: Tensor, region: tuple[slice, ...]) -> Tensor:
        """Reads a slice of a tensor, on the CPU, in any type."""

    def rebuild(self, module: nn.Module) -> None:
        """Sets what files never hold: this module's computed buffers, or its new adapter."""

    def finish(self) -> None:
        """Gives the model what the files hold besides tensors. Nothing is refused after it."""


def check_sources(model: nn.Module, *, weights: bool, init: bool) -> dict[str, str]:
    """Returns the facts that must be the same on all ranks."""
    empty = [name for name, tensor in _named_tensors(model) if tensor.is_meta]
    if empty and not (weights or init):
        raise UsageError(f"{empty[0]} is on the meta device; give the engine `weights` or `init`")
    return {"`weights`": "given" if weights else "absent", "`init`": "given" if init else "absent"}


def initialize_weights(zero: ShardedModel, mesh: Mesh, weights: Weights | None, init: Init | None) -> None:
    """Sets every master and buffer. Collective; after a refusal the model is as it was."""
    model = zero.registry.model
    stored = {tensor for _, tensor in _named_tensors(model) if weights and weights.holds(tensor)}
    unset = {tensor for _, tensor in _named_tensors(model) if tensor.is_meta and tensor not in stored}
    if init and not weights and not unset:
        raise UsageError(
            "`init` is for a model on the meta device, and this one has its values; call model.apply(init)"
        )
    for parameter in model.parameters():
        if not parameter.is_meta and parameter not in stored:
            zero.put(parameter, parameter.detach())
    inits = [*([weights.rebuild] if weights else []), *([completed(init, model)] if init else [])]
    with ExitStack() as undo:
        for module in (m for m in model.modules() if not isinstance(m, torch.jit.ScriptModule)):  # `init` may assign
            undo.callback(module._parameters.update, dict(module._parameters))
            undo.callback(module._buffers.update, dict(module._buffers))
        for buffer in model.buffers():
            if buffer.is_meta or buffer in stored:
                real = torch.empty(buffer.shape, dtype=buffer.dtype)
                as_bytes(real).fill_(_UNSET)
                swap_tensor_impl(buffer, real)
                undo.callback(swap_tensor_impl, buffer, real)
        if weights:
            run_or_raise(mesh.host, BUILDING, None if mesh.idle else _read(zero, weights, stored))
            _read_quantized(zero, mesh, weights, stored)
        if unset:
            with _rank_0s_random_state(mesh):
                for each in inits:
                    left = _Initializer(zero, mesh, unset).run(each)
                    unset = {tensor for name, tensor in _named_tensors(model) if name in left}
            if left:
                raise UsageError(_complaint(list(left), weights, init))
        if weights:
            weights.finish()
        if stranded := _meta_attributes(model):
            names = some(list(stranded))
            mesh.warn(f"{names} stayed on the meta device, being neither parameter nor buffer; set it anew")
        for name, tensor in stranded.items():
            tensor.__class__ = type("Tensor", (_MetaAttribute,), {"attribute": name})
        undo.pop_all()


def _read(zero: ShardedModel, weights: Weights, stored: set[Tensor]) -> LocalWork:
    for shard in zero.shards:
        if shard.parameter in stored and shard.master.numel:
            for start, values in shard.placement.read(shard.part, partial(weights.read, shard.parameter)):
                yield shard.master.part(start, values.numel()).put(values)
    for buffer in zero.registry.model.buffers():
        if buffer in stored:
            yield buffer.copy_(weights.read(buffer, (slice(None),) * buffer.dim()))


def _read_quantized(zero: ShardedModel, mesh: Mesh, weights: Weights, stored: set[Tensor]) -> None:
    """Reads each quantized weight as the files have packed it, or else quantizes it as it is read. Collective."""
    sources, in_files = {}, weights.codecs
    for parameter, codec in zero.registry.codecs.items():
        if parameter not in stored:
            continue
        read = partial(weights.read, parameter)
        if in_files.get(parameter) == codec:
            sources[parameter] = partial(weights.read_packed, parameter)
            continue
        sources[parameter] = partial(zero.quantized.encode, parameter, read)
        if mesh.rank == 0:
            zero.quantized.read_originals_from(parameter, read, weights.name)
    if sources:
        zero.quantized.load(sources)


class _Initializer:
    """One pass over the modules. What it writes to a tensor that has its values from elsewhere is dropped."""

    def __init__(self, zero: ShardedModel, mesh: Mesh, unset: set[Tensor]) -> None:
        self._zero, self._mesh, self._model, self._unset = zero, mesh, zero.registry.model, unset
        self._whole: dict[nn.Parameter, Tensor] = {}
        self._complete: dict[nn.Parameter, bool] = {}  # of those that were touched
        self._versions = {buffer: buffer._version for buffer in self._model.buffers() if buffer in unset}

    @torch.no_grad()
    def run(self, init: Init) -> dict[str, None]:
        """Returns the names of what is still without values. Collective."""
        blank = type("Parameter", (UninitializedShard,), {"read": self._read, "check_unchanged": lambda: None})
        names = {module: name or "the model" for name, module in self._model.named_modules()}
        with ExitStack() as restore:
            restore.callback(delattr, blank, "read")
            for parameter in self._model.parameters():
                restore.callback(setattr, parameter, "__class__", type(parameter))
                parameter.__class__ = blank
            for module in names if self._unset else ():
                for name, buffer in module.named_buffers(recurse=False):
                    if buffer not in self._unset:
                        restore.callback(module._buffers.__setitem__, name, buffer)
                        module._buffers[name] = buffer.clone()
            order: list[nn.Module] = []
            self._model.apply(order.append)
            # The ranks synchronize after each module, so that idle ones see progress and hear of errors.
            for module in [m for m in order if any(tensor in self._unset for _, tensor in _named_tensors(m))]:
                run_or_raise(
                    self._mesh.host, BUILDING, None if self._mesh.idle else self._visit(module, names[module], init)
                )
        return dict.fromkeys(run_or_raise(self._mesh.host, BUILDING, self._left() if self._mesh.rank == 0 else None)[0])

    def _visit(self, module: nn.Module, name: str, init: Init) -> LocalWork:
        with failing_as(UsageError, f"{name} could not be initialised"):
            init(module)
        for parameter in list(self._whole):
            self._put_away(parameter)
        yield

    def _left(self) -> LocalWork:
        for name, parameter in self._model.named_parameters():
            if parameter not in self._zero.names:
                raise UsageError(f"`init` replaced parameter {name}, which the optimizer holds; set it in place")
        yield
        return [name for name, tensor in _named_tensors(self._model) if self._is_unset(tensor)]

    def _read(self, parameter: nn.Parameter) -> Tensor:
        if parameter not in self._whole:
            for other in [other for other in self._whole if not is_shared(self._whole[other])]:
                self._put_away(other)
            dtype = self._zero.registry.origins[parameter][1]
            if parameter in self._unset and parameter not in self._complete:
                as_bytes(whole := torch.empty(parameter.shape, dtype=dtype)).fill_(_UNSET)
            else:
                whole = self._zero.gather(parameter, dtype).clone()
            self._whole[parameter] = whole
        return self._whole[parameter].detach()

    def _put_away(self, parameter: nn.Parameter) -> None:
        recorder.progress()
        whole = self._whole.pop(parameter)
        if parameter in self._unset:
            is_complete = not whole.isnan().any()
            if is_complete or parameter not in self._zero.registry.codecs:  # which cannot mark an element as unset
                self._complete[parameter] = is_complete
                self._zero.keep_part(parameter, whole)

    def _is_unset(self, tensor: Tensor) -> bool:
        if tensor not in self._unset or not tensor.numel():
            return tensor.is_meta and not isinstance(tensor, nn.Parameter) and tensor.numel() > 0
        if isinstance(tensor, nn.Parameter):
            return not self._complete.get(tensor)
        if tensor.is_floating_point():
            return bool(tensor.isnan().any())
        return tensor._version == self._versions[tensor] and bool((bytes_to_read(tensor) == _UNSET).all())


@contextmanager
def _rank_0s_random_state(mesh: Mesh) -> Iterator[None]:
    """Runs with rank 0's random state. Ranks that were seeded like rank 0 keep its end state, and others their own."""

    def from_rank_0() -> Tensor:
        mesh.host.broadcast(state := torch.get_rng_state(), 0, what="broadcast of the random state").wait()
        return state

    own, start = torch.get_rng_state(), from_rank_0()
    torch.set_rng_state(start)
    yield
    end = from_rank_0()
    torch.set_rng_state(end if torch.equal(own, start) else own)


def _complaint(left: list[str], weights: Weights | None, init: Init | None) -> str:
    what = some(left)
    if not weights:
        return f"`init` left {what} without values; on the meta device it must set every parameter and buffer"
    advice = ", nor has `init`" if init else "; if that part is new, give `init`, such as a model's own `_init_weights`"
    return f"{weights.name} has no values for {what}{advice}"


class _MetaAttribute(Tensor):
    """A tensor attribute on the meta device. A matmul with a plain one would return uninitialised memory."""

    attribute: ClassVar[str]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with DisableTorchFunctionSubclass():
            if any(isinstance(leaf, Tensor) and not leaf.is_meta for leaf in tree_leaves((args, kwargs))):
                raise UsageError(
                    f"{cls.attribute} was made on the meta device, and has no values; register it as a buffer and "
                    "give `init`, or set it anew after building the engine"
                )
        return super().__torch_function__(function, types, args, kwargs)


def _meta_attributes(model: nn.Module) -> dict[str, Tensor]:
    """Finds plain tensor attributes on the meta device, except those that a hook recomputes, as weight norm's does."""
    modules = [(name, module) for name, module in model.named_modules() if not module._forward_pre_hooks]
    attributes = ((f"{name}.{key}".lstrip("."), value) for name, m in modules for key, value in vars(m).items())
    return {name: value for name, value in attributes if type(value) is Tensor and value.is_meta}


def _named_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from module.named_parameters()
    yield from module.named_buffers()
