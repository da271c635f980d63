"""Pipelines for the tests of programs: regular ones, and random ones."""

from hypothesis import settings
from hypothesis import strategies as st

from phalanx.parallel.pipeline.schedule import SCHEDULES, Costs, StageGraph, place_stages

seeded = settings(max_examples=100, derandomize=True, deadline=None, database=None)


def graph_of(name, size, chunks=2):
    schedule = SCHEDULES[name]
    stages = size * (chunks if schedule.any_stages_per_rank else schedule.stages_per_rank)
    return StageGraph(place_stages(name, size, stages))


def even_costs(graph, forward=1.0, backward=1.0, weights=1.0, **others):
    return Costs((forward,) * graph.stages, (backward,) * graph.stages, (weights,) * graph.stages, **others)


def with_skips(graph, random):
    pairs = [(source, target) for target in range(graph.stages) for source in range(target - 1)]
    return StageGraph(graph.ranks, frozenset(random.sample(pairs, min(len(pairs), random.randint(0, 3)))))


def uneven_costs(graph, random):
    def times(count):  # zeros and whole numbers make ties, which a wrong order of transfers needs
        return tuple(random.choice([0.0, 1.0, 2.0, random.uniform(0, 5)]) for _ in range(count))

    return Costs(*(times(graph.stages) for _ in range(3)), *times(1), times(graph.size))


@st.composite
def pipelines(draw):
    """The arguments of `pipeline_training`."""
    schedule, random = draw(st.sampled_from(list(SCHEDULES))), draw(st.randoms(use_true_random=True))
    graph = with_skips(graph_of(schedule, draw(st.integers(1, 6)), draw(st.integers(1, 3))), random)
    return schedule, graph, draw(st.integers(0, 14)), uneven_costs(graph, random)
