"""Which of a job's weights become its model, and in which type."""

from pathlib import Path

from phalanx.checkpoint.hf.export_types import ExportType
from phalanx.engine import EngineInternals
from phalanx.errors import ClusterError, UsageError
from phalanx.finetune.config import JobConfig
from phalanx.finetune.job_group import JobGroup, JobStopped
from phalanx.finetune.model.building import ModelInputs
from phalanx.finetune.output.extra_files import GENERATION, new_stop_tokens
from phalanx.finetune.output.folder import OutputFolder
from phalanx.finetune.output.history import History
from phalanx.finetune.preparation import PreparedJob
from phalanx.model.precision import DTYPES


def export_type(job: JobConfig) -> ExportType:
    return "source" if job.export.dtype == "auto" else DTYPES[job.export.dtype]


def write_weights(run: PreparedJob, history: History, output: OutputFolder, group: JobGroup) -> int:
    """Exports the last weights or the best into the folder's draft, and returns their step. Collective."""
    step = history.step
    try:
        if run.job.export.step == "best":
            step = _load_best(run, history, output, group)
        merge = bool(run.job.lora and run.job.lora.merge)
        EngineInternals(run.engine).export(output.draft, merge=merge, dtype=export_type(run.job))
    except (ClusterError, OSError) as error:
        if not group.all_failed_with(error):
            raise
        raise JobStopped(f"output_dir: the model could not be saved: {error}; the same command tries again") from None
    return step


def report_export(inputs: ModelInputs, folder: Path, group: JobGroup) -> None:
    """Says where the model is, and what opening an adapter takes."""
    is_adapter = inputs.job.lora and not inputs.job.lora.merge
    if is_adapter and inputs.source.new_tokens:
        how = "open it with AutoPeftModelForCausalLM, which makes room for them"
        if inputs.source.model_class is not inputs.source.task.model_class:  # that class would lack the vision tower
            how = "if the base model has no rows for them, call resize_token_embeddings(len(tokenizer)) on it first"
        group.log(f"the adapter has new tokens; {how}")
    if is_adapter and new_stop_tokens(inputs):
        group.log(
            f"peft does not read an adapter's {GENERATION}, which has the trained end token; give generate() "
            f'generation_config=GenerationConfig.from_pretrained("{folder}")'
        )
    group.log(f"saved {folder}")


def _load_best(run: PreparedJob, history: History, output: OutputFolder, group: JobGroup) -> int:
    advice = "set export.step=last to export the last weights"
    if not history.best:
        raise JobStopped(f"export.step: this job has kept no best checkpoint; {advice}")
    step, loss = history.best[-1]
    group.log(f"exporting step {step}, whose validation loss of {loss:.4f} is the lowest")
    try:
        if step != history.step:
            run.engine.load(output.checkpoints, step)
    except (ClusterError, UsageError) as error:
        if not group.all_failed_with(error):
            raise
        raise JobStopped(f"export.step: the best checkpoint cannot be loaded: {error}; {advice}") from None
    return step
