"""Takes a job up from its checkpoints, or says in the job's own terms why it cannot."""

from contextlib import suppress
from functools import partial

from pydantic import ValidationError

from phalanx.checkpoint.catalog import DamageError, checkpoints_in
from phalanx.checkpoint.loading import Checkpoint
from phalanx.errors import ClusterError, ConfigError, UsageError
from phalanx.finetune.history import History, changes_on_resuming, new_history
from phalanx.finetune.output import Output
from phalanx.finetune.preparation import Prepared
from phalanx.finetune.team import Team


def resume(run: Prepared, output: Output, team: Team) -> History:
    now = new_history(run, team.size)
    if not team.from_main("looking for checkpoints", lambda: bool(checkpoints_in(output.checkpoints))):
        return now
    then = _load(run, output, team)
    changes = team.together("comparing the settings", partial(changes_on_resuming, then, run))
    run.optimizer.param_groups[0].update(run.optimizer.defaults)  # the checkpoint has brought back its own
    only_export = then.step == run.steps and not then.unvalidated
    team.say(f"resuming after step {then.step} of {run.steps}" + ("; only the export is left" if only_export else ""))
    for change in [f"ranks were {then.ranks} and are now {team.size}"] * (then.ranks != team.size) + changes:
        team.say(f"changed: {change}")
    return now.model_copy(update=then.model_dump(include={"step", "updates", "unvalidated"}))


def _load(run: Prepared, output: Output, team: Team) -> History:
    try:
        return History.model_validate(run.engine.load(output.checkpoints))
    except UsageError as error:
        team.on_main("comparing the settings", partial(_refuse_by_key, run, output))
        raise ConfigError(
            f"output_dir: {error}; use the settings in {output.folder / 'resolved.yaml'}, or choose another output_dir"
        ) from None
    except ClusterError as error:
        if not team.all_meet_with(error):
            raise
        raise ConfigError(
            f"output_dir: {error}; restore the files, or move {output.checkpoints} away to start again at step 1"
        ) from None
    except ValidationError:
        raise ConfigError(
            f"output_dir: {output.checkpoints} was not written by this version of phalanx train; choose another"
        ) from None


def _refuse_by_key(run: Prepared, output: Output) -> None:
    """The engine knows which tensor does not fit. The history knows which key has changed."""
    for path, _ in checkpoints_in(output.checkpoints):
        with suppress(DamageError, UsageError, ValidationError, OSError):
            changes_on_resuming(History.model_validate(Checkpoint(path, 0).shared("extra")), run)
            return
