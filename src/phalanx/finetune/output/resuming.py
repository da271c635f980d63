"""Resumes a job from its checkpoints, or says in the job's own terms why it cannot."""

from contextlib import suppress
from functools import partial

from pydantic import ValidationError

from phalanx.checkpoint.catalog import DamageError, checkpoints_in
from phalanx.checkpoint.loading import Checkpoint
from phalanx.errors import ClusterError, UsageError
from phalanx.finetune.guard.state import Rollback
from phalanx.finetune.job_group import JobGroup, JobStopped
from phalanx.finetune.output.folder import OutputFolder
from phalanx.finetune.output.history import History, changes_on_resuming, changes_updates, new_history
from phalanx.finetune.preparation import PreparedJob


def resume(run: PreparedJob, output: OutputFolder, group: JobGroup, rollbacks: list[Rollback]) -> History:
    """Loads the newest checkpoint, if any, and returns the job's history. Collective.

    `rollbacks` are given when one has just been decided, which no checkpoint knows of yet.
    """
    now = new_history(run, group.size)
    now.guard.rollbacks = rollbacks
    if not group.broadcast_result("looking for checkpoints", lambda: bool(checkpoints_in(output.checkpoints))):
        return now
    built = [{key: value for key, value in each.items() if key != "params"} for each in run.optimizer.param_groups]
    then = _load(run, output, group)
    changes = group.run_on_all("comparing the settings", partial(changes_on_resuming, then, run))
    for param_group, settings in zip(run.optimizer.param_groups, built, strict=True):
        param_group.update(settings)  # the checkpoint has brought back its own
    only_export = then.step == run.steps and not then.unvalidated
    group.log(f"resuming after step {then.step} of {run.steps}" + ("; only the export is left" if only_export else ""))
    if then.ranks != group.size:
        changes.insert(0, f"ranks were {then.ranks} and are now {group.size}")
    for change in changes:
        group.log(f"changed: {change}")
    then.guard.rollbacks = rollbacks or _rollbacks_that_stand(then, run, group)
    now.best = _best_that_stand(then, run, output, group)
    return now.model_copy(update={key: getattr(then, key) for key in ("step", "updates", "unvalidated", "guard")})


def _best_that_stand(then: History, run: PreparedJob, output: OutputFolder, group: JobGroup) -> list[tuple[int, float]]:
    """Returns the best steps so far, up to the last whose checkpoint is still there."""
    if not run.job.keeps_best:
        return []
    held = group.broadcast_result("looking for checkpoints", lambda: [s for _, s in checkpoints_in(output.checkpoints)])
    last = max((step for step, _ in then.best if step in held), default=0)
    if then.best and last != then.best_step():
        group.log(
            f"warning: the checkpoint of the best step, {then.best_step()}, is gone, so that step no longer counts"
        )
    return [(step, loss) for step, loss in then.best if step <= last]


def _rollbacks_that_stand(then: History, run: PreparedJob, group: JobGroup) -> list[Rollback]:
    """Returns the rollbacks that still apply. A batch that did harm at one learning rate may do none at another."""
    rollbacks = then.guard.rollbacks
    ahead = [rollback for rollback in rollbacks if rollback.first > then.step]
    if ahead and changes_updates(then, run):
        group.log(f"with these settings, the job no longer leaves out {', '.join(map(str, ahead))}")
        return [rollback for rollback in rollbacks if rollback not in ahead]
    if to_come := [rollback for rollback in rollbacks if rollback.last > then.step]:
        group.log(f"after rolling back, the job leaves out {', '.join(map(str, to_come))}")
    return rollbacks


def _load(run: PreparedJob, output: OutputFolder, group: JobGroup) -> History:
    try:
        return History.model_validate(run.engine.load(output.checkpoints))
    except UsageError as error:
        group.run_on_main("comparing the settings", partial(_refuse_by_key, run, output))
        raise JobStopped(
            f"output_dir: {error}; use the settings in {output.folder / 'resolved.yaml'}, or choose another output_dir"
        ) from None
    except ClusterError as error:
        if not group.all_failed_with(error):
            raise
        raise JobStopped(
            f"output_dir: {error}; restore the files, or move {output.checkpoints} away to start again at step 1"
        ) from None
    except ValidationError:
        raise JobStopped(
            f"output_dir: {output.checkpoints} was not written by this version of phalanx train; choose another"
        ) from None


def _refuse_by_key(run: PreparedJob, output: OutputFolder) -> None:
    """Raises an error that names the key that has changed, where the engine could only name a tensor."""
    for path, _ in checkpoints_in(output.checkpoints):
        with suppress(DamageError, UsageError, ValidationError, OSError):
            changes_on_resuming(History.model_validate(Checkpoint(path, 0).shared("extra")), run)
            return
