"""The ways in which data says that something is not to be trained. Each is obeyed or refused."""

import re
from collections.abc import Mapping
from typing import Any

from phalanx.errors import DataError
from phalanx.finetune.data.json_values import brief

IGNORE_HINT = "if it means something else, set data.ignore=[markers]"
# Each marker, with the value at which it excludes what it stands on.
EXCLUDING_VALUES = {
    **dict.fromkeys(["masked", "ignore", "skip"], True),
    **dict.fromkeys(["weight", "loss_weight", "sample_weight", "loss", "loss_scale"], False),
    **dict.fromkeys(["loss_mask", "step_loss_mask", "train", "training", "trainable", "learn"], False),
}
# `mask` is true for trained text in some data, and for excluded text in other data. The others mark character ranges.
_UNCLEAR = ("mask", "train_detail", "training_detail")
_OFTEN_DATA = ("loss", "train", "training", "learn", "ignore", "skip")  # as columns, unless they hold true or false
_VERDICTS = ("label", "kto_tag")  # of unpaired preference data
_PREFERENCE = re.compile(
    r"(chosen|rejected|(non_|dis)?preferred)(_(response|answer|completion|output|message|text)s?)?"
)
_TRUTHS = {
    **dict.fromkeys(["true", "t", "yes", "y", "on"], True),
    **dict.fromkeys(["false", "f", "no", "n", "off"], False),
}


def is_excluded(fields: Mapping[str, Any], where: str) -> bool:
    """Returns whether a marker among these fields of a message, or of a part of one, says not to train it."""
    for name in _UNCLEAR:
        if not _is_empty(fields.get(name)):
            raise DataError(
                f"{where}: '{name}' is not supported; give an answer a weight of 0 to spare it; {IGNORE_HINT}"
            )
    excluded = False
    for name in sorted(EXCLUDING_VALUES.keys() & fields.keys()):
        if _is_empty(value := fields[name]):
            continue
        if (truth := _truth(value)) is None:
            raise DataError(f"{where}: '{name}' should be true or false, or 1 or 0, not {brief(value)}; {IGNORE_HINT}")
        excluded |= truth == EXCLUDING_VALUES[name]
    return excluded


class SampleMarkers:
    """Reads the markers among the columns that a format leaves free."""

    def __init__(self, is_text: bool) -> None:
        self._verdicts = () if is_text else _VERDICTS
        # By column: the complaint about the first 0 among verdicts, or about the first sample that a marker excluded.
        self._zeros: dict[str, str] = {}
        self._excluded: dict[str, str] = {}
        self._others: dict[str, str] = {}  # the first value that is neither true nor false
        self.obeyed: set[str] = set()

    def excludes(self, free: Mapping[str, Any], place: str) -> bool:
        for name in self._verdicts:
            if _is_empty(value := free.get(name)):
                continue
            if str(value).strip().lower() == "false":
                raise DataError(_bad_answer(name, "false"))
            if (truth := _truth(value)) is None:
                self._others.setdefault(name, brief(value))
            elif not truth:
                self._zeros.setdefault(name, f"{place}: {_bad_answer(name, value)}")
        markers = {name: value for name, value in free.items() if name in EXCLUDING_VALUES or name in _UNCLEAR}
        for name in markers.keys() & _OFTEN_DATA:
            if (truth := _truth(markers[name])) == EXCLUDING_VALUES[name]:
                self._excluded.setdefault(name, f"{place}: '{name}' is {markers[name]}, which marks it as not to train")
            elif truth is None and not _is_empty(value := markers.pop(name)):
                self._others.setdefault(name, brief(value))
        self.obeyed |= markers.keys()
        return is_excluded(markers, "a column")

    def complaint(self) -> str | None:
        """Returns an error that shows only after the last sample: whether a column holds verdicts or other data."""
        for name, text in self._excluded.items():
            if name in self._others:
                return f"{text}, but the column also holds {self._others[name]}; write true or false; {IGNORE_HINT}"
        return next((text for name, text in self._zeros.items() if name not in self._others), None)


def refuse_preferences(cells: Mapping[str, Any], mapped: set[str]) -> None:
    """Refuses preference data, unless the job maps one of its columns and so says which answer it trains."""
    names = sorted(filter(_PREFERENCE.fullmatch, cells))
    held = [name for name in names if not _is_empty(cells[name]) and str(cells[name])[:6].lower() != "false"]
    if held and mapped.isdisjoint(names):
        listed = " and ".join(f"'{name}'" for name in held)
        raise DataError(
            f"it holds preference data in {listed}, which supervised fine-tuning cannot use; for DPO, set task=dpo, "
            "and name other columns in data.columns.chosen and data.columns.rejected; to train on the better "
            "answers alone, map their column, as in data.columns.completion=chosen or data.columns.messages=chosen, "
            "or set data.ignore=[markers] to train on the other columns"
        )


def _bad_answer(name: str, value: Any) -> str:
    return (
        f"'{name}' is {value}, which marks a bad answer in preference data; remove these samples, or give them a "
        f"weight of 0; {IGNORE_HINT}"
    )


def _truth(value: Any) -> bool | None:
    if isinstance(value, list | dict):
        return None
    try:
        return {0.0: False, 1.0: True}.get(float(text := str(value).strip().lower()))
    except ValueError:
        return _TRUTHS.get(text)


def _is_empty(value: Any) -> bool:
    return value in (None, "", [], {}, "[]")
