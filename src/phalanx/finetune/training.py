"""Runs a job: claim its folder, prepare, resume, train, save, export.

A rollback takes the job up again as the next run would, so there is one way back to a checkpoint or to the start.

Invariant: the same command does the right thing after a kill at any line.
"""

import gc
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from phalanx.config import Config
from phalanx.distributed.slurm import seconds_left
from phalanx.errors import ClusterError, ConfigError
from phalanx.finetune.config import JobConfig
from phalanx.finetune.data.batches import Batches
from phalanx.finetune.data.examples import counted
from phalanx.finetune.deadline import Deadline
from phalanx.finetune.guard.recovery import GoBack, Recovery
from phalanx.finetune.guard.state import Rollback
from phalanx.finetune.job_group import JobGroup
from phalanx.finetune.logs.progress import progress
from phalanx.finetune.output.disk_space import checkpoint_bytes, require_space
from phalanx.finetune.output.extra_files import GENERATION, new_stop_tokens
from phalanx.finetune.output.folder import OutputFolder
from phalanx.finetune.output.history import History, changes_since_finishing
from phalanx.finetune.output.previous_run import earlier_history, kept_data_keys
from phalanx.finetune.output.resuming import resume
from phalanx.finetune.preparation import Inputs, Prepared, prepare, read_inputs
from phalanx.finetune.steps import take_steps
from phalanx.runtime import native
from phalanx.runtime.job_signals import RankSignals, tell

_TIME_LIMIT = "Slurm's time limit"
Replan = Callable[[int], Config]  # the layout of `engine: auto`, once the data has shown the sequence length


def train(job: JobConfig, team: JobGroup, interrupts: RankSignals, replan: Replan | None = None) -> bool:
    """Whether the job is finished. If not, a signal or Slurm's time limit has stopped it, and it is saved.

    If the guard ends the job, every rank raises `Diverged`.
    """
    team.require_same_job(job)
    with team.opening(job):
        return _claim_and_train(job, team, interrupts, replan)


def _claim_and_train(job: JobConfig, team: JobGroup, interrupts: RankSignals, replan: Replan | None) -> bool:
    output = OutputFolder(job.output_dir)
    interrupts.before_exit = output.release
    try:
        token = team.from_main("claiming output_dir", partial(output.claim, team.say))
        team.together("sharing output_dir", partial(output.require_shared, token, across_hosts=team.spans_hosts))
        team.record_in(output.records)
        inputs = read_inputs(job, team, team.from_main("reading the last run", partial(kept_data_keys, job, output)))
        if replan and not isinstance(job.data.max_length, int) and inputs.length > inputs.source.max_length(None):
            inputs = replace(inputs, job=job.model_copy(update={"engine": replan(inputs.length)}))
        if team.from_main("looking for a finished model", partial(_is_finished, inputs, output, team)):
            return True
        if (tokens := team.from_main("reading the last run", partial(_earlier_lora_tokens, output))) is not None:
            inputs = replace(inputs, is_resumed=True, lora_tokens=tokens)
        rollbacks: list[Rollback] = []
        with output.loggers.started(job.log.to if team.is_main else [], team.say):
            while True:
                try:
                    is_finished = _take_up(prepare(inputs, team), rollbacks, output, team, interrupts)
                    break
                except GoBack as back:
                    rollbacks = back.rollbacks
                gc.collect()  # the model that is given up must not share the memory with the next
            if job.log.to:
                team.on_main("closing the loggers", partial(output.loggers.end, is_finished=is_finished))
        return is_finished
    finally:
        output.release()


def _take_up(
    run: Prepared, rollbacks: list[Rollback], output: OutputFolder, team: JobGroup, interrupts: RankSignals
) -> bool:
    if not rollbacks:
        team.say(_headline(run, team))
    with team.within(run.job.engine.timeout):
        team.together("writing in output_dir", output.require_writable)
        history = resume(run, output, team, rollbacks)
        team.on_main("measuring output_dir", partial(require_space, run, history.step, team, output.checkpoints))
        interrupts.defer()
        team.on_main("opening output_dir", partial(output.begin, run.job, history, team.say))
        recovery = Recovery(run, history, batches := Batches(run), output, team)
        if rollbacks:  # so that they outlast a kill
            recovery.checkpoints.save()
        try:
            with run.objective.installed():
                if not _train_to_the_end(run, history, batches, recovery, output, team, interrupts):
                    return False
                recovery.at_the_end()
        except GoBack:
            run.engine.close()
            raise
        _say_what_was_skipped(run, history, team)
        recovery.checkpoints.save_last()
        _export(run, output, team)
    if weight := team.from_main("saving the model", partial(output.publish, run, history)):
        recovery.refuse_export(weight)
    if run.job.lora and not run.job.lora.merge and new_stop_tokens(run.inputs):
        team.say(
            f"peft does not read an adapter's {GENERATION}, which has the trained end token; give generate() "
            f'generation_config=GenerationConfig.from_pretrained("{output.model}")'
        )
    team.say(f"saved {output.model}")
    return True


def _train_to_the_end(
    run: Prepared,
    history: History,
    batches: Batches,
    recovery: Recovery,
    output: OutputFolder,
    team: JobGroup,
    interrupts: RankSignals,
) -> bool:
    deadline = Deadline(team.from_main("asking for the time limit", seconds_left), checkpoint_bytes(run, team.size))

    def stop_cause() -> str | None:
        signals = team.exchange([interrupts.first and interrupts.first.name, deadline.is_near()], "signals")
        return next((name for name, _ in signals if name), _TIME_LIMIT if signals[0][1] else None)

    def stops_validation() -> bool:
        deadline.note_step()
        if (cause := stop_cause()) == _TIME_LIMIT and deadline.is_guessing:  # or every run would stop here
            with deadline.saving():
                recovery.checkpoints.save()
            cause = stop_cause()
        return cause is not None

    saved_at = time.monotonic()
    with progress(run.steps, team.console, history.step) as show:
        for metrics in take_steps(run, history, batches, team, stops_validation):
            team.on_main("recording a step", partial(output.record, metrics))
            show(metrics)
            recovery.after_step(metrics)
            deadline.note_step()
            is_due = run.job.checkpoint.is_due(history.step, time.monotonic() - saved_at)
            cause = stop_cause()
            if cause or (team.exchange(is_due, "the clock")[0] and history.updates and history.step < run.steps):
                with deadline.saving():
                    recovery.checkpoints.save()
                saved_at = time.monotonic()
            if cause == _TIME_LIMIT and not history.unvalidated:  # the save may have been quicker than was feared
                cause = stop_cause()
            if cause:
                team.on_main("stopping", partial(_say_stopped, cause, run, history))
                return False
    return True


def _say_what_was_skipped(run: Prepared, history: History, team: JobGroup) -> None:
    rollbacks, steps = history.guard.rollbacks, counted(history.step, "step")
    left_out = len({step for each in rollbacks for step in range(each.first, min(each.last, history.step) + 1)})
    if left_out:
        which = ", ".join(map(str, rollbacks))
        team.say(f"{counted(len(rollbacks), 'rollback')} left out {left_out:,} of {steps}: {which}")
    if skipped := history.step - history.updates - left_out:
        fault = "overflowed fp16" if run.engine.precision == "fp16" else "had a gradient that is not finite"
        team.say(f"{skipped:,} of {steps} {fault}, and left the weights as they were")


def _export(run: Prepared, output: OutputFolder, team: JobGroup) -> None:
    try:
        run.engine.export(output.draft, merge=bool(run.job.lora and run.job.lora.merge))
    except (ClusterError, OSError) as error:
        if not team.all_meet_with(error):
            raise
        raise ConfigError(f"output_dir: the model could not be saved: {error}; the same command tries again") from None


def _is_finished(inputs: Inputs, output: OutputFolder, team: JobGroup) -> bool:
    if (history := output.finished()) is None:
        return False
    for change in changes_since_finishing(history, inputs):
        team.say(f"{change}, which leaves the finished model as it is")
    team.say(f"this job finished at step {history.step}, and its model is in {output.model}")
    return True


def _earlier_lora_tokens(output: OutputFolder) -> list[int] | None:
    """None if there is no checkpoint. A job keeps the trainable weights that it began with."""
    return history.lora_tokens if (history := earlier_history(output)) else None


def _say_stopped(cause: str, run: Prepared, history: History) -> None:
    tell(f"stopped by {cause}, and saved step {history.step} of {run.steps}; run the same command to go on")


def _headline(run: Prepared, team: JobGroup) -> str:
    job, engine = run.job, run.engine
    kernel = ""  # with a card, it depends on offload, and on whether Triton can build one at the first update
    if engine.device.type == "cpu":
        kernel = "native " if native.extension is not None and job.optimizer.name != "sgd" else "torch "
    lines = [
        f"{job.model}{' from scratch' * job.from_scratch}: {counted(run.steps, 'step')} of {job.batch_size} over "
        f"{counted(len(run.train), 'packed row' if job.data.packed else 'row')} of up to {job.data.max_length} tokens",
        f"{counted(team.size, 'rank')} on {engine.device.type}, ZeRO-{job.engine.zero.stage}, {engine.precision}, "
        + (f"tensor groups of {width}, " if (width := job.engine.tensor.size) > 1 else "")
        + (f"pipeline of {depth}, " if (depth := job.engine.pipeline.size) > 1 else "")
        + (f"{engine.transport} transport, " if team.size > 1 else "")
        + f"{kernel}{job.optimizer.name}",
    ]
    if job.lora:
        trained = sum(map(run.numel, run.optimizer.param_groups[0]["params"]))
        weights = sum(map(run.numel, engine.model.parameters()))
        lines.append(f"LoRA of rank {job.lora.rank} trains {trained:,} of {weights:,} weights")
    if job.batch_size < engine.data_size:
        takers = f"{engine.data_size} {'pipelines' if depth > 1 else 'tensor groups' if width > 1 else 'ranks'}"
        lines.append(f"warning: batch_size {job.batch_size} gives rows to only that many of the {takers}")
    return "\n".join(lines)
