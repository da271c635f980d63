"""Each of transformers' causal language models equals one process under `context.size: 2`, or is refused in words."""

import warnings
from collections import defaultdict

import pytest
import torch
from engine.test_families import CURRENT, distance, engine_step, plain_step
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import phalanx
from support import families
from support.parity import TOLERANCE
from support.ranks import run_ranks

CUT, PARTLY, REFUSED, UNTRAINABLE = "cut", "cut, with layers on whole sequences", "refused", "too large or broken"
IDS = torch.randint(3, 256, (3, 13), generator=torch.Generator().manual_seed(0))


def try_context(folder):
    """Returns the outcome, and the words of any warning or refusal."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            *found, moved = engine_step(folder, IDS, {"context": {"size": 2}, "precision": "fp32"})
        except (phalanx.ConfigError, phalanx.UsageError) as error:
            assert "context.size: " in str(error), error
            return REFUSED, str(error)
    if torch.distributed.get_rank() == 0:
        *losses, moves = plain_step(folder, IDS)
        assert found == pytest.approx(losses, rel=TOLERANCE)
        if (gap := distance(moved, moves)) > TOLERANCE:  # then fp32 itself must be as far from the exact gradient
            rounding = distance(moves, plain_step(folder, IDS, torch.float64)[2])
            assert gap <= 4 * rounding, f"off by {gap:.2g}, where plain fp32 is off by {rounding:.2g}"
    words = [str(each.message) for each in caught if "whole sequences" in str(each.message)]
    return PARTLY if words else CUT, " ".join(words)


def outcome_of(family, folder):
    if obstacle := families.save_tiny(family, folder):
        return UNTRAINABLE, obstacle
    return run_ranks(2, try_context, folder)[0]


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_most_families_are_cut_and_the_rest_are_refused(tmp_path):
    found = defaultdict(list)
    for family in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        try:
            outcome, words = outcome_of(family, tmp_path / family)
        except AssertionError as error:
            raise AssertionError(f"{family}: {error}") from error
        found[outcome].append(family)
        print(f"{family}: {outcome}. {words}")
    print({outcome: len(names) for outcome, names in found.items()})
    assert {*found[CUT], *found[PARTLY]} >= CURRENT
    assert len(found[CUT]) >= 0.7 * (len(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES) - len(found[UNTRAINABLE]))
