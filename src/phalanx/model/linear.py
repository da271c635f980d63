"""The backward pass of a linear layer, for the fused kernel, its compiled form and a pipeline's split backward."""

from collections.abc import Callable, Sequence

from torch import Tensor


def linear_backward(
    grad: Tensor,
    x: Tensor | None,
    weight: Tensor | None,
    *,
    needs_bias_grad: bool,
    matmul: Callable[[Tensor, Tensor], Tensor],
    weight_matmul: Callable[[Tensor, Tensor], Tensor | None] | None = None,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Returns the gradients of `x @ weight.T + bias` with respect to x, the weight and the bias.

    Without `weight` there is none for x, and without `x` none for the weight. `weight_matmul` replaces `matmul` for the
    weight's gradient, and returns None if it defers the work.
    """
    flat_grad = grad.reshape(-1, grad.shape[-1])
    x_grad = weight_grad = None
    if weight is not None:
        x_grad = matmul(flat_grad, weight).view(*grad.shape[:-1], weight.shape[1])
    if x is not None:
        weight_grad = (weight_matmul or matmul)(flat_grad.T, x.reshape(-1, x.shape[-1]))
    return x_grad, weight_grad, flat_grad.sum(0) if needs_bias_grad else None


def joined_rows(matrices: Sequence[Tensor]) -> Tensor | None:
    """Returns what `torch.cat` would, as a view without history, or None unless they lie end to end in memory."""
    first = matrices[0].detach()
    storage, end = first.untyped_storage(), first.storage_offset()
    for matrix in matrices:
        is_next = matrix.untyped_storage() is storage and matrix.storage_offset() == end
        if not (is_next and matrix.is_contiguous() and matrix.shape[1:] == first.shape[1:]):
            return None
        end += matrix.numel()
    columns = first.shape[1]
    return first.as_strided(((end - first.storage_offset()) // columns, columns), (columns, 1))
