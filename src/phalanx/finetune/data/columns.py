"""Decides the data's format from its columns, and accounts for each column: it is read, refused or reported."""

from collections.abc import Mapping
from typing import Any

from phalanx.errors import DataError
from phalanx.finetune.data.config import FORMATS, Format, normalize_name
from phalanx.finetune.data.json_values import DuplicateKeyDict, brief

# An answer would refer to what these hold, so it cannot be learned without them.
_UNSUPPORTED = ("image", "images", "audio", "audios", "video", "videos")


class Columns:
    """Maps a file's columns to a format's. One that `mapping` (`data.columns`) names has that meaning only."""

    def __init__(
        self,
        first_row: Mapping[str, Any],
        wanted: str,
        mapping: Mapping[str, str],
        formats: Mapping[str, Format] = FORMATS,
    ) -> None:
        self._mapping = {ours: normalize_name(theirs) for ours, theirs in mapping.items()}
        self._seen = {normalize_name(name): name for name in first_row}
        self._also_read: set[str] = set()
        self.format = self._choose_format(wanted, formats)
        names = (*formats[self.format].required, *formats[self.format].optional)
        names += tuple(name for name in formats[self.format].if_mapped if name in mapping)
        if idle := [ours for ours in mapping if ours not in names]:
            complaint = f"data.columns maps '{idle[0]}', but {self.format} data has only {', '.join(names)}"
            raise DataError(self.absent() or complaint)
        self._sources = {name: name for name in names if name not in self._mapping.values()} | self._mapping

    def read(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the format's columns, under Phalanx's names."""
        self._seen |= {normalize_name(name): name for name in row}
        cells = with_normalized_names(row)
        has_functions = cells.get("functions") and self._is_free("functions")  # OpenAI's older name
        if has_functions and "tools" in self._sources and "tools" not in self._mapping:
            if cells.get("tools"):
                raise DataError("it has both 'tools' and 'functions'; data.columns.tools says which to read")
            cells["tools"] = cells.pop("functions")
            self._also_read.add("functions")
        for name in _UNSUPPORTED if self.format != "text" else ():
            if self._is_free(name) and cells.get(name) not in (None, "", "[]", []):
                takers = "; only task sft on a model with a vision tower takes images" if "image" in name else ""
                raise DataError(f"this job trains on text alone, and does not support '{name}'{takers}")
        return {ours: cells.get(theirs) for ours, theirs in self._sources.items()}

    def take(self, cells: Mapping[str, Any], name: str) -> Any:
        """Returns a cell that is read beside the format's, unless `data.columns` has given it another meaning."""
        self._also_read.add(name)
        return cells.get(name) if self._is_free(name) else None

    def free(self, cells: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the cells of the columns that the format does not read."""
        return {name: value for name, value in cells.items() if self._is_free(name)}

    def unused(self) -> set[str]:
        return self._seen.keys() - self._sources.values() - self._also_read

    def absent(self) -> str | None:
        """Returns an error if `data.columns` names a column that no row has had."""
        absent = [theirs for theirs in self._mapping.values() if theirs not in self._seen]
        return f"data.columns names '{absent[0]}', but the columns are {self._listed()}" if absent else None

    def _choose_format(self, wanted: str, formats: Mapping[str, Format]) -> str:
        if wanted not in ("auto", *formats):
            raise DataError(f"data.format is {wanted}, but this task reads {', '.join(formats)}; change one of them")
        names = (self._seen.keys() - self._mapping.values()) | self._mapping.keys()
        candidates = {name: each.required for name, each in formats.items() if wanted in ("auto", name)}
        if fitting := [name for name, required in candidates.items() if names.issuperset(required)]:
            format = max(fitting, key=lambda name: sum(column in self._mapping for column in candidates[name]))
            if all(self._mapping.get(column, column) in self._seen for column in candidates[format]):
                return format
        expected = "; or ".join(" and ".join(required) for required in candidates.values())
        raise DataError(
            self.absent()
            or f"the columns are {self._listed()}, but should include {expected} (data.columns maps other names)"
        )

    def _is_free(self, name: str) -> bool:
        return name not in self._sources.values()

    def _listed(self) -> str:
        return ", ".join(map(brief, self._seen.values()))


def with_normalized_names(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the fields under their normalized names, and refuses two with the same name."""
    if isinstance(fields, DuplicateKeyDict):
        raise DataError(f"{brief(fields.key)} is given twice in {brief(fields)}")
    named = {normalize_name(name): value for name, value in fields.items()}
    if len(named) < len(fields):
        raise DataError(f"two columns differ only in case or spaces, among {', '.join(fields)}")
    return named
