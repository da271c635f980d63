"""Takes the router losses of transformers' mixtures of experts apart, into sums that add up over the parts of a batch.

A load-balancing loss multiplies two means over all tokens: how often each expert is chosen, and its router probability.
The losses of a batch's parts therefore do not add up to the batch's. Each family computes it in a function of its
modeling file, so the engine stands in for that function while the model runs.
"""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache, partial, wraps
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from phalanx.model.huggingface import is_hugging_face

SWITCH = "output_router_logits"  # in a config or in a model's inputs
UNKNOWN_ROUTER_LOSS = "may hold a router loss of no known kind"
_FUNCTIONS = ("load_balancing_loss_func", "router_z_loss_func")
_SHARED_MODULE = "transformers.models.mixtral.modeling_mixtral"  # TRL calls its function for every family
_STANDARD = ("gate_logits", "num_experts", "top_k", "attention_mask")

# Set while a model runs for an experiment, such as a probe of its loss, and while the engine only counts its routing.
in_trial: ContextVar[bool] = ContextVar("in trial", default=False)
is_counting: ContextVar[bool] = ContextVar("is counting", default=False)
_replacement: ContextVar[Callable[["RouterCall"], Any] | None] = ContextVar("replacement", default=None)
_interceptors: set[Callable[..., Any]] = set()
_of_whole_batches = WeakIdKeyDictionary()


class RouterSums(NamedTuple):
    vector: Tensor  # in fp64; a batch's is the sum of its parts'
    loss_of: Callable[[Tensor], Tensor]  # takes such a vector


class RouterCall(NamedTuple):
    """One call of a family's loss function."""

    function: Callable[..., Any]
    arguments: Mapping[str, Any]

    def run(self) -> Any:
        return self.function(**self.arguments)

    def zero(self) -> Tensor:
        """Returns a loss that leaves the router out."""
        return of_whole_batch(torch.zeros((), device=next(iter(self.arguments.values()))[0].device))

    def but(self, **arguments: Any) -> "RouterCall":
        return RouterCall(self.function, {**self.arguments, **arguments})

    def sums(self) -> RouterSums | None:
        """Returns None if the function is of no known kind."""
        arguments = self.arguments
        if tuple(arguments) in (("router_probs", "expert_indices"), ("router_logits",)):
            return _mean_over_sequences(self.run(), len(next(iter(arguments.values()))))
        if "num_keys" in arguments:  # Doge's product keys: an expert's logit is the sum of two
            logits = [(x.unsqueeze(-1) + y.unsqueeze(-2)).flatten(-2) for x, y in arguments["gate_logits"]]
            vector = _token_sums(logits, arguments["top_k"], arguments["attention_mask"])
            return RouterSums(vector, lambda total: _balance_loss(total) / arguments["top_k"])
        if tuple(arguments) == _STANDARD and _is_standard(self.function):
            vector = _token_sums(arguments["gate_logits"], arguments["top_k"], arguments["attention_mask"])
            return RouterSums(vector, _balance_loss)
        return None


class RouterFunctions:
    """The loss functions that a model may call. It is false for a model without routers."""

    def __init__(self, model: nn.Module) -> None:
        models: list[Any] = [module for module in model.modules() if is_hugging_face(module, "PreTrainedModel")]
        self.models = models
        self._configs = [each.config for each in models if _places_in(type(each).__mro__)]
        self._places = _places_in([kind for each in models for kind in type(each).__mro__])
        if any(hasattr(each.config, SWITCH) for each in models):
            self._places.add((import_module(_SHARED_MODULE), _FUNCTIONS[0]))

    def __bool__(self) -> bool:
        return bool(self._places)

    @property
    def are_switched_on(self) -> bool:
        return any(getattr(config, SWITCH, False) for config in self._configs)

    @contextmanager
    def held_back(self) -> Iterator[list[RouterCall]]:
        """Makes the router losses zero, and collects the calls that would have computed them."""
        calls: list[RouterCall] = []

        def hold(call: RouterCall) -> Tensor:
            calls.append(call)
            return call.zero()

        with self.replaced(hold):
            yield calls

    @contextmanager
    def replaced(self, replacement: Callable[[RouterCall], Any]) -> Iterator[None]:
        """Sends this thread's calls to `replacement`."""
        with ExitStack() as undo:
            undo.callback(_replacement.reset, _replacement.set(replacement))
            for module, name in self._places:
                if (function := getattr(module, name)) not in _interceptors:
                    undo.callback(setattr, module, name, function)
                    setattr(module, name, _intercepted(function))
            yield


def of_whole_batch(loss: Tensor) -> Tensor:
    """Marks a router loss as the same for all parts of a batch."""
    _of_whole_batches[loss] = True
    return loss


def router_losses(output: Mapping[str, Any], *, of_whole: bool) -> list[Tensor]:
    """Returns the router losses in a transformers output that are the whole batch's, or that are its part's."""
    named = (value for name, value in output.items() if name.endswith(("aux_loss", "z_loss")))
    scalars = (value for value in named if isinstance(value, Tensor) and value.numel() == 1)
    return [value for value in scalars if (value in _of_whole_batches) == of_whole]


def has_unknown_router_loss(output: Mapping[str, Any]) -> bool:
    """Whether a mixture of experts has computed a loss on its part of a batch, in a way of its own."""
    return output.get("router_logits") is not None and bool(router_losses(output, of_whole=False))


def _places_in(classes: Sequence[type]) -> set[tuple[ModuleType, str]]:
    modules = filter(None, (sys.modules.get(each.__module__) for each in classes))
    return {(module, name) for module in modules for name in _FUNCTIONS if name in vars(module)}


@cache
def _intercepted(function: Callable[..., Any]) -> Callable[..., Any]:
    """There is one for each function, or a compiled model would compile again. Other threads get the function."""
    signature = inspect.signature(function)

    @wraps(function)
    def intercept(*args: Any, **kwargs: Any) -> Any:
        bound, replacement = signature.bind(*args, **kwargs), _replacement.get()
        bound.apply_defaults()
        call = RouterCall(function, bound.arguments)
        logits = next(iter(bound.arguments.values()))
        if not (replacement and isinstance(logits, Tensor | tuple)):
            return call.run()
        if isinstance(logits, tuple) and not logits:  # a pipeline's first tracing run lacks those of earlier stages
            return of_whole_batch(torch.zeros(()))
        return replacement(call)

    _interceptors.add(disabled := torch.compiler.disable(intercept))
    return disabled


def _token_sums(logits: Sequence[Tensor], top_k: int, mask: Tensor | None) -> Tensor:
    """Returns how often each expert was chosen, the sum of its probabilities, and the tokens, over all layers."""
    experts, device = logits[0].shape[-1], logits[0].device
    weights = None if mask is None else mask.reshape(-1, 1).to(device, torch.float32)
    total = torch.zeros(2 * experts + 1, dtype=torch.float64, device=device)
    for layer in logits:
        probabilities = layer.reshape(-1, experts).softmax(-1)
        chosen = probabilities.topk(top_k).indices
        each = torch.ones(len(chosen), 1, device=device) if weights is None else weights
        counts = each.new_zeros(experts).scatter_add_(0, chosen.flatten(), each.expand_as(chosen).flatten())
        total = total + torch.cat([counts, (probabilities.float() * each).sum(0), each.sum(0)])
    return total


def _balance_loss(total: Tensor) -> Tensor:
    chosen, probabilities = (total[:-1] / total[-1].clamp(min=1)).chunk(2)
    return len(chosen) * (chosen * probabilities).sum()


def _mean_over_sequences(loss: Tensor, sequences: int) -> RouterSums:
    """Switch Transformers balance each sequence by itself."""
    vector = torch.stack([loss, torch.ones_like(loss)]).double() * sequences
    return RouterSums(vector, lambda total: total[0] / total[1].clamp(min=1))


@cache
def _is_standard(function: Callable[..., Any]) -> bool:
    """Tries a function on two layers that favour different experts, since other code may reuse its name."""
    random = partial(torch.randn, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu")
    logits, mask = tuple(random(12, 5) + 2 * random(5) for _ in range(2)), (random(3, 4) > -0.5).long()
    ours = [_balance_loss(_token_sums(logits, 2, each)).float() for each in (None, mask)]
    return torch.allclose(torch.stack(ours), torch.stack([function(logits, 5, 2, each) for each in (None, mask)]))
