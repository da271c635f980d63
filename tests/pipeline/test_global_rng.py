"""Which models count as drawing from the global generators of `random` and `numpy.random`."""

import random
from random import uniform

import numpy as np
import pytest
import transformers
from numpy.random import rand
from torch import nn

from phalanx.parallel.pipeline.replay.variables import Variables
from support.models import bert, gpt2, llama
from support.pretrained import on_meta


class Scaling(nn.Module):
    def __init__(self, *sources):
        super().__init__()
        self.first, self.sources = sources[0], list(sources[1:])

    def forward(self, x):
        return x * self.first() * sum(source() for source in self.sources)


def importing_inside():
    import random as inner

    return inner.random()


OWN_PYTHON, OWN_NUMPY = random.Random(0), np.random.default_rng(0)


@pytest.mark.parametrize(
    "sources",
    [
        [lambda: random.random()],
        [lambda: np.random.rand()],
        [lambda: uniform(0, 1)],
        [lambda: rand()],
        [random.random],
        [importing_inside],
        [float, lambda: random.random()],
    ],
)
def test_every_way_to_name_a_global_generator_counts(sources):
    assert Variables(Scaling(*sources)).uses_global_rng
    assert Variables(nn.Identity(), loss_fn=Scaling(*sources)).uses_global_rng


@pytest.mark.parametrize("source", [lambda: OWN_PYTHON.random(), lambda: OWN_NUMPY.random(), lambda: np.sqrt(2)])
def test_a_generator_of_the_models_own_does_not_count(source):
    assert not Variables(Scaling(source)).uses_global_rng


def test_a_librarys_model_counts_only_if_its_file_draws():
    masking = on_meta(lambda: transformers.Wav2Vec2Model(transformers.Wav2Vec2Config(num_hidden_layers=1)))
    assert Variables(masking).uses_global_rng
    assert not any(Variables(on_meta(build)).uses_global_rng for build in (llama, gpt2, bert))
