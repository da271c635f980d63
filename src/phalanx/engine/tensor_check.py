"""Notices a wrong tensor plan: what every rank of a tensor group holds whole must come out the same on each."""

from collections.abc import Sequence

from phalanx.distributed.layout import Shard
from phalanx.distributed.mesh import Mesh
from phalanx.errors import UsageError
from phalanx.runtime.norm import sum_of_squares

_TOLERANCE = 0.01  # a GPU's sums vary in their last bits, and a missing one changes the first


def require_replicated_equal(mesh: Mesh, shards: Sequence[Shard], loss: float) -> None:
    """Compares the loss and the replicated parameters' gradients. Collective, and it waits for the device."""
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
