"""Limits on a file of settings. Without them, a few lines that refer to each other can take hours to read."""

import re
from collections.abc import Iterator
from typing import Any

import yaml

MOST_CHARACTERS = 10_000_000  # of a file, and of all values once each `${...}` is replaced
MOST_DEPTH = 32  # of sections and lists, of `${` inside `${`, and of keys that refer to the next
MOST_REFERENCES = 10_000

_Path = tuple[str, ...]
_REFERENCE = re.compile(r"\$\{\s*(?:oc\.(?:select|deprecated|dict\.\w+)\s*:\s*['\"]?)?(\.*)([\w\-.\[\]]*)")


def require_shallow(text: Any, loader: Any) -> None:
    """Refuses deep nesting. It reads the parser's events, since building such a value overflows the stack."""
    depth = 0
    for event in yaml.parse(text, loader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        inner = _nesting(event.value) if isinstance(event, yaml.ScalarEvent) else 0
        if max(depth, inner) > MOST_DEPTH:
            what = "${...} is" if inner > MOST_DEPTH else "sections and lists are"
            raise ValueError(f"{what} nested more deeply than the limit of {MOST_DEPTH} levels; write the value out")


def require_few_references(values: Any) -> None:
    """Refuses unresolved values whose `${key}` references would take too much work or text to resolve."""
    nodes = dict(_nodes(values, ()))
    references = characters = 0

    def follow(path: _Path, chain: tuple[_Path, ...]) -> None:
        nonlocal references, characters
        for inner, value in _nodes(nodes[path], path):
            if not isinstance(value, str) or inner in chain:  # OmegaConf names a cycle
                continue
            characters += len(value)
            for dots, key in _REFERENCE.findall(value):
                references += 1
                if references > MOST_REFERENCES or characters > MOST_CHARACTERS or len(chain) > MOST_DEPTH:
                    raise ValueError(
                        f"{'.'.join((*chain, inner)[0])}: its ${{...}} goes beyond the limits of {MOST_REFERENCES:,} "
                        f"references, {MOST_DEPTH} levels or {MOST_CHARACTERS:,} characters; write the value out"
                    )
                target = (*(inner[: -len(dots)] if dots else ()), *re.findall(r"[\w\-]+", key))
                while target and target not in nodes:  # the rest may lie behind another reference
                    target = target[:-1]
                if target:
                    follow(target, (*chain, inner))

    follow((), ())


def _nodes(value: Any, path: _Path) -> Iterator[tuple[_Path, Any]]:
    yield path, value
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _nodes(item, (*path, str(key)))


def _nesting(text: str) -> int:
    """Returns how deeply the brackets of `${...}` are nested in a value."""
    if "${" not in text:
        return 0
    depth = deepest = 0
    for bracket in re.findall(r"\$\{|[][{}]", text):
        if bracket in "]}":
            depth = max(depth - 1, 0)
        elif depth or bracket == "${":
            depth += 1
        deepest = max(deepest, depth)
    return deepest
