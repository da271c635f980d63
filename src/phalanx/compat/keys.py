"""Accounts for a foreign config. Invariant: each key is taken, known to be unneeded, or refused by name."""

from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

from phalanx.config import Config
from phalanx.config.engine import whole_as_int
from phalanx.errors import ConfigError

_KINDS = {bool: "true or false", int: "a whole number from 0", float: "a number from 0", str: "text", list: "a list"}
_MOST = 2**63


class Keys:
    """Faults are gathered, so that `finish` names them all at once."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.given = dict(leaves(values))
        self.remarks: list[str] = []
        self._left = dict.fromkeys(self.given)  # an ordered set
        self.defaults: dict[str, Any] = {}  # what was taken for each key that is absent or null
        self._asked: list[str] = []
        self._idle: list[str] = []
        self._faults: list[str] = []

    def take(self, path: str, kind: type, default: Any = None) -> Any:
        """Null counts as absent."""
        self._asked.append(path)
        self._left.pop(path, None)
        value: Any = self.given.get(path)
        if value is None:
            self.defaults[path] = default
            return default
        if kind is bool and isinstance(value, str):
            value = {"true": True, "false": False}.get(value.lower(), value)
        value = whole_as_int(value) if kind is int else list(value) if isinstance(value, tuple) else value
        if type(value) in (kind, *[int] * (kind is float)) and (kind not in (int, float) or 0 <= value < _MOST):
            return value
        self.complain(f"{path} should be {_KINDS[kind]}, not {value!r}")
        return default

    def choose(self, path: str, choices: Mapping[str, Any], default: Any = None, advice: str = "") -> Any:
        """What the key's text stands for, in any letter case."""
        if (name := self.take(path, str)) is None:
            return default
        known = {key.lower(): value for key, value in choices.items()}
        if name.lower() not in known:
            self.refuse(path, advice or f"the choices are {', '.join(choices)}")
        return known.get(name.lower(), default)

    def take_section(self, section: str) -> dict[str, Any]:
        self._asked.append(f"{section}.")
        found = [path for path in self._left if path.startswith(f"{section}.")]
        self._left = {path: None for path in self._left if path not in found}
        self.defaults |= {path: None for path in found if self.given[path] is None}
        return {path.removeprefix(f"{section}."): self.given[path] for path in found}

    def pass_over(self, *patterns: str) -> None:
        """These keys and sections change no number."""
        for path in list(self._left):
            if any(fnmatchcase(path, pattern) or fnmatchcase(path, f"{pattern}.*") for pattern in patterns):
                self._idle.append(path)
                del self._left[path]

    def refuse(self, path: str, advice: str = "") -> None:
        self._left.pop(path, None)
        self.complain(f"{path}: {self.given.get(path)!r} is not supported" + f" ({advice})" * bool(advice))

    def complain(self, fault: str) -> None:
        self._faults += [fault] * (fault not in self._faults)

    def check_engine(self, engine: Mapping[str, Any]) -> Config:
        try:
            return Config.from_mapping(engine)
        except ConfigError as error:
            self.complain(f"it gives engine.{error}")
            return Config()

    def finish(self, unneeded: Sequence[str], harmless: Mapping[str, Sequence[Any]]) -> None:
        """Keys that match `unneeded` change no number, nor do others at their `harmless` values."""
        left = {path: self.given[path] for path in self._left}
        off = [path for path, value in left.items() if path.endswith(".enabled") and value is False]
        self.pass_over(*unneeded, *(path.removesuffix(".enabled") for path in off))
        known = [*self._asked, *self._idle, *harmless]
        unknown: list[str] = []
        for path in self._left:
            value, section = left[path], path.partition(".")[0]
            if value in (None, *harmless.get(path, ())) or (value == {} and _any_under(path, known)):
                self._idle.append(path)
            else:
                is_whole = sum(other.startswith(f"{section}.") for other in left) > 1 and not _any_under(section, known)
                unknown.append(section if is_whole else f"{path}: {value!r}")
        if unknown:
            self.complain(f"Phalanx does not know or does not support {', '.join(dict.fromkeys(unknown))}")
        if self._faults:
            raise ConfigError("; ".join(self._faults))
        if self._idle:
            self.remarks.append(f"not needed here: {', '.join(self._briefly(self._idle))}")

    def _briefly(self, paths: list[str]) -> dict[str, None]:
        """A section stands for its keys if they are all there."""
        partly = {path.partition(".")[0] for path in self.given if path not in paths}
        return dict.fromkeys(path if path.partition(".")[0] in partly else path.partition(".")[0] for path in paths)


def _any_under(section: str, paths: list[str]) -> bool:
    return any(path.startswith(f"{section}.") for path in paths)


def leaves(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """An empty section is a leaf, since it may switch something on."""
    for key, value in values.items():
        if isinstance(value, Mapping) and value:
            yield from leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def nested(flat: Mapping[str, Any]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for path, value in flat.items():
        *sections, key = path.split(".")
        section = values
        for name in sections:
            section = section.setdefault(name, {})
        section[key] = value
    return values


def present(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}
