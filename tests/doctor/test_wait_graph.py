"""The analysis of who waits for whom, apart from any input format."""

from phalanx.diagnose.doctor.wait_graph import OpId, Participants, Stall, WaitGraph

A, B = OpId("a", 1), OpId("b", 1)


def graph_of(blocked, absent=None, pending=None):
    return WaitGraph(blocked, lambda op: Participants((absent or {}).get(op, []), (pending or {}).get(op, [])))


def test_waiting_ends_at_the_rank_that_waits_for_nothing():
    graph = graph_of({0: [A], 1: [B]}, absent={A: [1], B: [2]})
    assert (graph.culprits, graph.stalls) == ([2], [])


def test_a_deadlock_leaves_out_the_ranks_that_only_wait_for_it():
    behind = OpId("c", 1)
    graph = graph_of({0: [A], 1: [B], 2: [behind]}, absent={A: [1], B: [0], behind: [0]})
    assert (graph.culprits, graph.stalls) == ([], [Stall([0, 1], [A, B], is_deadlock=True)])


def test_an_operation_that_lacks_no_rank_blames_none():
    for pending in ([], [0, 1]):
        graph = graph_of({0: [A], 1: [A]}, pending={A: pending})
        assert (graph.culprits, graph.stalls) == ([], [Stall([0, 1], [A], is_deadlock=False)])


def test_a_rank_that_issued_an_operation_and_never_runs_its_part_is_the_culprit():
    assert graph_of({0: [A]}, pending={A: [0, 1]}).culprits == [1]


def test_an_earlier_operation_that_lacks_a_rank_explains_the_wait_in_a_later_one():
    graph = graph_of({0: [A, B], 1: [B]}, absent={A: [2]}, pending={B: [0, 1]})
    assert (graph.culprits, graph.stalls) == ([2], [])


def test_operations_that_were_issued_in_opposite_orders_are_a_deadlock():
    graph = graph_of({0: [A, B], 1: [B, A]}, pending={A: [0, 1], B: [0, 1]})
    assert graph.stalls == [Stall([0, 1], [A, B], is_deadlock=True)]
