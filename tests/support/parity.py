"""The parity harness: trains a case under a layout, and compares with one plain PyTorch process.

Every layout goes through `check_parity`. It uses SGD by default, since Adam hides a wrong scale, and units
smaller than a layer, since large ones hide a wrong order.
"""

import sys
from dataclasses import dataclass, field, replace
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

import phalanx
from phalanx.model.huggingface import is_hugging_face
from phalanx.parallel.zero import units
from support.models import Case
from support.strict import strict_transport

TOLERANCE = 1e-5
STAGES = (0, 1, 2, 3)
TRANSPORTS = ("torch", "shm", "strict")


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.01)


def adamw(parameters):
    # With the default eps, Adam turns the rounding noise of a gradient that is truly zero into a whole step.
    return torch.optim.AdamW(parameters, lr=0.003, eps=1e-4, weight_decay=0.1)


@dataclass
class History:
    losses: list = field(default_factory=list)
    norms: list = field(default_factory=list)
    state: dict = field(default_factory=dict)


def assert_close(actual, expected, label=""):
    torch.testing.assert_close(
        actual, expected, rtol=TOLERANCE, atol=TOLERANCE, check_device=False, msg=lambda text: f"{label}: {text}"
    )


def assert_same_history(actual, expected, label=""):
    assert_close(vars(actual), vars(expected), label)


def plain_update(model, optimizer, history, loss, clip=None):
    history.losses.append(float(loss.detach()))
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), clip or float("inf"))
    optimizer.step()
    history.norms.append(float(norm))  # This waits for the update, so gradients from any stream may now be freed.
    model.zero_grad()
    history.state = {name: value.clone() for name, value in model.state_dict().items()}


def train_plain(case: Case, batches, make_optimizer=sgd, clip=None, device="cpu"):
    model, history = case.model().to(device), History()
    optimizer = make_optimizer(model.parameters())
    for batch in batches:
        loss = case.loss(model, *tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), batch))
        loss.backward()
        plain_update(model, optimizer, history, loss, clip)
    return history


def start_engine(model, optimizer=None, *, stage=0, transport="strict", unit=1, config=None, **arguments):
    """Returns an engine that provably runs on `transport`, with units of about `unit` elements."""
    config = {"zero": {"stage": stage}, "device": "cpu", "timeout": 60, **(config or {})}
    config["transport"] = "auto" if transport == "strict" else transport
    with (
        strict_transport(transport == "strict"),
        mock.patch.object(units, "UNIT_ELEMENTS", unit or units.UNIT_ELEMENTS),
    ):
        engine = phalanx.Engine(model, optimizer, config, **arguments)
    working_ranks = engine._mesh.working
    assert engine.transport == (transport if working_ranks > 1 and not engine.idle else "solo")
    return engine


def engine_for(case: Case, make_optimizer=sgd, **layout):
    """Returns an engine for the case. Ranks build different weights, which shows that all start from rank 0's."""
    model = case.model(seed=dist.get_rank() if dist.is_initialized() else 0)
    return start_engine(model, make_optimizer(model.parameters()), loss_fn=case.loss_fn, **layout)


def share(batch, engine):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.tensor_split(engine.data_size)[engine.data_rank], batch)


def history_of(engine, results):
    if dist.is_initialized():
        everyone = [None] * dist.get_world_size()
        dist.all_gather_object(everyone, results)
        assert all(theirs == results for theirs in everyone), "results differ between ranks"
    return History([r.loss for r in results], [r.grad_norm for r in results], engine.full_state_dict())


def as_users_load_it(build):
    """Builds a model, through `from_pretrained` if it is transformers' and the test has changed only its weights.

    It differs from a new model: for one, `eval()` and `train()` then reset its layers' `forward`.
    """
    model = build()
    if not (is_hugging_face(model, "PreTrainedModel") and type(model).__module__.startswith("transformers.")):
        return model
    sys.modules["transformers"].logging.disable_progress_bar()
    loaded = type(model).from_pretrained(None, config=model.config, state_dict=model.state_dict(), dtype=model.dtype)
    return loaded if _outline(loaded) == _outline(model) else model


def _outline(model):
    modules = [
        (type(m), "forward" in vars(m), vars(m).get("gradient_checkpointing"), m._forward_hooks, m._forward_pre_hooks)
        for m in model.modules()
    ]
    return modules, [(p.dtype, p.requires_grad, bool(p._backward_hooks)) for p in model.parameters()]


def check_parity(case: Case, layouts, *, rows=(9, 7, 2, 8), make_optimizer=sgd, device="cpu", validates=True):
    """Asserts that each layout trains as one plain process does. Every rank calls it.

    A layout holds `start_engine`'s keywords. The batch of 2 samples leaves some ranks without any. A Hugging Face
    model is also validated before the last step.
    """
    torch.backends.cudnn.allow_tf32 = False
    case = replace(case, build=partial(as_users_load_it, case.build))
    batches, references = case.batches(rows), {}
    for layout in layouts:
        config = {"device": device, **layout.get("config", {})}
        with engine_for(case, make_optimizer, **{**layout, "config": config}) as engine:
            validates &= is_hugging_face(engine.model, "PreTrainedModel", "PeftModel")
            results = [engine.train_step(*share(batch, engine)) for batch in batches[:-1]]
            validation = engine.eval_step(*share(batches[-1], engine)).loss if validates else None
            history = history_of(engine, [*results, engine.train_step(*share(batches[-1], engine))])
        clip = config.get("clip_grad_norm")
        if clip not in references:
            references[clip] = train_plain(case, batches, make_optimizer, clip, engine.device)
        assert_same_history(history, references[clip], str(layout))
        if validates:  # these models have no dropout, so the last step's loss is that of validating on its batch
            assert_close(validation, references[clip].losses[-1], f"validation of {layout}")
