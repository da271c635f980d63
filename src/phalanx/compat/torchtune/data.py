"""Translates torchtune's `dataset`, `dataset_val` and `tokenizer`."""

import posixpath
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from phalanx.compat.keys import KeyReader, without_nulls
from phalanx.compat.torchtune.model import COMPONENT


class _Builder(NamedTuple):
    format: str
    source: str | None = None
    columns: Mapping[str, str] = {}
    subset: str | None = None


_PAIR = "prompt_completion"
_STACK_EXCHANGE = "lvwerra/stack-exchange-paired"
_BUILDERS = {
    "alpaca_dataset": _Builder("alpaca", "tatsu-lab/alpaca"),
    "alpaca_cleaned_dataset": _Builder("alpaca", "yahma/alpaca-cleaned"),
    "instruct_dataset": _Builder(_PAIR, None, {"prompt": "input", "completion": "output"}),
    "grammar_dataset": _Builder(_PAIR, "liweili/c4_200m", {"prompt": "input", "completion": "output"}),
    "samsum_dataset": _Builder(_PAIR, "Samsung/samsum", {"prompt": "dialogue", "completion": "summary"}),
    "slimorca_dataset": _Builder("sharegpt", "Open-Orca/SlimOrca-Dedup"),
    "chat_dataset": _Builder("messages"),
    "text_completion_dataset": _Builder("text"),
    "wikitext_dataset": _Builder("text", "EleutherAI/wikitext_document_level", {"text": "page"}, "wikitext-103-v1"),
    "cnn_dailymail_articles_dataset": _Builder("text", "ccdv/cnn_dailymail", {"text": "article"}, "3.0.0"),
    "preference_dataset": _Builder("preference"),
    "hh_rlhf_helpful_dataset": _Builder("preference", "RLHFlow/HH-RLHF-Helpful-standard"),
    "stack_exchange_paired_dataset": _Builder(
        "preference", _STACK_EXCHANGE, {"prompt": "question", "chosen": "response_j", "rejected": "response_k"}
    ),
}
_COLUMNS = {  # by format: the keys of column_map, and the job's names for them
    "alpaca": {name: name for name in ("instruction", "input", "output")},
    _PAIR: {"input": "prompt", "output": "completion"},
    "sharegpt": {"conversations": "conversations"},
    "preference": {name: name for name in ("prompt", "chosen", "rejected")},
}
_FILE_KINDS = ("json", "csv", "parquet", "text")
_LOADING_KEYS = ("trust_remote_code", "cache_dir", "num_proc", "keep_in_memory")
_TOKENIZER_KEYS = ("path", "merges_*", "vocab_path", "max_num_tiles", "tokenizer*_json_path", "generation_config_path")


def data_keys(keys: KeyReader, overridden: Collection[str], count: int) -> dict[str, Any]:
    """`count` is the length of a list in `dataset`, whose entries are then numbered sections, or 0."""
    data = _sources(keys, count) if count else _dataset(keys, "dataset", "data.path" in overridden)
    has_validation = keys.given.get(f"dataset_val.{COMPONENT}") or keys.given.get("dataset_val")
    every = keys.take("run_val_every_n_steps", int) if has_validation else None
    if every:
        data |= _validation(keys, data, "data.path" in overridden)
    else:
        keys.ignore("dataset_val", "run_val_every_n_steps")
    if "data.path" in overridden:
        data.pop("subset", None)
    lengths = [keys.take(f"{section}.max_seq_len", int) for section in ("dataset", "tokenizer")]
    length = lengths[0] or lengths[1]
    if not length and data.get("packed") and "data.max_length" not in overridden:
        keys.complain("dataset.packed needs tokenizer.max_seq_len")
    data |= {"max_length": length or "longest", "shuffle": keys.take("shuffle", bool, True), "drop_last": True}
    _tokenizer(keys)
    keys.remarks.append("an epoch's last batch is dropped if it is short, as in torchtune")
    return {f"data.{key}": value for key, value in data.items()} | {"eval.every": every or None}


def _sources(keys: KeyReader, count: int) -> dict[str, Any]:
    sources = [without_nulls(_dataset(keys, f"dataset.{number}", False)) for number in range(count)]
    data: dict[str, Any] = {"sources": sources}
    for ours, theirs in (("packed", "packed"), ("train_on_prompt", "train_on_input")):
        values = {source.pop(ours) for source in sources if ours in source}
        if len(values) > 1:
            keys.complain(f"dataset: {theirs} should be the same in all datasets of the list")
        data[ours] = next(iter(values), None)
    return data


def _validation(keys: KeyReader, data: Mapping[str, Any], has_path: bool) -> dict[str, Any]:
    held_out = _dataset(keys, "dataset_val", has_path)
    split = held_out.get("split") or "train"
    differing = {key for key in {*data, *held_out} - {"split", "packed"} if held_out.get(key) != data.get(key)}
    if differing == {"path"} and split == "train" and keys.given.get("dataset_val.source") in _FILE_KINDS:
        return {"validation_file": held_out["path"]}
    if differing:
        keys.complain(
            "dataset_val should differ from dataset only in its split or file; run_val_every_n_steps=null ignores it"
        )
    return {"validation": split}


def _tokenizer(keys: KeyReader) -> None:
    path = f"tokenizer.{COMPONENT}"
    if not keys.take(path, str, "torchtune.").startswith("torchtune."):
        keys.refuse(path, "the model's own tokenizer is used")
    keys.choose("tokenizer.truncation_type", {"right": None})
    keys.ignore(*(f"tokenizer.{key}" for key in _TOKENIZER_KEYS))
    keys.remarks.append(
        "the tokenizer and chat template are the model folder's, and may write other tokens around a message than "
        "torchtune's; phalanx train --preview shows them"
    )


def _dataset(keys: KeyReader, section: str, has_path: bool) -> dict[str, Any]:
    def take(key: str, kind: type, default: Any = None) -> Any:
        return keys.take(f"{section}.{key}", kind, default)

    if isinstance(keys.given.get(section), list):
        keys.take(section, list)
        keys.complain(f"{section}: a list of several datasets is not supported here; join them in one folder or file")
        return {}
    builders = {f"torchtune.datasets.{name}": builder for name, builder in _BUILDERS.items()}
    if not (builder := keys.choose(f"{section}.{COMPONENT}", builders, advice=f"a job reads {', '.join(_BUILDERS)}")):
        keys.take_section(section)
        if keys.given.get(f"{section}.{COMPONENT}") is None:
            keys.complain(f"{section}.{COMPONENT} is needed")
        return {}
    format, columns = builder.format, dict(builder.columns)
    columns |= without_nulls({ours: take(f"column_map.{key}", str) for key, ours in _COLUMNS.get(format, {}).items()})
    if format == "messages":
        styles = {"openai": ("messages", "messages"), "sharegpt": ("sharegpt", "conversations")}
        format, column = keys.choose(f"{section}.conversation_style", styles, styles["openai"])
        columns = without_nulls({column: take("conversation_column", str)})
    data: dict[str, Any] = {"path": _path(keys, section, builder.source, has_path), "format": format}
    if format == "text":
        columns |= without_nulls({"text": take("column", str)})
        if not take("add_eos", bool, True):
            keys.refuse(f"{section}.add_eos")
        keys.remarks.append("a text beyond the length is split, and all of it is trained")
        keys.ignore(f"{section}.split_across_pack")
    elif format == "preference":
        if take("train_on_input", bool):
            keys.refuse(f"{section}.train_on_input", "only the answers count, and a shared prompt would cancel out")
        if data["path"] == _STACK_EXCHANGE and not has_path:
            keys.complain(
                f"{section}: torchtune reads only the folder data/rl of {_STACK_EXCHANGE}; download it, and name it "
                "with data.path=FOLDER"
            )
        data["system"] = take("new_system_prompt", str)
    else:
        trains_all = take("train_on_input", bool)
        masks = {"train_on_all": True, "train_on_assistant": False}
        by_mask = keys.choose(f"{section}.masking_strategy", masks, format == "alpaca")
        data["train_on_prompt"] = by_mask if trains_all is None else trains_all
        data |= {"alpaca_prompt": True} if format == "alpaca" else {"system": take("new_system_prompt", str)}
        if format == "alpaca" and data["train_on_prompt"] and section == "dataset":
            keys.remarks.append("Alpaca's prompts are trained too, as in torchtune, unless train_on_input is false")
    keys.ignore(*(f"{section}.{key}" for key in _LOADING_KEYS))
    subset = take("name", str) or take("subset", str, builder.subset if data["path"] == builder.source else None)
    rest = {"subset": subset, "split": take("split", str), "packed": take("packed", bool, False)}
    return data | rest | {"columns": columns or None}


def _path(keys: KeyReader, section: str, source: str | None, has_path: bool) -> str | None:
    source, path = keys.take(f"{section}.source", str, source), f"{section}.data_files"
    if f"{path}.train" in keys.given:
        path += ".train"
    if isinstance(files := keys.given.get(path), list) and len(files) == 1:
        [keys.given[path]] = files
    if isinstance(keys.given.get(path), list):
        keys.refuse(path, "name one file, a folder or a pattern")
        return None
    if (file := keys.take(path, str)) and source not in _FILE_KINDS:
        keys.refuse(path, f"for files of your own, set {section}.source to {', '.join(_FILE_KINDS)}")
    if source in _FILE_KINDS and (folder := keys.take(f"{section}.data_dir", str)):
        file = posixpath.join(folder, file) if file else folder
    found = file if source in _FILE_KINDS else source
    if not found and not has_path:
        keys.complain(f"{path if source else f'{section}.source'} is needed")
    return found
