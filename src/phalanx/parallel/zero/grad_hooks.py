"""Shows a script's gradient hooks the whole gradient of a parameter that tensor parallelism has split."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

from torch import Tensor, nn

from phalanx.distributed.layout import TensorSplit

Hook = Callable[[Tensor], Tensor | None]
Join = Callable[[nn.Parameter, Tensor], Tensor]  # all-gathers a tensor of the parameter's local shape


@contextmanager
def whole_gradients(splits: Mapping[nn.Parameter, TensorSplit], join: Join) -> Iterator[None]:
    """Wraps the hooks for one backward pass. Each keeps its key, so that its handle can still remove it."""
    replaced = []
    for parameter, split in splits.items():
        for key, hook in (hooks := parameter._backward_hooks or {}).items():
            hooks[key] = partial(_on_whole, hook, split, partial(join, parameter))
            replaced.append((hooks, key, hook))
    try:
        yield
    finally:
        for hooks, key, hook in replaced:
            if key in hooks:
                hooks[key] = hook


def _on_whole(hook: Hook, split: TensorSplit, join: Callable[[Tensor], Tensor], grad: Tensor | None) -> Tensor | None:
    if grad is None:
        return None
    whole = join(grad.detach().to_dense().contiguous())
    result = hook(whole)
    ours = split.cut(whole if result is None else result)  # a hook may also write in place
    return ours.to_sparse(grad.sparse_dim()) if grad.is_sparse else ours
