"""What every rank of a tensor or context group holds whole must come out the same on each."""

import math
from collections.abc import Sequence

from phalanx.distributed.grid import CONTEXT
from phalanx.distributed.layout import Shard
from phalanx.distributed.mesh import Mesh
from phalanx.errors import UsageError
from phalanx.runtime.norm import sum_of_squares

_TOLERANCE = 0.01  # a GPU's sums vary in their last bits, and a missing one changes the first
_LOSS_TOLERANCE = 2e-6  # an auxiliary term is small, and context ranks compute the loss from the same bits


def require_replicated_equal(mesh: Mesh, shards: Sequence[Shard], loss: float) -> None:
    """Compares the loss and the replicated parameters' gradients. Collective, and it waits for the device."""
    if mesh.context_size > 1:
        require_whole_loss(mesh, loss)
    if mesh.tensor_size > 1:
        _require_fitting_plan(mesh, shards, loss)


def require_whole_loss(mesh: Mesh, loss: float) -> None:
    """Compares the loss between the ranks of each context group. Collective."""
    losses = mesh.sync.synchronize("a comparison of the context ranks", loss if math.isfinite(loss) else 0.0)
    for first, *others in mesh.grid.groups(CONTEXT):
        for rank in (r for r in others if not math.isclose(losses[r], losses[first], rel_tol=_LOSS_TOLERANCE)):
            raise UsageError(
                f"context.size: the loss differs between ranks {first} and {rank}, which share each sequence. A value "
                "that a block computes or keeps covers only its rank's tokens; compute such a term from the block's "
                "output, and draw any random numbers of the loss from a seed that both ranks have"
            )


def _require_fitting_plan(mesh: Mesh, shards: Sequence[Shard], loss: float) -> None:
    whole = [(s.placement.names[0], s.grad) for s in reversed(shards) if s.grad and not s.placement.split]
    found = {"the loss": loss}
    for name, grad in whole:
        squares = sum(float(sum_of_squares([run.read(mesh.device)], mesh.device)) for _, run in grad.runs(16 << 20))
        found[f"the gradient of {name}"] = squares**0.5
    first = mesh.tensor_host.exchange(found, what="a comparison of whole values")[0]
    noise = 1e-4 * max(list(found.values())[1:], default=0)
    odd = (what for what in found if abs(found[what] - first.get(what, 0)) > _TOLERANCE * abs(found[what]) + noise)
    for what in filter(None, mesh.sync.synchronize("a comparison of the tensor ranks", next(odd, None))):
        raise UsageError(
            f"tensor.plan does not fit the model: {what} differs between the ranks of a tensor group. A rowwise layer "
            "must follow each colwise one, and a module between them needs replicated_with_grad_allreduce"
        )
