"""Reads from the source of a module's `forward` the order in which it uses its attributes.

It serves where a dry run cannot: in code with many optional arguments, or that needs real values.
"""

import ast
import inspect
from collections.abc import Iterator
from functools import cache
from typing import Any

Mention = tuple[str, bool]  # an attribute of `self`, and whether it is used, rather than only asked for an attribute


def order_of_use(cls: type) -> dict[str, int]:
    """Returns a position for each attribute: its last use, since an earlier one is often in a branch that returns."""
    mentions = list(enumerate(_through_methods(cls, "forward", ())))
    return {name: at for at, (name, _) in mentions[::-1]} | {name: at for at, (name, used) in mentions if used}


def _through_methods(cls: type, method: str, callers: tuple[str, ...]) -> Iterator[Mention]:
    function = getattr(cls, method, None)
    if inspect.isfunction(function) and method not in callers:
        for name, used in _in_function(function):
            yield from _through_methods(cls, name, (*callers, method))
            yield name, used


@cache
def _in_function(function: Any) -> tuple[Mention, ...]:
    try:
        source = inspect.getsource(function)
        tree = ast.parse(f"if True:\n{source}" if source[0].isspace() else source)
    except (OSError, TypeError, SyntaxError):
        return ()
    return tuple(_in_node(tree, used=True))


def _in_node(node: ast.AST, *, used: bool, called: bool = False) -> Iterator[Mention]:
    """Yields mentions in the order of evaluation, in which a call comes after its arguments."""
    match node:
        case ast.Attribute(ast.Name("self"), name):
            yield name, used
        case ast.Attribute(owner):
            yield from _in_node(owner, used=called, called=called)
        case ast.Call(function, args, keywords):
            for argument in (*args, *keywords):
                yield from _in_node(argument, used=True)
            yield from _in_node(function, used=True, called=True)
        case _:
            for child in ast.iter_child_nodes(node):
                yield from _in_node(child, used=True)
