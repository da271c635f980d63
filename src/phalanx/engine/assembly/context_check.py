"""Builds the check that refuses a model whose sequences cannot be cut."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from phalanx.distributed.mesh import Mesh
from phalanx.engine.assembly.model_wrappers import ModelWrappers
from phalanx.engine.assembly.plan import EnginePlan
from phalanx.engine.rewind import Rewind
from phalanx.model.router_loss import in_trial
from phalanx.parallel.context.check import ContextCheck


def open_context_check(plan: EnginePlan, mesh: Mesh, wrappers: ModelWrappers, undo: ExitStack) -> ContextCheck | None:
    """Call it before `activate_shards`, while the parameters have their whole shapes."""
    if mesh.context.size == 1:
        return None
    rewind = Rewind(plan.model, None, mesh.device)

    @contextmanager
    def around_trial() -> Iterator[None]:
        with ExitStack() as stack, wrappers.with_whole_weights():
            stack.callback(rewind.keep_all())
            stack.callback(in_trial.reset, in_trial.set(True))
            yield

    check = ContextCheck(plan.model, wrappers.context, mesh, around_trial)
    if not plan.pipeline:  # which runs only in the engine's steps
        check.attach(undo)
    return check
