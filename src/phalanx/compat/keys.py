"""Reads the keys of another engine's config. Invariant: each is taken, known to be unneeded, or refused by name."""

from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from phalanx.config import Config
from phalanx.config.engine import whole_as_int
from phalanx.errors import ConfigError

_KINDS = {bool: "true or false", int: "a whole number from 0", float: "a number from 0", str: "text", list: "a list"}
_MAX_NUMBER = 2**63


class KeyReader:
    """Hands out a config's values by dotted key, and collects the problems, which `finish` reports all at once."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.given = dict(leaves(values))
        self.remarks: list[str] = []
        self._unread = dict.fromkeys(self.given)  # an ordered set
        self.defaults: dict[str, Any] = {}  # what was taken for each key that is absent or null
        self._asked: list[str] = []
        self._ignored: list[str] = []
        self._problems: list[str] = []

    def take(self, path: str, kind: type, default: Any = None) -> Any:
        """Returns the key's value if it is of this type, and otherwise `default`. Null counts as absent."""
        self._asked.append(path)
        self._unread.pop(path, None)
        value: Any = self.given.get(path)
        if value is None:
            self.defaults[path] = default
            return default
        if kind is bool and isinstance(value, str):
            value = {"true": True, "false": False}.get(value.lower(), value)
        elif kind is int:
            value = whole_as_int(value)
        elif isinstance(value, tuple):
            value = list(value)
        has_type = type(value) is kind or (kind is float and type(value) is int)
        if has_type and (kind not in (int, float) or 0 <= value < _MAX_NUMBER):
            return value
        self.complain(f"{path} should be {_KINDS[kind]}, not {value!r}")
        return default

    def choose(self, path: str, choices: Mapping[str, Any], default: Any = None, advice: str = "") -> Any:
        """Returns the entry of `choices` that the key names, in any letter case."""
        if (name := self.take(path, str)) is None:
            return default
        known = {key.lower(): value for key, value in choices.items()}
        if name.lower() not in known:
            self.refuse(path, advice or f"the choices are {', '.join(choices)}")
        return known.get(name.lower(), default)

    def take_section(self, section: str) -> dict[str, Any]:
        self._asked.append(f"{section}.")
        found = [path for path in self._unread if path.startswith(f"{section}.")]
        self._unread = {path: None for path in self._unread if path not in found}
        self.defaults |= {path: None for path in found if self.given[path] is None}
        return {path.removeprefix(f"{section}."): self.given[path] for path in found}

    def ignore(self, *patterns: str) -> None:
        """Marks the keys and sections that match as having no effect on the numbers."""
        for path in list(self._unread):
            if any(fnmatchcase(path, pattern) or fnmatchcase(path, f"{pattern}.*") for pattern in patterns):
                self._ignored.append(path)
                del self._unread[path]

    def refuse(self, path: str, advice: str = "") -> None:
        self._unread.pop(path, None)
        problem = f"{path}: {self.given.get(path)!r} is not supported"
        self.complain(f"{problem} ({advice})" if advice else problem)

    def complain(self, problem: str) -> None:
        if problem not in self._problems:
            self._problems.append(problem)

    def check_engine(self, engine: Mapping[str, Any]) -> Config:
        """Validates the engine's keys that came of the file. If some are invalid, it returns the defaults."""
        problems = Config.find_problems(engine)
        for problem in problems:
            self.complain(f"it gives engine.{problem}")
        return Config() if problems else Config.from_mapping(engine)

    def finish(self, unneeded: Sequence[str], harmless: Mapping[str, Sequence[Any]]) -> None:
        """Raises for all problems and unread keys, except keys that match `unneeded` or have a `harmless` value."""
        left = {path: self.given[path] for path in self._unread}
        off = [path for path, value in left.items() if path.endswith(".enabled") and value is False]
        self.ignore(*unneeded, *(path.removesuffix(".enabled") for path in off))
        known = [*self._asked, *self._ignored, *harmless]
        unknown: list[str] = []
        for path in self._unread:
            value, section = left[path], path.partition(".")[0]
            if value in (None, *harmless.get(path, ())) or (value == {} and _any_under(path, known)):
                self._ignored.append(path)
            else:
                is_whole = sum(other.startswith(f"{section}.") for other in left) > 1 and not _any_under(section, known)
                unknown.append(section if is_whole else f"{path}: {value!r}")
        if unknown:
            self.complain(f"Phalanx does not know or does not support {', '.join(dict.fromkeys(unknown))}")
        if self._problems:
            raise ConfigError("; ".join(self._problems))
        if self._ignored:
            self.remarks.append(f"not needed here: {', '.join(self._briefly(self._ignored))}")

    def _briefly(self, paths: list[str]) -> dict[str, None]:
        """Shortens a list of keys: a section stands for its keys if they are all in the list."""
        partly = {path.partition(".")[0] for path in self.given if path not in paths}
        return dict.fromkeys(path if path.partition(".")[0] in partly else path.partition(".")[0] for path in paths)


def _any_under(section: str, paths: list[str]) -> bool:
    return any(path.startswith(f"{section}.") for path in paths)


def leaves(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each dotted key with its value. An empty section is a leaf, since it may switch something on."""
    for key, value in values.items():
        if isinstance(value, Mapping) and value:
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def nested(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Turns dotted keys into sections: the inverse of `leaves`."""
    values: dict[str, Any] = {}
    for path, value in flat.items():
        *sections, key = path.split(".")
        section = values
        for name in sections:
            section = section.setdefault(name, {})
        section[key] = value
    return values


def without_nulls(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}
