"""Follows who waits for whom to its end."""

from collections.abc import Hashable, Iterable, Mapping
from typing import TypeVar

import networkx

Node = TypeVar("Node", bound=Hashable)


def dead_ends(waits: Mapping[Node, Iterable[Node]]) -> list[set[Node]]:
    """The sets in which all waiting ends: one node that waits for nothing, or nodes that wait only for each other.

    Let an operation be a node between the ranks that are in it and those that it lacks, and the cost stays linear.
    """
    return list(networkx.attracting_components(networkx.from_dict_of_lists(waits, networkx.DiGraph)))
