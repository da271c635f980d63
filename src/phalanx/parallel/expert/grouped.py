"""Runs this rank's experts of a layer on the tokens that it has received.

A *pair* is a token and one of its experts. What each expert computes follows from the attributes of transformers'
interface. The gate and any norm are the module's own code, and adapters stay in their low-rank form.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from phalanx.parallel.expert.matmul import ALIGNMENT, Groups, Stack, grouped_linear
from phalanx.parallel.expert.plan import ExpertLayer
from phalanx.parallel.expert.selection import Selection


@dataclass(frozen=True)
class Pairs:
    """The pairs that this rank computes, sorted by expert."""

    selection: Selection  # of the received tokens
    experts: Tensor  # each pair's, counted within this rank
    groups: Groups
    senders: Sequence[tuple[int, int]] = ()  # where adapters drop: each sender's seed, and its number of pairs


class Leaves:
    """Stands for a layer's parameters in the graph of one call."""

    def __init__(self, read: Callable[[nn.Parameter], Tensor], trained: Collection[nn.Parameter]) -> None:
        self._read, self._trained = read, trained
        self.by_parameter: dict[nn.Parameter, Tensor] = {}  # of those that train, and that the call has used

    def copy(self, parameter: nn.Parameter) -> Tensor:
        """For a small parameter, of which a view would keep the whole gathered layer alive."""
        return self._leaf(parameter, self._read(parameter).clone())

    def stack(self, parameter: nn.Parameter, *, is_transposed: bool) -> Stack:
        hollow = torch.empty((), dtype=parameter.dtype, device=parameter.device).expand(parameter.shape)
        return Stack(self._leaf(parameter, hollow), partial(self._read, parameter), is_transposed)

    def _leaf(self, parameter: nn.Parameter, values: Tensor) -> Tensor:
        if parameter in self._trained:
            self.by_parameter[parameter] = values.requires_grad_()
        return values


def run_experts(
    layer: ExpertLayer,
    leaves: Leaves,
    tokens: Tensor,
    scores: Tensor,
    pairs: Pairs,
    adapters: Collection[str] = (),
) -> Tensor:
    """Returns each token's sum over this rank's experts, weighted by `scores` [tokens, experts of a token]."""
    experts, (first, second) = layer.experts, layer.projections
    project = partial(_project, layer, leaves, pairs, adapters)
    has_norm = getattr(experts, "has_post_expert_norm", False)
    is_linear = not has_norm and f"{second}_bias" not in experts._parameters
    scores = scores.flatten().gather(0, pairs.selection.entries).to(tokens.dtype)[:, None]
    with _with_own_parameters(experts, leaves):
        inner = _activate(layer, project(first, tokens, pairs.selection)).to(tokens.dtype)
        if is_linear:  # then backward needs no pair's output, which is usually the wider
            return pairs.selection.collapse(project(second, inner * scores))
        outputs = project(second, inner)
        if has_norm:
            outputs = experts._apply_post_expert_norm(outputs, pairs.experts)
    return pairs.selection.collapse((outputs * scores).to(tokens.dtype))


def _activate(layer: ExpertLayer, projected: Tensor) -> Tensor:
    experts = layer.experts
    if layer.is_routed:
        return experts._apply_gate(projected) if experts.has_gate else experts.act_fn(projected)
    gate, up = projected.chunk(2, dim=-1)
    return up * experts.act_fn(gate)


def _project(
    layer: ExpertLayer,
    leaves: Leaves,
    pairs: Pairs,
    adapters: Collection[str],
    name: str,
    x: Tensor,
    selection: Selection | None = None,
) -> Tensor:
    stack = leaves.stack(layer.projections[name], is_transposed=layer.is_transposed)
    result = grouped_linear(x.to(stack.leaf.dtype), stack, pairs.groups, selection)
    if (bias := layer.experts._parameters.get(f"{name}_bias")) is not None:
        is_of_expert = pairs.experts[:, None] == torch.arange(bias.shape[0], device=x.device)
        result = torch.addmm(result, is_of_expert.to(result.dtype), leaves.copy(bias))  # whose backward sums in fp32
    wrapper = layer.adapters.get(name)
    for adapter in (adapter for adapter in adapters if wrapper is not None and adapter in wrapper.r):
        result = result + _low_rank(wrapper, adapter, leaves, pairs, x, selection).to(result.dtype)
    return result


def _low_rank(wrapper: Any, name: str, leaves: Leaves, pairs: Pairs, x: Tensor, selection: Selection | None) -> Tensor:
    rank = wrapper.r[name]
    down = leaves.copy(wrapper.lora_A[name].weight).unflatten(0, (-1, rank))  # [experts, rank, inputs]
    up = leaves.copy(wrapper.lora_B[name].weight).unflatten(1, (rank, -1)).permute(2, 0, 1)
    padding = -rank % ALIGNMENT
    down, up = functional.pad(down, (0, 0, 0, padding)), functional.pad(up, (0, padding)).contiguous()
    if pairs.senders and (rate := getattr(wrapper.lora_dropout[name], "p", 0)):
        x = x if selection is None else functional.embedding(selection.rows, x)
        x, selection = _dropout(x, rate, pairs, salt=len(wrapper.parameter_name)), None
    inner = grouped_linear(x.to(down.dtype), Stack(down, down.detach), pairs.groups, selection)
    return grouped_linear(inner * wrapper.scaling[name], Stack(up, up.detach), pairs.groups)


def _dropout(x: Tensor, rate: float, pairs: Pairs, *, salt: int) -> Tensor:
    """Draws each sender's mask from its own seed, so that a recomputation repeats it in any other company."""
    masks = []
    for seed, count in pairs.senders:
        generator = torch.Generator(x.device).manual_seed(hash((seed, salt)))
        masks.append(x.new_empty(count, x.shape[1], dtype=torch.bool).bernoulli_(1 - rate, generator=generator))
    return x * torch.cat(masks)[pairs.selection.by_row.argsort()] / (1 - rate or 1)


@contextmanager
def _with_own_parameters(experts: nn.Module, leaves: Leaves) -> Iterator[None]:
    """Gives values to the parameters that the module's own code reads, such as a norm's."""
    with ExitStack() as undo:
        for module in experts.modules():
            table: dict[str, Any] = module._parameters
            for name, parameter in list(module.named_parameters(recurse=False)):
                if module is not experts or not name.removesuffix("_bias").endswith("_proj"):
                    undo.callback(table.__setitem__, name, parameter)
                    table[name] = leaves.copy(parameter)
        yield
