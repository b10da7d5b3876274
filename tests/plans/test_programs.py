import random
from itertools import product

import pytest

from ssp_coll._plans import ALGORITHMS, OWN, RankMap, choose_algorithm, program
from ssp_coll._plans.check import check_plan

both_modes = pytest.mark.parametrize("stale", [False, True])
every_algorithm = pytest.mark.parametrize("algorithm", ALGORITHMS)


def scattered(size, rng):
    """Uneven hosts whose ranks are in no order."""
    hosts, dense = rng.randint(1, size), {}
    return RankMap(tuple(dense.setdefault(rng.randrange(hosts), len(dense)) for _ in range(size)))


def plan(algorithm, rank_map, count, stale):
    return [program(algorithm, rank, rank_map, count, stale=stale) for rank in range(rank_map.size)]


def elements_sent(segments, counts=lambda reader: True):
    return sum(s.count * sum(map(counts, node.readers)) for s in segments for node in s.nodes)


@both_modes
@every_algorithm
@pytest.mark.parametrize("all_segments", [False, pytest.param(True, marks=pytest.mark.cluster)])
@pytest.mark.timeout(3600)  # scripts/test-cluster gives it the lowest priority.
def test_each_result_covers_each_rank_once_up_to_130_ranks(algorithm, stale, all_segments):
    rng = random.Random(0)
    for size in range(1, 131):
        # The work grows with ranks times segments, so the quick run shortens most large arrays.
        long = all_segments or size <= 33 or size in (64, 130)
        count = rng.choice([2 * size, 7 * size + 3, 5000 * size + 1]) if long else rng.randint(1, 4)
        check_plan(plan(algorithm, scattered(size, rng), count, stale), count, stale=stale)


@both_modes
@every_algorithm
def test_empty_and_short_arrays(algorithm, stale):
    rng = random.Random(1)
    for size, count in product(range(1, 10), range(11)):
        check_plan(plan(algorithm, scattered(size, rng), count, stale), count, stale=stale)


@both_modes
@pytest.mark.parametrize("algorithm", ["shard", "ring", "halving_doubling"])
def test_every_rank_sends_close_to_the_least_possible(algorithm, stale):
    for size, count in product([2, 3, 4, 6, 8, 13, 16], [1001, 65536, 1_000_003]):
        for segments in plan(algorithm, RankMap((0,) * size), count, stale):
            assert elements_sent(segments) <= 2.05 * (size - 1) / size * count


@both_modes
@pytest.mark.parametrize("size", [17, 100, 256, 4096])
def test_halving_doubling_sends_few_messages_however_many_ranks(size, stale):
    count, rank_map = 1 << 18, RankMap(tuple(range(size)))
    for rank in (0, 1, size // 2, size - 1):
        segments = program("halving_doubling", rank, rank_map, count, stale=stale)
        messages = sum(len(node.readers) for segment in segments for node in segment.nodes)
        assert messages <= 32 + 2 * size.bit_length()
        assert elements_sent(segments) <= 2.5 * count


@both_modes
@pytest.mark.parametrize("ranks_per_host", [1, 8])
def test_auto_cuts_no_tiny_segments_on_many_ranks(ranks_per_host, stale):
    rank_map, count = RankMap(tuple(rank // ranks_per_host for rank in range(4096))), 16_400
    algorithm = choose_algorithm(4 * count, rank_map, stale=stale, shared_memory=True)
    assert min(s.count for s in program(algorithm, 5, rank_map, count, stale=stale)) >= 1024


@both_modes
@pytest.mark.parametrize("algorithm", ["direct", "hypercube"])
def test_one_clock_for_the_whole_array(algorithm, stale):
    for segments in plan(algorithm, RankMap((0,) * 6), 1 << 20, stale):
        assert len(segments) == 1


def test_direct_writes_a_contribution_once_for_all_readers():
    (segment,) = program("direct", 1, RankMap((0,) * 4), 10, stale=True)
    assert [node for node in segment.nodes if node.readers] == [((OWN,), (0, 2, 3))]


@both_modes
@pytest.mark.parametrize(
    ("algorithm", "hosts"),
    [("hierarchical", (0, 1, 2, 3, 0, 0, 2, 0, 0, 2)), ("halving_doubling", (0, 1, 2, 3) * 4)],
)
def test_network_traffic_does_not_grow_with_a_hosts_ranks(algorithm, hosts, stale):
    rank_map, count = RankMap(hosts), 9600
    programs = plan(algorithm, rank_map, count, stale)
    for members in rank_map.ranks_by_host:
        outsiders = set(range(rank_map.size)) - set(members)
        crossing = sum(elements_sent(programs[rank], outsiders.__contains__) for rank in members)
        assert crossing == 2 * count * 3 // 4


def test_ring_leaves_each_host_only_towards_two_neighbours():
    rank_map = RankMap((0, 1, 2) * 4)
    pairs = {
        (rank, reader)
        for rank, segments in enumerate(plan("ring", rank_map, 120, False))
        for segment in segments
        for node in segment.nodes
        for reader in node.readers
    }
    assert len(pairs) == 2 * rank_map.size
    assert sum(rank_map.hosts[a] != rank_map.hosts[b] for a, b in pairs) == 2 * 3


def test_auto_keeps_one_clock_up_to_64_kib():
    rng = random.Random(2)
    for size, nbytes in product([*range(1, 40), 1024], [0, 8, 4096, 65536]):
        for rank_map in (RankMap((0,) * size), scattered(size, rng)):
            for stale, shared in product([False, True], repeat=2):
                choice = choose_algorithm(nbytes, rank_map, stale=stale, shared_memory=shared)
                assert choice in ("direct", "hypercube")


@pytest.mark.parametrize(
    ("hosts", "stale", "shared_memory", "expected"),
    [
        ((0, 1), False, True, "shard"),
        ((0,) * 8, False, True, "shard"),
        ((0,) * 4, True, False, "shard"),
        ((0, 1) * 4, True, True, "hierarchical"),
        ((0, 1) * 8, True, True, "hierarchical"),
        ((0, 1) * 6, True, True, "hierarchical"),
        ((0, 1) * 4, False, False, "shard"),
        (tuple(range(64)), True, True, "shard"),
        (tuple(range(65)), True, True, "halving_doubling"),
        (tuple(range(64)), False, True, "shard"),
        (tuple(range(65)), False, True, "halving_doubling"),
    ],
)
def test_auto_for_large_arrays(hosts, stale, shared_memory, expected):
    choice = choose_algorithm(16 << 20, RankMap(hosts), stale=stale, shared_memory=shared_memory)
    assert choice == expected


def test_auto_spares_a_name_that_cannot_stream_a_large_star():
    def choice(size):
        hosts = RankMap(tuple(range(size)))
        return choose_algorithm(16 << 20, hosts, stale=True, shared_memory=True, streams=False)

    assert [choice(size) for size in (2, 8, 16)] == ["direct", "shard", "halving_doubling"]
