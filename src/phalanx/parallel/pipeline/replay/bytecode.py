"""Reads from a function's bytecode which variables and attributes it names."""

import dis
from collections.abc import Iterator
from functools import cache
from types import CodeType
from typing import NamedTuple


class CodeNames(NamedTuple):
    """Holds the names in a function, and in the functions and comprehensions inside it."""

    globals: set[str]
    attributes: set[str]
    assigned_attributes: set[str]
    imports: set[str]


@cache
def names_in(code: CodeType) -> CodeNames:
    instructions = [instruction for inner in _nested(code) for instruction in dis.get_instructions(inner)]

    def operands(*suffixes: str) -> set[str]:
        names = {instruction.argval for instruction in instructions if instruction.opname.endswith(suffixes)}
        return {name for name in names if not name.startswith("__")}

    return CodeNames(
        globals=operands("_GLOBAL"),
        attributes=operands("_ATTR", "_METHOD"),
        assigned_attributes=operands("STORE_ATTR"),
        imports=operands("IMPORT_NAME", "IMPORT_FROM"),
    )


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)
