"""Runs a job: claim its folder, prepare, resume, train, save, export.

Invariant: the same command does the right thing after a kill at any line.
"""

import time
from functools import partial

from pydantic import ValidationError

from phalanx import native
from phalanx.checkpoint.catalog import checkpoints_in
from phalanx.errors import ClusterError, ConfigError, UsageError
from phalanx.finetune.corpus import counted
from phalanx.finetune.history import History, changes_on_resuming, changes_since_finishing, new_history
from phalanx.finetune.job import Job
from phalanx.finetune.output import Output
from phalanx.finetune.preparation import Inputs, Prepared, prepare, read_inputs
from phalanx.finetune.progress import progress
from phalanx.finetune.signals import Interrupts, tell
from phalanx.finetune.space import require_space
from phalanx.finetune.steps import take_steps
from phalanx.finetune.team import Stopped, Team


def train(job: Job, team: Team, interrupts: Interrupts) -> bool:
    """Whether the job is finished. If not, a signal has stopped it, and it is saved."""
    output = Output(job.output_dir)
    interrupts.before_exit = output.release
    try:
        token = team.from_main("claiming output_dir", partial(output.claim, team.say))
        inputs = read_inputs(job, team)
        if team.from_main("looking for a finished model", partial(_is_finished, inputs, output, team)):
            return True
        run = prepare(inputs, team)
        team.say(_headline(run, team))
        team.together("sharing output_dir", partial(output.require_shared, token))
        history = _resume(run, output, team)
        team.on_main("measuring output_dir", partial(require_space, run, history.step, team.size, output.checkpoints))
        interrupts.defer()
        team.on_main("opening output_dir", partial(output.begin, run.job, history.step - bool(history.unvalidated)))
        if not _train_to_the_end(run, history, output, team, interrupts):
            return False
        output.export(run)
        team.on_main("saving the model", partial(output.publish, run, history))
        team.say(f"saved {output.model}")
        return True
    finally:
        output.release()


def _train_to_the_end(run: Prepared, history: History, output: Output, team: Team, interrupts: Interrupts) -> bool:
    def stop_signal() -> str | None:
        return next(filter(None, team.exchange(interrupts.first and interrupts.first.name, "signals")), None)

    def save() -> float:
        team.on_main("preparing a checkpoint", output.settle)
        run.engine.save(output.checkpoints, history.model_dump(), keep=run.job.checkpoint.keep)
        return time.monotonic()

    saved_at, unsaved = time.monotonic(), False
    with run.objective.installed(), progress(run.steps, team.console, history.step) as show:
        for metrics in take_steps(run, history, team, stop_signal):
            team.on_main("recording a step", partial(output.record, metrics))
            show(metrics)
            if cause := stop_signal():
                save()
                team.on_main("stopping", partial(_say_stopped, cause, run, history))
                return False
            is_due = team.exchange(run.job.checkpoint.is_due(history.step, time.monotonic() - saved_at), "the clock")[0]
            if not (unsaved := not is_due or history.step == run.steps):
                saved_at = save()
    _account_for_skips(history, team)
    try:
        if unsaved:  # so that an export that fails can be done again
            save()
    except ClusterError as error:  # the model is smaller, and worth more
        team.say(f"warning: the last checkpoint could not be saved, so the model is exported without it: {error}")
    return True


def _is_finished(inputs: Inputs, output: Output, team: Team) -> bool:
    if (history := output.finished()) is None:
        return False
    for change in changes_since_finishing(history, inputs):
        team.say(f"{change}, which leaves the finished model as it is")
    team.say(f"this job finished at step {history.step}, and its model is in {output.model}")
    return True


def _resume(run: Prepared, output: Output, team: Team) -> History:
    now = new_history(run, team.size)
    if not team.from_main("looking for checkpoints", lambda: bool(checkpoints_in(output.checkpoints))):
        return now
    try:
        then = History.model_validate(run.engine.load(output.checkpoints))
    except UsageError as error:
        raise ConfigError(
            f"output_dir: {error}; use the settings in {output.folder / 'resolved.yaml'}, or choose another output_dir"
        ) from None
    except ValidationError:
        raise ConfigError(
            f"output_dir: {output.checkpoints} was not written by this version of phalanx train; choose another"
        ) from None
    changes = team.together("comparing the settings", partial(changes_on_resuming, then, run))
    run.optimizer.param_groups[0].update(run.optimizer.defaults)  # the checkpoint has brought back its own
    only_export = then.step == run.steps and not then.unvalidated
    team.say(f"resuming after step {then.step} of {run.steps}" + ("; only the export is left" if only_export else ""))
    for change in [f"ranks were {then.ranks} and are now {team.size}"] * (then.ranks != team.size) + changes:
        team.say(f"changed: {change}")
    return now.model_copy(update=then.model_dump(include={"step", "updates", "unvalidated"}))


def _say_stopped(cause: str, run: Prepared, history: History) -> None:
    tell(f"stopped by {cause}, and saved step {history.step} of {run.steps}; run the same command to go on")


def _account_for_skips(history: History, team: Team) -> None:
    if not history.updates:
        raise Stopped(
            "every step overflowed fp16 and was skipped, so no model is saved; try more steps, or engine.precision=bf16"
        )
    if skipped := history.step - history.updates:
        team.say(f"{skipped:,} of {counted(history.step, 'step')} overflowed fp16, and left the weights as they were")


def _headline(run: Prepared, team: Team) -> str:
    job, engine = run.job, run.engine
    is_native = native.extension is not None and engine.device.type == "cpu" and job.optimizer.name != "sgd"
    lines = [
        f"{job.model}{' from scratch' * job.from_scratch}: {counted(run.steps, 'step')} of {job.batch_size} over "
        f"{counted(len(run.train), 'packed row' if job.data.packed else 'row')} of up to {job.data.max_length} tokens",
        f"{counted(team.size, 'rank')} on {engine.device.type}, ZeRO-{job.engine.zero.stage}, {engine.precision}, "
        + (f"{engine.transport} transport, " if team.size > 1 else "")
        + f"{'native' if is_native else 'torch'} {job.optimizer.name}",
    ]
    if job.lora:
        trained = sum(parameter.numel() for parameter in run.optimizer.param_groups[0]["params"])
        weights = sum(parameter.numel() for parameter in engine.model.parameters())
        lines.append(f"LoRA of rank {job.lora.rank} trains {trained:,} of {weights:,} weights")
    if job.batch_size < engine.data_size:
        lines.append(
            f"warning: batch_size {job.batch_size} gives rows to only that many of the {engine.data_size} ranks"
        )
    return "\n".join(lines)
