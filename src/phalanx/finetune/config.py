"""A fine-tuning job's settings. Reading them imports no torch, so a mistyped key is reported at once."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from phalanx.config import Config
from phalanx.config.engine import NonEmptyStr, NonNegativeInt, PositiveInt
from phalanx.config.sections import Section, Settings, merged, parse_settings, read_settings, read_text
from phalanx.errors import ConfigError
from phalanx.finetune.data.config import DataConfig
from phalanx.finetune.model.lora_config import LoraConfig
from phalanx.finetune.model.optimizer_config import OptimizerConfig
from phalanx.finetune.tasks.dpo.config import DPOConfig
from phalanx.finetune.vision.config import VisionConfig

ENGINE_DEFAULTS = {"zero": {"stage": 3}, "precision": "auto", "clip_grad_norm": 1.0}

ExportDtype = Literal["auto", "fp32", "bf16", "fp16"]
_Factor = Annotated[float, Field(strict=True, ge=0)]
_INTERVAL = re.compile(r"(?P<steps>\d+)\s*(steps?)?|(?P<time>\d*\.?\d+)\s*(?P<unit>[a-z]+)", re.ASCII)
_SECONDS = {
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], 3600),
}


class ScheduleConfig(Section):
    name: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: Literal["auto"] | NonNegativeInt = "auto"
    warmup_type: Literal["linear", "from_zero", "deepspeed_log", "deepspeed_linear"] = "linear"
    start_factor: _Factor = 0
    end_factor: _Factor = 0
    total_steps: PositiveInt | None = None


class CheckpointConfig(Section):
    every: int | str = "30min"  # steps, or a duration
    keep: PositiveInt = 2
    keep_best: bool = False

    @field_validator("every", mode="before")
    @classmethod
    def _check_interval(cls, every: Any) -> int | str:
        found = _INTERVAL.fullmatch(str(every).strip().lower())
        if found and int(found["steps"] or 0):
            return int(found["steps"])
        if found and found["unit"] in _SECONDS and float(found["time"]):
            return found["time"] + found["unit"]
        raise ValueError(f"should be a number of steps, or a duration such as 90s, 30min or 2h, not {every!r}")

    def is_due(self, step: int, seconds_since_last: float) -> bool:
        if isinstance(self.every, int):
            return step % self.every == 0
        unit = self.every.lstrip("0123456789.")
        return seconds_since_last >= float(self.every.removesuffix(unit)) * _SECONDS[unit]


class GuardConfig(Section):
    action: Literal["stop", "rollback", "warn"] = "stop"
    max_rollbacks: PositiveInt = 3


class EvalConfig(Section):
    every: PositiveInt | None = None
    prompts: list[NonEmptyStr] | NonNegativeInt = Field(default=[])  # texts, or how many validation samples
    max_new_tokens: PositiveInt = 64


class ExportConfig(Section):
    step: Literal["last", "best"] = "last"
    dtype: ExportDtype = "auto"


class LogConfig(Section):
    to: list[Literal["tensorboard", "wandb"]] = Field(default=[])


class JobConfig(Settings):
    """The keys of a job's file. The manual's config reference describes each."""

    model: NonEmptyStr
    model_revision: NonEmptyStr | None = None
    from_scratch: bool = False
    special_tokens: list[NonEmptyStr] = Field(default=[])
    task: Literal["auto", "sft", "dpo"] = "auto"
    dpo: DPOConfig | None = None
    data: DataConfig
    batch_size: PositiveInt = 8
    epochs: PositiveInt | None = None
    max_steps: PositiveInt | None = None
    seed: Annotated[int, Field(strict=True, ge=0, lt=2**32)] = 0
    optimizer: OptimizerConfig = OptimizerConfig()
    schedule: ScheduleConfig = ScheduleConfig()
    lora: LoraConfig | None = None
    vision: VisionConfig = VisionConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    guard: GuardConfig = GuardConfig()
    eval: EvalConfig = EvalConfig()
    export: ExportConfig = ExportConfig()
    log: LogConfig = LogConfig()
    output_dir: NonEmptyStr
    engine: Config = Field(default={}, validate_default=True)

    @property
    def keeps_best(self) -> bool:
        return self.checkpoint.keep_best or self.export.step == "best"

    def with_length(self, length: int) -> Self:
        return self.model_copy(update={"data": self.data.model_copy(update={"max_length": length})})

    @field_validator("model_revision", mode="before")
    @classmethod
    def _refuse_a_number(cls, revision: Any) -> Any:
        if isinstance(revision, int | float):
            raise ValueError(f"YAML has read it as the number {revision}; put it in quotes")
        return revision

    @field_validator("special_tokens", mode="before")
    @classmethod
    def _refuse_roles(cls, tokens: Any) -> Any:
        if isinstance(tokens, Mapping):
            raise ValueError('should be a list, as in ["<|tool|>"]; a job needs no pad token, and finds its end tokens')
        return tokens

    @field_validator("special_tokens")
    @classmethod
    def _check_special_tokens(cls, tokens: list[str]) -> list[str]:
        if padded := [token for token in tokens if token != token.strip()]:
            raise ValueError(f"{padded[0]!r} begins or ends with white space, which would be a part of the token")
        return list(dict.fromkeys(tokens))

    @field_validator("guard", mode="before")
    @classmethod
    def _fill_guard_defaults(cls, guard: Any) -> Any:
        return {} if guard is None else guard  # null gives the defaults; the guard cannot be turned off

    @field_validator("engine", mode="before")
    @classmethod
    def _fill_engine_defaults(cls, engine: Any) -> Any:
        if engine == "auto":
            raise ValueError("'auto' is for the phalanx command, which plans it; give the engine's keys")
        return merged(ENGINE_DEFAULTS, {} if engine is None else engine)

    @model_validator(mode="after")
    def _need_samples_to_evaluate(self) -> Self:
        if self.eval.every and not (self.data.has_validation or self.eval.prompts):
            raise ValueError("eval.every: there is nothing to evaluate; set data.validation")
        if self.eval.prompts and isinstance(self.eval.prompts, int) and not self.data.has_validation:
            raise ValueError("eval.prompts: a number takes validation samples; set data.validation, or list the texts")
        if self.keeps_best and not self.data.has_validation:
            key = "checkpoint.keep_best" if self.checkpoint.keep_best else "export.step"
            raise ValueError(f"{key}: the best step is that with the lowest validation loss; set data.validation")
        return self

    @model_validator(mode="after")
    def _refuse_other_tasks_keys(self) -> Self:
        if self.dpo and self.task == "sft":
            raise ValueError("dpo: task is sft, which has no such settings; set dpo=null, or task=dpo")
        return self

    @model_validator(mode="after")
    def _need_adam_for_small_state(self) -> Self:
        if self.engine.optimizer_state != "fp32" and self.optimizer.name not in ("adamw", "adam"):
            raise ValueError(
                f"engine.optimizer_state: {self.engine.optimizer_state} is a form of Adam's two moments, so it cannot "
                f"apply to {self.optimizer.name}; set optimizer.name=adamw, or engine.optimizer_state=fp32"
            )
        return self

    @model_validator(mode="after")
    def _need_weights_to_adapt(self) -> Self:
        if self.lora and self.from_scratch:
            raise ValueError("lora: an adapter needs trained weights, and from_scratch has none; remove one of them")
        return self


def split_overrides(overrides: Sequence[str]) -> tuple[list[str], list[str]]:
    """Returns the overrides of the job's own keys, and those of the engine's."""
    of_engine = [override for override in overrides if override.startswith("engine.")]
    return [override for override in overrides if override not in of_engine], of_engine


def engine_key(override: str) -> str:
    """Returns an override's key as the engine names it: "zero.stage" for "engine.zero.stage=3"."""
    return override.partition("=")[0].removeprefix("engine.")


def read_job(path: str, overrides: Sequence[str] = (), text: str | None = None) -> JobConfig:
    """Reads a job's file, or `text` in its place, and applies the overrides."""
    text = read_text(path) if text is None else text
    # Overrides of the engine's keys go on top of its file, which may itself be named by an override.
    of_job, of_engine = split_overrides(overrides)
    values = parse_settings(text, path, of_job)
    engine = values.get("engine")
    if isinstance(engine, str) and engine != "auto":
        values["engine"] = read_settings(engine, [override.removeprefix("engine.") for override in of_engine])
    elif of_engine:
        values = parse_settings(text, path, overrides)
    values.setdefault("output_dir", f"runs/{Path(path).stem}")
    try:
        return JobConfig.from_mapping(values)
    except ConfigError as error:
        files = [path]
        if isinstance(engine, str) and engine != "auto":
            in_engine_file = [problem.startswith("engine.") for problem in JobConfig.find_problems(values)]
            if any(in_engine_file):
                files = [engine] if all(in_engine_file) else [path, engine]
        raise ConfigError(f"{' and '.join(files)}: {error}") from None
