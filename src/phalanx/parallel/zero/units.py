"""Groups a model's parameters into units, which are gathered and reduced as one.

Units follow the model's repeated blocks. The order in which a block defines its layers is often not the
order in which it runs them, and inside one unit that does not matter.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from torch import nn

from phalanx.model.blocks import find_blocks
from phalanx.parallel.zero.schedule import EXPERTS, GATHER, NORM, Op

UNIT_ELEMENTS = 1 << 22  # neighbours are joined up to this size
SPLIT_FACTOR = 256  # a block this many times larger is taken apart


@dataclass(frozen=True)
class UnitPlan:
    units: list[list[nn.Parameter]]
    forward: list[Op]  # the order in which a forward pass probably needs units, synchronised norms and experts


def plan_units(
    model: nn.Module,
    norms: Mapping[nn.Module, int],
    left_out: Collection[nn.Parameter] = (),
    experts: Sequence[nn.Module] = (),
) -> UnitPlan:
    """Leaves out the parameters of `experts` too, the layers whose experts are split among the ranks."""
    layers = {module: index for index, module in enumerate(experts)}
    served = {parameter for module in experts for parameter in module.parameters()}
    left_out = {*left_out, *served}
    units: list[list[nn.Parameter]] = []
    unit_of: dict[nn.Parameter, int] = {}
    forward: list[Op] = []
    filled = 0
    for section in _sections(model, set(find_blocks(model)), served):
        parameters = dict.fromkeys(p for module in section for p in module.parameters(recurse=False))
        if new := [parameter for parameter in parameters if parameter not in unit_of and parameter not in left_out]:
            size = sum(parameter.numel() for parameter in new)
            if not units or filled + size > UNIT_ELEMENTS:
                units.append([])
                filled = 0
            units[-1] += new
            filled += size
            unit_of |= dict.fromkeys(new, len(units) - 1)
        for module in section:
            forward += [(NORM, norms[module])] if module in norms else []
            forward += [(EXPERTS, layers[module])] if module in layers else []
            forward += [(GATHER, unit_of[p]) for p in module.parameters(recurse=False) if p in unit_of]
    return UnitPlan(units, forward)


def _sections(module: nn.Module, blocks: set[nn.Module], served: set[nn.Parameter]) -> Iterator[list[nn.Module]]:
    """Yields the modules whose parameters stay together, in the order of definition."""
    sizes = (parameter.numel() for parameter in module.parameters() if parameter not in served)
    if module in blocks and sum(sizes) <= SPLIT_FACTOR * UNIT_ELEMENTS:
        yield list(module.modules())
        return
    yield [module]
    for child in module.children():
        yield from _sections(child, blocks, served)
