"""Opens the job that a command names. Other systems' files become a job's keys here. It imports no torch."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from phalanx.compat import deepspeed_config, torchtune
from phalanx.compat.deepspeed_job import JobKeys
from phalanx.compat.keys import leaves, nested
from phalanx.compat.torchtune.overrides import Overrides
from phalanx.config.sections import as_yaml, merged, parse_settings, read_text
from phalanx.errors import ConfigError
from phalanx.finetune.config import JobConfig, OptimizerConfig, engine_key, read_job, split_overrides

_JSON = re.compile(r"(\s|//.*\n|#.*\n|/\*(?s:.)*?\*/)*+\{")
_USUAL = {"batch_size": JobConfig.model_fields["batch_size"].default, "optimizer.lr": OptimizerConfig().lr}
_NOT_OF_THE_LAYOUT = ("precision", "clip_grad_norm", "compile", "device")


@dataclass(frozen=True)
class Opened:
    job: JobConfig  # under `engine: auto`, with the engine's defaults and its overrides
    is_auto: bool
    pinned: frozenset[str]  # the engine's keys that overrides name, as in "zero.stage"
    remarks: list[str]


def open_job(path: str, overrides: Sequence[str], ranks: int | None = None, text: str | None = None) -> Opened:
    """`ranks` is None before a launch. A batch that another system's file gives for each rank depends on it."""
    text = read_text(path) if text is None else text
    remarks: list[str] = []
    pinned: set[str] = set()
    engine_of_theirs = {}
    if torchtune.is_config(written := parse_config(text, path)):
        divided = Overrides(overrides)
        values, remarks = torchtune.translate(written, path, divided, ranks)
        text, overrides, pinned = as_yaml(values), divided.ours, divided.pinned
        remarks, engine_of_theirs = [f"torchtune: {remark}" for remark in remarks], values["engine"]
    elif deepspeed_config.is_config(written) and not written.keys() & {"model", "data"}:
        raise ConfigError(f"{path}: this is a DeepSpeed config, not a job; write `engine: {path}` in the job's file")
    of_job, of_engine = split_overrides(overrides)
    values = parse_settings(text, path, of_job)
    engine: Any = values.get("engine")
    source = engine
    if is_auto := isinstance(engine, str) and engine.lower() == "auto":
        kept = {*_NOT_OF_THE_LAYOUT, *pinned}
        values["engine"] = nested({key: value for key, value in leaves(engine_of_theirs) if key in kept})
    elif isinstance(engine, str):
        if engine_of_theirs:
            raise ConfigError(f"{path}: a torchtune file has its own engine; override its keys, or give engine=auto")
        engine = parse_config(read_text(engine), engine)
    if is_foreign := deepspeed_config.is_config(engine) or (source is not engine and "engine" in engine):
        values, remarks = with_engine(values, path, engine, source if isinstance(source, str) else "engine", ranks)
    job = read_job(path, of_engine, as_yaml(values)) if is_auto or is_foreign else read_job(path, overrides, text)
    pinned |= set(map(engine_key, of_engine))
    return Opened(job, is_auto, frozenset(pinned), remarks)


def parse_config(text: str, path: str) -> dict[str, Any]:
    """A file of any system, with its `${...}` as they are. DeepSpeed's JSON may have comments."""
    fault = None
    if _JSON.match(text):
        try:
            if deepspeed_config.is_config(values := deepspeed_config.parse_json(text, path)):
                return values
        except ConfigError as error:
            fault = error if any(sign in text for sign in deepspeed_config.SIGNS) else None
    try:
        return parse_settings(text, path, resolve=False)
    except ConfigError as error:
        raise fault or error from None


def with_engine(
    job: Mapping[str, Any], path: str, engine: Mapping[str, Any], source: str, ranks: int | None
) -> tuple[dict[str, Any], list[str]]:
    """The job with the keys of its engine's file, which is DeepSpeed's or what `phalanx convert` made of one."""
    job = {key: value for key, value in job.items() if key != "engine"}
    stated = {key: value for key, value in leaves(job) if value is not None and value != "auto"}
    if deepspeed_config.is_config(engine):
        try:
            found = JobKeys(engine, stated, _USUAL, ranks)
        except ConfigError as error:
            raise ConfigError(f"{source}: {error}") from None
        values, origins, remarks = found.values, found.origins, [f"DeepSpeed: {remark}" for remark in found.remarks]
        if found.depends_on_ranks and ranks is None:
            del origins["batch_size"]
    else:
        values, remarks = dict(leaves(engine)), []
        origins = {key: f"{key} {value}" for key, value in values.items()}
    if conflicts := [key for key in origins if key in stated and _plain(stated[key]) != _plain(values[key])]:
        both = (
            f"{key} is {stated[key]}, but {source} has {origins[key]}"
            + f", which makes it {values[key]}" * (not origins[key].endswith(f" {values[key]}"))
            for key in conflicts
        )
        auto = ', or write "auto" in DeepSpeed\'s file' * deepspeed_config.is_config(engine)
        raise ConfigError(f"{path}: {'; '.join(both)}; remove one of them{auto}")
    settled = nested({key: value for key, value in values.items() if key not in stated})
    return merged(job, {key: value for key, value in settled.items() if _has_room(job.get(key))}), remarks


def _has_room(section: Any) -> bool:
    """If not, the job's section is of the wrong type, and is left for the job to refuse."""
    return section is None or isinstance(section, Mapping)


def _plain(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value
