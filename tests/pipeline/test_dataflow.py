"""However a value gets from one stage to another, the result is plain PyTorch's, or the model is refused."""

import odd_models as odd
import pytest
import torch
import torch.nn.functional as F

import phalanx
from support.models import Case
from support.parity import assert_close, assert_same_history, check_parity, engine_for, history_of, train_plain
from support.ranks import run_ranks

NAMED = {"size": 3, "split": ["b", "c"]}


def case_of(build):
    return Case(build, lambda size, generator: tuple(torch.randn(2, size, odd.WIDTH, generator=generator)), F.mse_loss)


def layouts(pipeline=NAMED, **config):
    return [
        {"transport": transport, "stage": stage, "config": {"pipeline": {**pipeline, "schedule": schedule}, **config}}
        for transport, stage, schedule in (("shm", 0, "1f1b"), ("shm", 3, "zero_bubble"))
    ]


def odd_routes():
    for build in (odd.ManyKinds, odd.SideEffects, odd.InPlace, odd.OwnFunctions, odd.Detached, odd.BackToFront):
        check_parity(case_of(build), layouts(), rows=(5, 2))
    check_parity(case_of(odd.MarksInside), layouts({"size": 3}), rows=(5, 2))
    check_parity(case_of(odd.Counting), layouts(), rows=(1, 1, 1))
    check_parity(case_of(odd.ManyKinds), layouts(activation_checkpointing=True), rows=(5, 2))


def test_every_kind_of_value_crosses_by_every_route():
    run_ranks(3, odd_routes)


def late_branch():
    case = case_of(odd.Branching)
    batches = [(torch.full((3, odd.WIDTH), level), torch.ones(3, odd.WIDTH)) for level in (0.1, 0.5, 0.2)]
    with engine_for(case, config={"pipeline": NAMED}) as engine:
        results, printed = [], []
        for batch in batches:
            results.append(engine.train_step(*batch))
            printed.append(repr(engine))
        reference = train_plain(case, batches)
        assert_close([result.grad_norm for result in results], reference.norms)
        assert_close(engine.full_state_dict(), reference.state)
    return printed


def test_a_route_that_only_later_data_takes_is_found_then():
    before, after, _ = run_ranks(3, late_branch)[0]
    for line in ("to stage 2: a float32[1, 6]", "a.weight is transmitted to stage 2"):
        assert line not in before
        assert line in after


def late_side_effects():
    for build in (odd.RareNote, odd.RareAttribute):
        case = case_of(build)
        batches = [(torch.full((2, odd.WIDTH), level), torch.ones(2, odd.WIDTH)) for level in (0.1, 0.5, 0.2)]
        with engine_for(case, transport="shm", config={"pipeline": NAMED}) as engine:
            history = history_of(engine, [engine.train_step(*batch) for batch in batches])
        assert_same_history(history, train_plain(case, batches), build.__name__)


def test_a_side_effect_that_only_later_data_causes_is_found_then():
    run_ranks(3, late_side_effects)


def refusals():
    messages = {}
    builds = (odd.SharedBuffer, odd.Aliased, odd.Unseeded, odd.InnerGradient, odd.Reentrant, odd.Skipping, odd.Sparse)
    for build in builds:
        case = case_of(build)
        with engine_for(case, transport="shm", config={"pipeline": NAMED}) as engine:
            before = engine.full_state_dict()
            with pytest.raises(phalanx.UsageError) as caught:
                engine.train_step(*case.batches([4])[0])
            assert_close(engine.full_state_dict(), before)
        messages[build.__name__] = str(caught.value)
    return messages


def test_a_model_that_cannot_be_split_is_refused_on_all_ranks_with_the_reason():
    first, *others = run_ranks(3, refusals)
    assert others == [first] * 2
    assert "stage 2 changes level and stage 0 uses it too" in first["SharedBuffer"]
    assert "stage 1 changes __getitem__ in place, and a shares its memory" in first["Aliased"]
    assert "the model cannot be split, since its forward differs between ranks" in first["Unseeded"]
    assert "calls torch.autograd.grad for a value from before the split point" in first["InnerGradient"]
    assert "stage 2 begins inside a custom autograd function or a reentrant checkpoint" in first["Reentrant"]
    assert "never comes to c, where stage 2 begins" in first["Skipping"]
    assert "to_sparse (sparse, so it cannot cross a split point) was computed by another" in first["Sparse"]


class Failing(odd.Three):
    def forward(self, x):
        hidden = self.b(self.a(x))
        if x[0, 0] == 7:
            raise ZeroDivisionError("a seven")
        return self.c(hidden)


def failures_and_misuse():
    case, found = case_of(Failing), {}
    batches = case.batches([6, 6])
    with engine_for(case, config={"pipeline": NAMED}) as engine:
        engine.train_step(*batches[0])
        x, target = batches[1]
        calls = {
            "own error": lambda: engine.train_step(x.index_fill(0, torch.tensor(4), 7), target),
            "other data": lambda: engine.train_step(x + (engine.rank == 2), target),
            "call": lambda: engine(x),
            "step": engine.step,
            "model": lambda: engine.model(x),
            "state": engine.model.state_dict,
        }
        for name, call in calls.items():
            with pytest.raises((phalanx.UsageError, ZeroDivisionError)) as caught:
                call()
            found[name] = f"{caught.typename}: {caught.value}"
        assert engine.train_step(x[:0], target[:0]).skipped
        assert engine.predict(x[:0]) is None
        engine.train_step(x, target)
        assert_close(engine.full_state_dict(), train_plain(case, batches).state)
    return found


def test_a_failure_in_one_stage_ends_the_step_everywhere_and_loses_nothing():
    ranks = run_ranks(3, failures_and_misuse)
    told = "UsageError: engine.train_step() in stage 1 on rank 1: ZeroDivisionError: a seven"
    assert [found["own error"] for found in ranks] == [told, "ZeroDivisionError: a seven", told]
    for found in ranks:
        assert "ranks 0 and 2 run stages of one pipeline, but have different data" in found["other data"]
        assert "a pipeline has no manual loop" in found["call"]
        assert "a pipeline has no manual loop" in found["step"]
        assert "belongs to a pipeline stage on another rank" in found["model"]
        assert "engine.full_state_dict()" in found["state"]
