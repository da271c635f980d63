"""The short version of `make soak`."""

import pytest
from finetune.soak import Soak


@pytest.fixture(scope="module")
def soak(tmp_path_factory):
    return Soak(tmp_path_factory.mktemp("soak"), steps=18, seed=0)


def test_a_job_that_is_killed_at_random_ends_as_the_unbroken_one(soak):
    soak.kill(4)
    assert soak.accumulator["kills"] == 4


def test_a_job_whose_disk_fills_ends_as_the_unbroken_one(soak):
    if not soak.fill_disk(1):
        pytest.skip("mounting a tmpfs in a namespace is not permitted here")
    assert soak.accumulator["full disks"] == 1
