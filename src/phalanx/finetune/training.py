"""Runs a job: claim its folder, prepare, resume, train, save, export.

A rollback restarts the job as the next run would, so there is one way back to a checkpoint or to the start.

Invariant: the same command does the right thing after a kill at any line.
"""

import gc
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from phalanx.config import Config
from phalanx.engine import EngineInternals
from phalanx.errors import counted
from phalanx.finetune.closing import closing_on_error
from phalanx.finetune.config import JobConfig
from phalanx.finetune.data.batches import Batches
from phalanx.finetune.data.tokens import Example
from phalanx.finetune.guard.recovery import Recovery, RollbackRequested
from phalanx.finetune.guard.state import Rollback
from phalanx.finetune.job_group import JobGroup
from phalanx.finetune.logs.progress import progress
from phalanx.finetune.output.disk_space import require_space
from phalanx.finetune.output.folder import OutputFolder
from phalanx.finetune.output.history import History, changes_since_finishing
from phalanx.finetune.output.model_files import report_export, write_weights
from phalanx.finetune.output.previous_run import kept_choices, kept_data_keys
from phalanx.finetune.output.resuming import resume
from phalanx.finetune.preparation import JobInputs, PreparedJob, prepare, read_inputs
from phalanx.finetune.samples import Sampler, encode_prompts
from phalanx.finetune.scoring import prepare_scores
from phalanx.finetune.steps import take_steps
from phalanx.finetune.stopping import StopPolicy
from phalanx.finetune.tasks.registry import task_for
from phalanx.runtime import native
from phalanx.runtime.job_signals import RankSignals, print_to_stderr

Replan = Callable[[int], Config]  # the layout of `engine: auto`, once the data has shown the sequence length


def train(job: JobConfig, group: JobGroup, signals: RankSignals, replan: Replan | None = None) -> bool:
    """Runs a job, and returns whether it finished. If not, a signal or Slurm's time limit stopped it, and it is saved.

    If the guard ends the job, every rank raises `Diverged`.
    """
    group.require_same_job(job)
    with group.startup_timeout(job):
        return _claim_and_train(job, group, signals, replan)


def _claim_and_train(job: JobConfig, group: JobGroup, signals: RankSignals, replan: Replan | None) -> bool:
    output = OutputFolder(job.output_dir)
    signals.before_exit = output.release
    try:
        token = group.broadcast_result("claiming output_dir", partial(output.claim, group.log))
        group.run_on_all("sharing output_dir", partial(output.require_shared, token, multi_node=group.is_multi_node))
        group.move_records(output.records)
        planned_task = task_for(job).name if replan else None  # hub data shows its task only once it is fetched
        kept = group.broadcast_result("reading the last run", partial(kept_data_keys, job, output))
        inputs = read_inputs(job, group, kept, owns_output=True)
        is_longer = not isinstance(job.data.max_length, int) and inputs.length > inputs.source.max_length(None)
        if replan and (is_longer or inputs.source.task.name != planned_task):
            inputs = replace(inputs, job=job.model_copy(update={"engine": replan(inputs.length)}))
        if group.broadcast_result("looking for a finished model", partial(_is_finished, inputs, output, group)):
            return True
        inputs = replace(inputs, **group.broadcast_result("reading the last run", partial(kept_choices, job, output)))
        prompts = group.run_on_all("reading eval.prompts", partial(encode_prompts, inputs))
        rollbacks: list[Rollback] = []
        with output.loggers.started(job.log.to if group.is_main else [], group.log):
            is_finished = None
            while is_finished is None:
                run = prepare(inputs, group)
                with closing_on_error(run.engine):
                    try:
                        is_finished = _resume_and_train(run, prompts, rollbacks, output, group, signals)
                    except RollbackRequested as request:
                        rollbacks = request.rollbacks
                EngineInternals(run.engine).discard()
                del run
                gc.collect()  # the model that is given up must not share the memory with the next
            if job.log.to:
                group.run_on_main("closing the loggers", partial(output.loggers.end, is_finished=is_finished))
        return is_finished
    finally:
        output.release()


def _resume_and_train(
    run: PreparedJob,
    prompts: list[Example],
    rollbacks: list[Rollback],
    output: OutputFolder,
    group: JobGroup,
    signals: RankSignals,
) -> bool:
    """Trains from the newest checkpoint, or from the start, and exports the model. Returns False after a stop."""
    if not rollbacks:
        group.log(_headline(run, group))
    with group.timeout(run.job.engine.timeout):
        group.run_on_all("writing in output_dir", output.require_writable)
        prepare_scores(run, output, group)  # while the engine still has the starting weights
        history = resume(run, output, group, rollbacks)
        group.run_on_main("measuring output_dir", partial(require_space, run, history.step, group, output.checkpoints))
        signals.defer()
        group.run_on_main("opening output_dir", partial(output.begin, run.job, history, group.log))
        batches = Batches(run)
        recovery = Recovery(run, history, batches, output, group)
        if rollbacks:  # so that they outlast a kill
            recovery.checkpoints.save()

        stopping = StopPolicy(run, history, recovery.checkpoints, group, signals)
        with ExitStack() as installed:
            installed.enter_context(run.loss_fn.installed())
            sampler = Sampler(run, prompts, group, installed) if prompts else None
            with progress(run.steps, group.console, history.step) as show:
                for metrics in take_steps(run, history, batches, group, stopping.interrupts_validation, sampler):
                    group.run_on_main("recording a step", partial(output.record, metrics))
                    show(metrics)
                    recovery.after_step(metrics)
                    is_best = run.job.keeps_best and history.note_validation(metrics.get("validation_loss"))
                    if cause := stopping.after_step(is_best=is_best):
                        group.run_on_main("stopping", partial(_report_stop, cause, run, history))
                        return False
            recovery.at_the_end()

        _report_skipped_steps(run, history, group)
        recovery.checkpoints.save_last()
        step = write_weights(run, history, output, group)
    if weight := group.broadcast_result("saving the model", partial(output.publish, run, history, step)):
        recovery.refuse_export(weight)
    report_export(run.inputs, output.model, group)
    return True


def _report_skipped_steps(run: PreparedJob, history: History, group: JobGroup) -> None:
    rollbacks, steps = history.guard.rollbacks, counted(history.step, "step")
    left_out = len({step for each in rollbacks for step in range(each.first, min(each.last, history.step) + 1)})
    if left_out:
        which = ", ".join(map(str, rollbacks))
        group.log(f"{counted(len(rollbacks), 'rollback')} left out {left_out:,} of {steps}: {which}")
    if skipped := history.step - history.updates - left_out:
        fault = "overflowed fp16" if run.engine.precision == "fp16" else "had a gradient that is not finite"
        group.log(f"{skipped:,} of {steps} {fault}, and left the weights as they were")


def _is_finished(inputs: JobInputs, output: OutputFolder, group: JobGroup) -> bool:
    if (history := output.finished()) is None:
        return False
    for change in changes_since_finishing(history, inputs):
        group.log(f"{change}, which leaves the finished model as it is")
    group.log(f"this job finished at step {history.step}, and its model is in {output.model}")
    return True


def _report_stop(cause: str, run: PreparedJob, history: History) -> None:
    print_to_stderr(f"stopped by {cause}, and saved step {history.step} of {run.steps}; run the same command to go on")


def _headline(run: PreparedJob, group: JobGroup) -> str:
    job, engine = run.job, run.engine
    model = f"{job.model} from scratch" if job.from_scratch else job.model
    sequences = counted(len(run.train), "packed sequence" if job.data.packed else "sequence")
    layout = [
        f"{counted(group.size, 'rank')} on {engine.device.type}",
        f"ZeRO-{job.engine.zero.stage}",
        engine.precision,
    ]
    if job.engine.quantize != "none":
        layout.append(f"frozen weights in {job.engine.quantize}")
    if job.engine.optimizer_state != "fp32":
        layout.append(f"{job.engine.optimizer_state} optimizer state")
    replicas = "ranks"
    if job.engine.expert.size > 1:
        layout.append(f"experts split over {job.engine.expert.size * job.engine.tensor.size} ranks")
    if job.engine.tensor.size > 1:
        layout.append(f"tensor groups of {job.engine.tensor.size}")
        replicas = "tensor groups"
    if job.engine.context.size > 1:
        layout.append(f"sequences cut over {job.engine.context.size} ranks")
        replicas = "context groups"
    if job.engine.pipeline.size > 1:
        layout.append(f"pipeline of {job.engine.pipeline.size}")
        replicas = "pipelines"
    if group.size > 1:
        layout.append(f"{engine.transport} transport")
    lines = [
        f"{model}: {counted(run.steps, 'step')}, batch size {job.batch_size}, "
        f"{sequences} of up to {run.task.documents * run.inputs.length} tokens",
        ", ".join([*layout, _optimizer_name(run)]),
    ]
    if job.dpo:
        lines.append(f"DPO with beta {job.dpo.beta:g}, on {counted(len(run.inputs.corpus.train), 'pair')}")
    if job.lora:
        trained = sum(run.numel(parameter) for each in run.optimizer.param_groups for parameter in each["params"])
        weights = sum(map(run.numel, engine.model.parameters()))
        lines.append(f"LoRA of rank {job.lora.rank} trains {trained:,} of {weights:,} weights")
    if job.batch_size < engine.data_size:
        lines.append(
            f"warning: batch_size {job.batch_size} gives sequences to only that many of the "
            f"{engine.data_size} {replicas}"
        )
    return "\n".join(lines)


def _optimizer_name(run: PreparedJob) -> str:
    name = run.job.optimizer.name
    if run.engine.device.type != "cpu":  # the kernel depends on offload, and on whether Triton can build one
        return name
    return f"native {name}" if native.extension is not None and name in ("adamw", "adam") else f"torch {name}"
