"""`compile: true`: compiles a model block by block, so that all blocks of one kind share their graphs.

The compiler sees none of the engine. For the length of a call, a block has plain tensors for parameters, and the
engine's wrappers inside it are either taken off or hidden. So collectives stay outside every graph, in their order.
The compiler fuses norms, activations and rotary embeddings itself, and keeps our attention and matmul as operators.
"""

import os
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from phalanx.model.huggingface import passes_cache
from phalanx.model.patching import Order, forward_in_graph, wrap_method
from phalanx.runtime.mounts import file_system_of
from phalanx.runtime.torch_private import (
    current_function_mode,
    default_inductor_cache,
    guarding_module_hooks,
    pop_mode_temporarily,
)

_SHARED_FILE_SYSTEMS = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "cifs", "smb", "wekafs", "panfs", "fuse")


class _Unview(torch.autograd.Function):
    """Returns the same memory, but not as a view: the compiler would look at a view's base, and at its `.grad`."""

    @staticmethod
    def forward(ctx: Any, value: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return value.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        return grads[0]


class Compiler:
    """Wraps the modules so that they run through torch.compile."""

    def __init__(self, modules: Iterable[nn.Module], undo: ExitStack) -> None:
        self.needs_calls: Callable[[nn.Module], bool] = lambda _: False  # whether a pipeline must see inside it
        self.needs_casts: Callable[[nn.Module, Any], bool] = lambda *_: False  # for arguments wider than its weights
        self.hidden: Collection[nn.Parameter] = ()  # those that only a wrapper outside the graph reads
        self._compile = cache(torch.compile)
        self._modules = list(dict.fromkeys(modules))
        for module in self._modules:
            wrap_method(module, "forward", partial(self._call, module), undo, Order.COMPILE, role="optional")
        if self._modules:
            keep_cache_on_node()

    @contextmanager
    def suspended(self) -> Iterator[None]:
        previous, self.needs_calls = self.needs_calls, lambda _: True
        try:
            yield
        finally:
            self.needs_calls = previous

    def _call(self, module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.needs_calls(module) or passes_cache(args, kwargs) or self.needs_casts(module, (args, kwargs)):
            return forward(*args, **kwargs)
        with ExitStack() as undo:
            while type(current_function_mode()).__module__.startswith("phalanx."):
                undo.enter_context(pop_mode_temporarily())
            undo.enter_context(guarding_module_hooks())  # or blocks lose hooks
            views = cache(lambda parameter: _Unview.apply(parameter.view_as(parameter)))  # ZeRO-3 all-gathers here
            for inner in module.modules():
                parameters = {key: p for key, p in inner._parameters.items() if isinstance(p, nn.Parameter)}
                parameters = {key: p for key, p in parameters.items() if p not in self.hidden}
                undo.callback(inner._parameters.update, parameters)
                inner._parameters.update({key: views(parameter) for key, parameter in parameters.items()})
                if inner is not module and "forward" in vars(inner):
                    in_graph = forward_in_graph(inner, Order.RECOMPUTE)
                    undo.callback(vars(inner).__setitem__, "forward", vars(inner).pop("forward"))
                    if in_graph:
                        vars(inner)["forward"] = in_graph
            return self._compile(forward_in_graph(module, Order.COMPILE, is_whole_graph=True))(*args, **kwargs)


def keep_cache_on_node() -> None:
    """Moves Inductor's cache off a network file system, unless the user chose its folder.

    Ranks on many nodes that lock one folder there stall each other.
    """
    default = default_inductor_cache()
    if os.environ.get("TORCHINDUCTOR_CACHE_DIR", default) == default:
        folders = (Path(folder) for folder in (tempfile.gettempdir(), "/tmp", "/var/tmp", "/dev/shm"))
        writable = (folder for folder in folders if os.access(folder, os.W_OK))
        local = next((f for f in writable if not file_system_of(f).startswith(_SHARED_FILE_SYSTEMS)), None)
        if local:
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(local / Path(default).name)
