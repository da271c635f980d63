"""`phalanx convert`."""

import sys
from typing import Annotated

import typer

from phalanx.errors import ConfigError, escaped


def convert(
    file: Annotated[str, typer.Argument(metavar="FILE", help="DeepSpeed's JSON, or a torchtune recipe's YAML.")],
    overrides: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="As for train.")] = None,
    devices: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="The ranks that the file was run on, for its batch size.")
    ] = None,
) -> None:
    """Print a DeepSpeed or torchtune config as Phalanx's YAML."""
    text, remarks = converted(file, overrides or [], devices)
    for remark in remarks:
        print(escaped(remark), file=sys.stderr)
    sys.stdout.buffer.write(text.encode())  # a job's file is UTF-8, whatever the terminal takes


def converted(path: str, overrides: list[str], ranks: int | None) -> tuple[str, list[str]]:
    """Returns YAML and remarks: a whole job for torchtune's file, and for DeepSpeed's the job's keys that it sets."""
    from phalanx.cli.jobs import open_job, parse_config, with_engine
    from phalanx.compat import deepspeed_config, torchtune
    from phalanx.config.foreign_keys import has_trainer_keys
    from phalanx.config.sections import as_yaml, merged, parse_settings, read_text
    from phalanx.finetune.config import read_job, split_overrides

    text = read_text(path)
    written = parse_config(text, path)
    if torchtune.is_config(written):
        opened = open_job(path, overrides, ranks, text)
        values, remarks = opened.job.model_dump(mode="json", exclude_unset=True), opened.remarks
        if opened.is_auto:
            raise ConfigError("convert chooses no layout; give engine=auto to phalanx train, or use phalanx plan")
    elif deepspeed_config.is_config(written):
        values, remarks = with_engine(parse_settings("", path, overrides), path, written, path, ranks)
        values = parse_settings(as_yaml(values), path, split_overrides(overrides)[1])
        read_job(path, (), as_yaml(merged({"model": "any", "data": {"path": "any"}}, values)))
    elif has_trainer_keys(written):
        raise ConfigError(
            f"{path}: the keys of Trainer, TRL, Axolotl and LLaMA-Factory are not converted; `phalanx train {path}` "
            "lists what to write in place of each"
        )
    else:
        raise ConfigError(
            f"{path}: this is neither DeepSpeed's config, with keys such as zero_optimization, nor torchtune's, "
            "with _component_"
        )
    if ranks is None and any("data rank" in remark for remark in remarks):
        remarks.append("the file's batch depends on the ranks; --devices N gives the one that N of them had")
    return as_yaml(values), remarks
