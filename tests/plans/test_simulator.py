from xml.etree import ElementTree

import numpy as np
import pytest

from ssp_coll import UsageError
from ssp_coll._plans import ALGORITHMS, RankMap, program
from ssp_coll._tools.simulator.drawing import draw
from ssp_coll._tools.simulator.footprint import collective_bytes
from ssp_coll._tools.simulator.links import worst_link
from ssp_coll._tools.simulator.timing import CallCost, Machine, call_cost, simulate
from ssp_coll._tools.simulator.traffic import sum_by, trace

FREE = CallCost(busy=0, transit=0, period=0)


def spread(size):
    return RankMap(tuple(range(size)))


@pytest.mark.parametrize(
    ("algorithm", "steps", "stale_steps"),
    [
        ("direct", 1, 1),
        ("hypercube", 4, 4),
        ("ring", 16, 16),
        ("halving_doubling", 8, 8),
        ("shard", 2, 2),
        ("hierarchical", 4, 4),
    ],
)
def test_steps_on_four_hosts_of_four(algorithm, steps, stale_steps):
    rank_map = RankMap((0, 1, 2, 3) * 4)
    assert trace(algorithm, rank_map, 1600, stale=False).steps == steps
    assert trace(algorithm, rank_map, 1600, stale=True).steps == stale_steps


def test_halving_doubling_has_one_partner_a_step():
    traffic = trace("halving_doubling", spread(8), 800, stale=False)
    mine = traffic.sender == 0
    assert traffic.reader[mine].tolist() == [1, 2, 4, 4, 2, 1]
    assert traffic.elements[mine].tolist() == [400, 200, 100, 100, 200, 400]


@pytest.mark.parametrize("stale", [False, True])
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_traffic_is_what_the_programs_send(algorithm, stale):
    for hosts, count in [((0,), 5), ((0, 1, 0), 0), ((0, 1, 1, 2, 0, 1, 1), 1000), ((0,) * 6, 4)]:
        rank_map = RankMap(hosts)
        traffic = trace(algorithm, rank_map, count, stale=stale)
        for rank, sent in enumerate(sum_by(traffic.sender, traffic.elements, rank_map.size)):
            segments = program(algorithm, rank, rank_map, count, stale=stale)
            assert sent == sum(s.count * len(node.readers) for s in segments for node in s.nodes)


def test_only_flows_between_hosts_load_a_link():
    for hosts, load in [((0, 0, 0, 0), (0, 0)), ((0, 0, 1, 1), (4, 40)), ((0, 1, 2, 3), (3, 30))]:
        rank_map = RankMap(hosts)
        assert worst_link(trace("direct", rank_map, 10, stale=False), rank_map) == load


def test_a_call_costs_its_hops_and_its_bytes_on_the_wire():
    machine = Machine(latency=1e-3, bandwidth=1e6, fold_bandwidth=1e18, message=0)
    cost = call_cost(trace("halving_doubling", spread(8), 8000, stale=False), 4, machine)
    assert cost.transit == pytest.approx(6 * 1e-3 + 2 * 7 / 8 * 32000 / 1e6)


@pytest.mark.parametrize("staleness", [0, 1, 3, 16])
def test_free_communication_gives_the_ideal_schedule(staleness):
    compute = np.random.default_rng(staleness).exponential(size=(60, 5))
    now, made = np.zeros(5), []
    for clock, seconds in enumerate(compute, start=1):
        made.append(now + seconds)
        now = np.maximum(made[-1], made[max(1, clock - staleness) - 1].max())
    prediction = simulate({staleness: FREE}, compute, 5)[staleness]
    assert prediction.iteration_seconds == pytest.approx(now.max() / 60)


def test_staleness_hides_latency_but_not_a_rank_that_is_always_slow():
    costs = dict.fromkeys([0, 1, 8], CallCost(busy=0, transit=4, period=0))
    even = simulate(costs, [[1, 1]] * 1000, 2)
    assert [even[s].iteration_seconds for s in costs] == pytest.approx([5, 2.5, 1], rel=0.01)
    assert even[0].collective_seconds == pytest.approx(4)
    assert simulate(costs, [[1, 9]] * 1000, 2)[8].iteration_seconds == pytest.approx(9, rel=0.01)


def test_a_wave_costs_a_call_only_what_computing_has_not_hidden():
    costs = {8: CallCost(busy=1, transit=0, period=0, background=3)}
    for compute, in_collective in (1, 3), (3, 1), (5, 1):
        prediction = simulate(costs, [[compute] * 2] * 100, 2)[8]
        assert prediction.collective_seconds == pytest.approx(in_collective)


def test_values_merge_on_a_busy_link_instead_of_queueing():
    costs = dict.fromkeys([2, 64], CallCost(busy=0, transit=10, period=10))
    predictions = simulate(costs, [[1, 1]] * 2000, 2)
    assert predictions[64].iteration_seconds == pytest.approx(1, rel=0.01)
    assert predictions[2].iteration_seconds > 5


def test_the_drawing_has_a_line_for_each_flow():
    svg = ElementTree.fromstring(draw(trace("hypercube", RankMap((0, 0, 1, 1)), 8, stale=False)))
    assert [line.get("class") for line in svg.findall("{*}line")] == ["host"] * 4 + ["network"] * 4
    with pytest.raises(UsageError, match="fewer ranks"):
        draw(trace("direct", spread(200), 8, stale=False))


@pytest.mark.parametrize("mebibytes", [2, 4, 16, 256])
def test_a_crowded_host_among_lone_ranks_keeps_to_the_allowance_of_memory(mebibytes):
    rank_map, nbytes = RankMap((0,) * 64 + tuple(range(1, 17))), mebibytes << 20
    options = {"dtype": "float32", "delivery": "once", "stale": True}
    for rank in 0, 63, 79:
        taken = collective_bytes("hierarchical", rank, rank_map, nbytes // 4, **options)
        assert taken <= 4 * nbytes + (32 << 20)
