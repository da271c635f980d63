"""Explains the errors of native code that cannot be served a sharded parameter."""

from collections.abc import Iterator
from contextlib import contextmanager

from phalanx.errors import UsageError

_EXPLANATIONS = {
    "Cannot access data pointer of Tensor": (
        "native code, such as to_dlpack or an extension, asked for the memory of a parameter that this rank does not "
        "hold whole; pass `weight.view_as(weight)`, which fetches it, or use zero.stage 2 without a pipeline"
    ),
    "don't yet support saved tensor hooks": (
        "torch.func's grad, vjp, jacrev and hessian cannot run under the saved-tensor hooks of ZeRO-3, a "
        "pipeline or quantized weights; use torch.autograd.grad, or zero.stage 2 with neither"
    ),
}


@contextmanager
def explaining_native_errors() -> Iterator[None]:
    """Restates such an error in a forward or backward pass, since torch's names neither cause nor remedy."""
    try:
        yield
    except RuntimeError as error:
        for symptom, explanation in _EXPLANATIONS.items():
            if symptom in str(error):
                raise UsageError(explanation) from error
        raise
