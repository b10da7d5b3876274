"""The checker must refuse each way of breaking a plan."""

import pytest

from ssp_coll._plans import OWN, Node, RankMap, Segment, program
from ssp_coll._plans.check import PlanError, check_plan
from ssp_coll._plans.model import local

SEND = Node((OWN,), (1,))
SOUND_PEER = [Node((OWN,), (0,)), Node((0, OWN), ())]

# What is said, whether the plan is stale, and the nodes of ranks 0 and 1.
BROKEN = [
    ("misses a rank", False, [SEND, Node((1,), ())], SOUND_PEER),
    ("counts a rank twice", False, [SEND, Node((OWN, 1, local(0)), ())], SOUND_PEER),
    ("different orders", False, [SEND, Node((1, OWN), ())], SOUND_PEER),
    ("only one end", False, [Node((OWN, 1), ())], SOUND_PEER),
    ("only one end", False, [SEND, Node((OWN,), ())], SOUND_PEER),
    ("one edge too many", False, [SEND, Node((OWN, 1), (1,))], SOUND_PEER),
    ("one edge too many", False, [Node((OWN,), (0, 1)), Node((OWN, 1), ())], SOUND_PEER),
    ("cycle", False, [Node((OWN, 1), (1,))], [Node((0, OWN), (0,))]),
    ("nothing needs", False, [SEND, Node((OWN,), ()), Node((OWN, 1), ())], SOUND_PEER),
    ("without inputs", False, [SEND, Node((), ())], SOUND_PEER),
    ("no result", False, [], SOUND_PEER),
    ("local node", False, [SEND, Node((local(1), 1), ())], SOUND_PEER),
    ("local node", True, [SEND, Node((local(0), 1), ())], SOUND_PEER),
    ("must fold OWN", True, [SEND, Node((1,), ())], SOUND_PEER),
    ("must fold OWN", True, [Node((OWN, 1), (1,))], SOUND_PEER),
    ("its own data", True, [Node((1,), (1,)), Node((OWN, 1), ())], SOUND_PEER),
]


@pytest.mark.parametrize(("reason", "stale", "first", "second"), BROKEN)
def test_broken_nodes(reason, stale, first, second):
    with pytest.raises(PlanError, match=reason):
        check_plan([[Segment(0, 5, first)], [Segment(0, 5, second)]], 5, stale=stale)


def test_equal_order_is_not_enough_if_the_grouping_differs():
    programs = [program("direct", rank, RankMap((0, 0, 0)), 5, stale=False) for rank in range(3)]
    programs[0][0].nodes[1:] = [Node((OWN, 1), ()), Node((local(1), 2), ())]
    with pytest.raises(PlanError, match="different orders"):
        check_plan(programs, 5, stale=False)


@pytest.mark.parametrize(
    ("reason", "cuts"),
    [
        ("do not cover", [[(0, 4)]]),
        ("do not cover", [[]]),
        ("does not follow", [[(0, 2), (3, 3)]]),
        ("is empty", [[(0, 5), (5, 0)]]),
        ("differently", [[(0, 5)], [(0, 2), (2, 3)]]),
    ],
)
def test_broken_segments(reason, cuts):
    programs = [[Segment(*cut, [Node((OWN,), ())]) for cut in rank] for rank in cuts]
    with pytest.raises(PlanError, match=reason):
        check_plan(programs, 5, stale=False)
