"""Every causal language model of transformers' that has a tensor plan of its own equals one process under it."""

import pytest
from planned_families import NEEDS_OTHER_INPUTS, SAMPLE, check_families, planned_families

from support.ranks import run_ranks

PARTS = 4


def test_learned_activations_head_norms_sinks_and_latent_attention():
    run_ranks(2, check_families, SAMPLE, 1)


@pytest.mark.full
@pytest.mark.parametrize("key_value_heads", [1, 2])
@pytest.mark.parametrize("part", range(PARTS))
def test_every_family_with_a_plan_equals_one_process(part, key_value_heads):
    names = [name for name in planned_families() if name not in NEEDS_OTHER_INPUTS]
    assert set(SAMPLE) < set(names)
    run_ranks(2, check_families, names[part::PARTS], key_value_heads, limit=300)
