"""What ranks accept from each other."""

import collections
import enum
import io
import pickle
import string
import types
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from transformers.modeling_outputs import CausalLMOutputWithPast

import phalanx
from phalanx.distributed import serialization
from support.ranks import run_ranks


class Colour(enum.Enum):
    RED = 1


class Pair(NamedTuple):
    left: int
    right: str


@dataclass(frozen=True, slots=True)
class Slotted:
    size: int


class Counted:
    made = 0

    def __init__(self, value):
        Counted.made += 1
        self.value = value


class Calls:
    """Its pickle calls a function."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def round_trip(value):
    tensors = []
    return serialization.loads(
        serialization.dumps(value, lambda t: tensors.append(t) or len(tensors) - 1), tensors.__getitem__
    )


def test_plain_values_arrive_equal():
    values = [
        *(None, ..., 1j, b"x", bytearray(b"x"), range(3), slice(1, None), frozenset({1}), Path("a/b")),
        *(collections.OrderedDict(a=1), collections.defaultdict(list, a=[1]), collections.deque([1], 3)),
        *(types.SimpleNamespace(a=1), Colour.RED, Pair(1, "x"), Slotted(3), np.float32(1.5), np.bool_(True)),
        *(torch.Size([2]), torch.bfloat16, torch.device("cpu"), torch.strided, torch.channels_last),
    ]
    assert [(type(each), each) for each in round_trip(values)] == [(type(each), each) for each in values]
    assert round_trip(np.eye(2)).tolist() == [[1, 0], [0, 1]]
    assert round_trip(io.BytesIO(b"x")).getvalue() == b"x"


def test_outputs_of_torch_and_transformers_keep_their_tensors():
    x, cache = torch.ones(1, 1, 2, 2), transformers.DynamicCache()
    cache.update(x, x, 0)
    output, top, normal = round_trip(
        [CausalLMOutputWithPast(logits=x, past_key_values=cache), x.max(0), torch.distributions.Normal(x, x)]
    )
    assert output.logits is x and output.past_key_values.get_seq_length() == 2
    assert torch.equal(top.values, x[0]) and torch.equal(normal.mean, x)


def test_an_object_of_the_users_own_arrives_without_its_constructor():
    ours, before = Counted([1]), Counted.made
    ours.itself = ours
    theirs = round_trip(ours)
    assert (type(theirs), theirs.value, theirs.itself, Counted.made) == (Counted, [1], theirs, before)


def test_both_ends_refuse_a_call_of_anything_else(tmp_path):
    path = tmp_path / "made"
    for value in (Calls(Path.touch, path), Calls(open, str(path), "w"), Calls(Counted, 1), string.Template("x")):
        with pytest.raises(pickle.PicklingError, match="add_safe_globals"):
            round_trip(value)
        with pytest.raises(pickle.UnpicklingError, match="add_safe_globals"):
            serialization.loads(pickle.dumps(value), None)
    with pytest.raises(pickle.UnpicklingError, match=r"string\.Template"):
        serialization.loads(pickle.dumps(Calls(serialization._empty, "string", "Template")), None)
    assert not path.exists()


class Noted(nn.Linear):
    note = None

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, state):
        self.note = state


def share_extra_state():
    model = nn.Sequential(nn.Linear(2, 2), Noted(2, 2))
    config = {"pipeline": {"size": 2}, "device": "cpu"}
    with phalanx.Engine(model, torch.optim.SGD(model.parameters(), 0.1), config, loss_fn=nn.MSELoss()) as engine:
        model[1].note = string.Template(f"from rank {engine.rank}")
        with pytest.raises(phalanx.UsageError, match=r"string\.Template is not among .* torch.serialization.add_safe"):
            engine.full_state_dict()
        torch.serialization.add_safe_globals([string.Template])
    return model[1].note.template


def test_a_pipeline_names_a_class_that_is_not_allowed_and_sends_it_once_it_is():
    assert run_ranks(2, share_extra_state) == ["from rank 1"] * 2
