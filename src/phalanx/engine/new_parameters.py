"""Follows a script that unfreezes a parameter, or adds one such as an adapter's, while the engine is open."""

from phalanx.checkpoint import Saver, share_buffers
from phalanx.distributed.consistency import first_different
from phalanx.distributed.mesh import Mesh
from phalanx.errors import UsageError
from phalanx.model.precision import DTYPES, compute_dtypes
from phalanx.optim.updater import Updater
from phalanx.parallel.zero import ShardedModel, check_additions

_CALL = "a call after parameters were unfrozen or added"


class NewParameters:
    def __init__(self, mesh: Mesh, zero: ShardedModel, updater: Updater, saver: Saver) -> None:
        self._mesh, self._zero, self._updater, self._saver = mesh, zero, updater, saver

    def admit(self) -> None:
        """Takes in new parameters before an engine call.

        If there are any it is collective; a refusal changes nothing.
        """
        mesh, zero, registry = self._mesh, self._zero, self._zero.registry
        if not registry.newcomers():
            return
        facts = self._mesh.sync.synchronize_after(_CALL, self._check)
        if odd := first_different(facts):
            name = next(name for name in {**facts[0], **facts[odd]} if facts[0].get(name) != facts[odd].get(name))
            here, there = (each.get(name, "unchanged") for each in (facts[0], facts[odd]))
            raise UsageError(f"{name} is {here} on rank 0 and {there} on rank {odd}; change the model on all alike")
        zero.require_no_partial_write()
        self._saver.finish()
        zero.regroup(compute_dtypes(registry.model, DTYPES[mesh.precision]))
        share_buffers(registry.model, mesh)
        self._updater.follow(zero.trainable_shards, zero.names)

    def _check(self) -> dict[str, str]:
        mesh, zero = self._mesh, self._zero
        if zero.reducer.unused_mask is not None:
            raise UsageError(
                "parameters were unfrozen or added while the engine held gradients; change the model between steps, "
                "or call engine.zero_grad()"
            )
        is_split = mesh.pipeline_size > 1 or mesh.tensor_size > 1 or mesh.expert_size > 1
        return check_additions(zero.registry, zero.stage, is_split=is_split)
