"""Pipelines for the tests of programs: regular ones, and random ones."""

from hypothesis import settings
from hypothesis import strategies as st

from phalanx.parallel.pipeline.schedule import SCHEDULES, Costs, StageGraph, place_stages

seeded = settings(max_examples=100, derandomize=True, deadline=None, database=None)


def flow_of(schedule, size, chunks=2):
    stages = size * {"interleaved": chunks, "zbv": 2}.get(schedule, 1)
    return StageGraph(place_stages(schedule, size, stages))


def even_costs(flow, forward=1.0, backward=1.0, weights=1.0, **others):
    return Costs((forward,) * flow.stages, (backward,) * flow.stages, (weights,) * flow.stages, **others)


def with_skips(flow, random):
    pairs = [(source, target) for target in range(flow.stages) for source in range(target - 1)]
    return StageGraph(flow.ranks, frozenset(random.sample(pairs, min(len(pairs), random.randint(0, 3)))))


def uneven_costs(flow, random):
    def times(count):  # zeros and whole numbers make ties, which a wrong order of transfers needs
        return tuple(random.choice([0.0, 1.0, 2.0, random.uniform(0, 5)]) for _ in range(count))

    return Costs(*(times(flow.stages) for _ in range(3)), *times(1), times(flow.size))


@st.composite
def pipelines(draw):
    """The arguments of `pipeline_training`."""
    schedule, random = draw(st.sampled_from(SCHEDULES)), draw(st.randoms(use_true_random=True))
    flow = with_skips(flow_of(schedule, draw(st.integers(1, 6)), draw(st.integers(1, 3))), random)
    return schedule, flow, draw(st.integers(0, 14)), uneven_costs(flow, random)
