"""The engine's settings."""

import re
from collections.abc import Mapping
from os import PathLike, fspath
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from phalanx.config.foreign_keys import has_trainer_keys
from phalanx.config.problems import config_error
from phalanx.config.sections import Section, Settings
from phalanx.errors import ConfigError


def whole_as_int(value: Any) -> Any:
    """Turns a whole float into an int, for values such as `max_steps: 1e4`."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


PositiveInt = Annotated[int, Field(strict=True, gt=0), BeforeValidator(whole_as_int)]
PositiveFloat = Annotated[float, Field(strict=True, gt=0)]
NonEmptyStr = Annotated[str, Field(min_length=1)]
NonNegativeInt = Annotated[int, Field(strict=True, ge=0)]
Fraction = Annotated[float, Field(strict=True, ge=0, lt=1)]
Sharing = Literal["replicate", "transmit"]
_STYLES = """colwise rowwise packed_colwise colwise_gather_output rowwise_split_input embedding_rowwise head
replicated_with_grad_allreduce mla_kv_a_proj replicate""".split()  # noqa: SIM905
TENSOR_STYLE = re.compile("|".join([*_STYLES, r"colwise:[1-9]\d*(,[1-9]\d*)+"]))


def _path_as_text(value: Any) -> Any:
    return fspath(value) if isinstance(value, PathLike) else value


Folder = Annotated[str, BeforeValidator(_path_as_text), Field(min_length=1)]


class ZeroConfig(Section):
    stage: Annotated[int, Field(strict=True, ge=0, le=3)] = 0
    replicas: PositiveInt = 1
    reshard: Literal["auto"] | bool = "auto"
    overlap_param_gather: Literal["auto"] | bool = "auto"
    offload_optimizer: Literal["none", "cpu", "disk"] = "none"
    offload_params: Literal["none", "cpu", "disk"] = "none"
    offload_dir: Folder | None = Field(default=None, validate_default=True)

    # `info.data` has the valid keys above the one that is checked.
    @field_validator("offload_params")
    @classmethod
    def _require_stage_3(cls, place: str, info: ValidationInfo) -> str:
        stage = info.data.get("stage", 3)
        if place != "none" and stage != 3:
            raise ValueError(f"only stage 3 can offload parameters, and zero.stage is {stage}")
        return place

    @field_validator("offload_dir")
    @classmethod
    def _require_folder(cls, folder: str | None, info: ValidationInfo) -> str | None:
        if folder is None and "disk" in info.data.values():
            raise ValueError("offload to disk needs a folder, best on each node's own SSD")
        return folder


class TensorConfig(Section):
    size: PositiveInt = 1
    plan: Literal["auto"] | dict[str, str] = "auto"
    sequence_parallel: bool = False
    split_vocabulary: bool = True

    @field_validator("plan")
    @classmethod
    def _check_styles(cls, plan: str | dict[str, str]) -> str | dict[str, str]:
        styles = {} if isinstance(plan, str) else plan
        wrong = [
            f"{name} has the style {style!r}" for name, style in styles.items() if not TENSOR_STYLE.fullmatch(style)
        ]
        if wrong:
            raise ValueError(f"{', '.join(wrong)}; the styles are {', '.join(_STYLES)}")
        return plan


class ExpertConfig(Section):
    size: PositiveInt = 1


class ContextConfig(Section):
    size: PositiveInt = 1


class PipelineConfig(Section):
    size: PositiveInt = 1
    schedule: Literal["auto", "gpipe", "1f1b", "interleaved", "zero_bubble", "zbv"] = "auto"
    split: Literal["auto"] | list[str] = "auto"
    shared_params: Sharing | dict[str, Sharing] = "replicate"


class LossScaleConfig(Section):
    initial: PositiveFloat = 65536
    window: PositiveInt = 1000
    hysteresis: PositiveInt = 2
    minimum: PositiveFloat = 1

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        if self.initial < self.minimum:
            raise ValueError(f"initial {self.initial:g} is below the minimum of {self.minimum:g}")
        return self


class Config(Settings):
    """How an `Engine` spreads a model over the ranks and trains it. The manual describes each key."""

    zero: ZeroConfig = ZeroConfig()
    tensor: TensorConfig = TensorConfig()
    expert: ExpertConfig = ExpertConfig()
    context: ContextConfig = ContextConfig()
    pipeline: PipelineConfig = PipelineConfig()
    data_size: Literal["auto"] | PositiveInt = "auto"
    precision: Literal["fp32", "bf16", "fp16", "auto"] = "fp32"
    grad_dtype: Literal["auto", "fp32", "compute"] = "auto"
    quantize: Literal["none", "nf4"] = "none"
    optimizer_state: Literal["fp32", "bf16", "int8"] = "fp32"
    loss_scale: LossScaleConfig = LossScaleConfig()
    micro_batch_size: PositiveInt | None = None
    clip_grad_norm: PositiveFloat | None = None
    activation_checkpointing: bool | Literal["keep_attention", "keep_matmuls"] = False
    activation_offload: bool = False
    mlp_tile_size: Literal["auto"] | PositiveInt | None = "auto"
    sync_batch_norm: bool = True
    per_rank_buffers: bool = False
    compile: bool = False
    fuse_layers: bool = True
    device: str = "auto"
    transport: Literal["auto", "torch", "shm"] = "auto"
    timeout: PositiveFloat = 600
    run_dir: Folder | None = None

    @property
    def splits_model(self) -> bool:
        """Whether ranks run different parts of the model: stages, parts of layers, or experts."""
        return self.pipeline.size * self.tensor.size * self.expert.size > 1

    @property
    def shares_forward(self) -> bool:
        """Whether one data rank's forward pass needs the others, for their shards or their experts."""
        return self.zero.stage == 3 or self.expert.size > 1

    @model_validator(mode="after")
    def _check_resharding(self) -> Self:
        if self.zero.reshard is True and self.zero.stage == 3 and self.pipeline.size > 1:
            raise ValueError(
                "zero.reshard cannot be true under a pipeline, where each stage holds its whole weights and gradients "
                "through a step; leave it at auto, or use more stages"
            )
        return self

    def sums_in_fp32(self, data_size: int, *, accumulating: bool) -> bool:
        """Whether gradients are accumulated and reduced in fp32, and not in the compute type."""
        if self.grad_dtype == "auto":
            return accumulating or data_size > 8
        return self.grad_dtype == "fp32"

    @classmethod
    def from_mapping(cls, values: Mapping[Any, Any]) -> Self:
        """Validates a mapping. The keys may be under `engine`, as `phalanx convert` prints them."""
        if isinstance(engine := values.get("engine"), Mapping):
            if others := [str(key) for key in values if key != "engine"]:
                problem = f"{', '.join(others)}: only a job has these; set them in the script, and remove them"
                raise config_error([problem, *cls.find_problems(engine)])
            values = engine
        has_batch_size = "train_batch_size" in values and not has_trainer_keys(values)  # Trainer has that name too
        if has_batch_size or values.keys() & {"zero_optimization", "train_micro_batch_size_per_gpu"}:
            raise ConfigError("this is DeepSpeed's config; use phalanx.compat.deepspeed.initialize, or phalanx convert")
        return super().from_mapping(values)

    @field_validator("device")
    @classmethod
    def _check_device(cls, value: str) -> str:
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", value.lower()):
            raise ValueError(f"should be auto, cpu, cuda or cuda:N, not {value!r}")
        return value.lower()


def as_config(config: Config | Mapping[str, Any] | str | PathLike[str] | None) -> Config:
    """Returns the `Config` for any form of an engine's `config` argument."""
    if isinstance(config, Config):
        return config
    if config is None or isinstance(config, Mapping):
        return Config.from_mapping(config or {})
    if isinstance(config, str | PathLike):
        return Config.from_file(config)
    raise ConfigError(f"the config should be a phalanx.Config, a dict or a file's path, not {type(config).__name__}")
