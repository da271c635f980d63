"""Opens the job that a command names. Other systems' files become a job's keys here. It imports no torch."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from phalanx.compat import deepspeed_config, torchtune
from phalanx.compat.deepspeed_job import JobKeys
from phalanx.compat.keys import leaves, nested
from phalanx.compat.torchtune.overrides import LAYOUT_KEYS, Overrides
from phalanx.config.foreign_keys import has_trainer_keys
from phalanx.config.sections import as_yaml, merged, parse_settings, read_text
from phalanx.errors import ConfigError
from phalanx.finetune.config import JobConfig, OptimizerConfig, engine_key, read_job, split_overrides

_JSON = re.compile(r"(\s|//.*\n|#.*\n|/\*(?s:.)*?\*/)*+\{")
_JOB_DEFAULTS = {"batch_size": JobConfig.model_fields["batch_size"].default, "optimizer.lr": OptimizerConfig().lr}


@dataclass(frozen=True)
class OpenedJob:
    """A job, and what its command needs to know of how it was given."""

    job: JobConfig  # under `engine: auto`, with the engine's defaults and its overrides
    is_auto: bool
    pinned: frozenset[str]  # the engine's keys that overrides name, as in "zero.stage"
    remarks: list[str]


def open_job(path: str, overrides: Sequence[str], ranks: int | None = None, text: str | None = None) -> OpenedJob:
    """Reads a job's file, ours or torchtune's, with its engine's file and the overrides.

    `ranks` is None before a launch. It matters where another system's file gives the batch size for each rank.
    """
    text = read_text(path) if text is None else text
    remarks: list[str] = []
    pinned: set[str] = set()
    torchtune_engine = {}
    written = parse_config(text, path)
    if torchtune.is_config(written):
        divided = Overrides(overrides)
        values, remarks = torchtune.translate(written, path, divided, ranks)
        text, overrides, pinned = as_yaml(values), divided.ours, divided.pinned
        remarks, torchtune_engine = [f"torchtune: {remark}" for remark in remarks], values["engine"]
    elif deepspeed_config.is_config(written) and not (written.keys() & {"model", "data"} or has_trainer_keys(written)):
        raise ConfigError(f"{path}: this is a DeepSpeed config, not a job; write `engine: {path}` in the job's file")
    job_overrides, engine_overrides = split_overrides(overrides)
    values = parse_settings(text, path, job_overrides)
    engine: Any = values.get("engine")
    source = engine
    is_auto = isinstance(engine, str) and engine.lower() == "auto"
    if is_auto:
        planned = LAYOUT_KEYS - pinned
        values["engine"] = nested({key: value for key, value in leaves(torchtune_engine) if key not in planned})
    elif isinstance(engine, str):
        if torchtune_engine:
            raise ConfigError(f"{path}: a torchtune file has its own engine; override its keys, or give engine=auto")
        engine_text = read_text(engine)
        if not engine_text.strip():  # as a failed `phalanx convert > FILE` leaves it
            raise ConfigError(f"{engine}: the file is empty; write {{}} in it for the engine's defaults")
        engine = parse_config(engine_text, engine)
    is_foreign = deepspeed_config.is_config(engine) or (source is not engine and "engine" in engine)
    if is_foreign:
        values, remarks = with_engine(values, path, engine, source if isinstance(source, str) else "engine", ranks)
    job = (
        read_job(path, engine_overrides, as_yaml(values)) if is_auto or is_foreign else read_job(path, overrides, text)
    )
    pinned |= set(map(engine_key, engine_overrides))
    return OpenedJob(job, is_auto, frozenset(pinned), remarks)


def parse_config(text: str, path: str) -> dict[str, Any]:
    """Parses a file of any system, and leaves its `${...}` as they are. DeepSpeed's JSON may have comments."""
    json_error = None
    if _JSON.match(text):
        try:
            if deepspeed_config.is_config(values := deepspeed_config.parse_json(text, path)):
                return values
        except ConfigError as error:
            json_error = error if deepspeed_config.mentions_its_keys(text) else None
    try:
        return parse_settings(text, path, resolve=False)
    except ConfigError as error:
        raise json_error or error from None


def with_engine(
    job: Mapping[str, Any], path: str, engine: Mapping[str, Any], source: str, ranks: int | None
) -> tuple[dict[str, Any], list[str]]:
    """Merges into a job the keys of its engine's file, which is DeepSpeed's or what `phalanx convert` made of one."""
    job = {key: value for key, value in job.items() if key != "engine"}
    stated = {key: value for key, value in leaves(job) if value is not None and value != "auto"}
    if deepspeed_config.is_config(engine):
        try:
            found = JobKeys(engine, stated, _JOB_DEFAULTS, ranks)
        except ConfigError as error:
            raise ConfigError(f"{source}: {error}") from None
        values, origins, remarks = found.values, found.origins, [f"DeepSpeed: {remark}" for remark in found.remarks]
        if found.depends_on_ranks and ranks is None:
            del origins["batch_size"]
    else:
        values, remarks = dict(leaves(engine)), []
        origins = {key: f"{key} {value}" for key, value in values.items()}
    conflicts = []
    for key, origin in origins.items():
        if key in stated and _lowercase(stated[key]) != _lowercase(values[key]):
            result = "" if origin.endswith(f" {values[key]}") else f", which makes it {values[key]}"
            conflicts.append(f"{key} is {stated[key]}, but {source} has {origin}{result}")
    if conflicts:
        alternative = ', or write "auto" in DeepSpeed\'s file' if deepspeed_config.is_config(engine) else ""
        raise ConfigError(f"{path}: {'; '.join(conflicts)}; remove one of them{alternative}")
    settled = nested({key: value for key, value in values.items() if key not in stated})
    return merged(job, {key: value for key, value in settled.items() if _is_section(job.get(key))}), remarks


def _is_section(section: Any) -> bool:
    """Whether keys can be merged into this section. A value of another type is left for the job to refuse."""
    return section is None or isinstance(section, Mapping)


def _lowercase(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value
