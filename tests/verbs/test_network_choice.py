"""How the ranks of a job agree on a network, on made-up hosts whose cabling is a function."""

from functools import partial

from hypothesis import given, settings
from hypothesis import strategies as st

from fabric_ranks import run
from rdma._agreement import run_step
from rdma._network_choice import choose_network
from rdma._path_probe import find_partners
from rdma.device_choice import Seat
from rdma.verbs import list_placements
from rdma.verbs_options import VerbsOptions
from support.fake_sysfs import FakeSysfs, roce_gids

HOSTS = [0, 0, 1, 1]
NICS = {
    "ib_a": {"rate": 200},
    "ib_b": {"rate": 200},
    "fast": {"rate": 400, "gids": roce_gids("::ffff:10.0.0.1")},
    "slow": {"rate": 25, "gids": roce_gids("::ffff:10.0.1.1")},
}


def choose(tmp_path, nics_by_host, reaches, recovers=False):
    """Each rank's device, the failure that is reported, and how many networks were tried."""
    for host, names in enumerate(nics_by_host):
        for name in names:
            FakeSysfs(tmp_path / str(host)).add_nic(name, **NICS[name])

    def body(me):
        host, names = HOSTS[me.rank], [f"node{host}" for host in HOSTS]
        placements = list_placements(VerbsOptions(), Seat(me.rank % 2, 2, ()), tmp_path / str(host))
        tries = []

        def try_paths(placement, partners, last):
            tries.append(devices := me.allgather(placement.rails[0].port.device))
            if last and recovers:
                return None
            pairs = ((a, b) for a, others in enumerate(partners) for b in sorted(others))
            return next(
                ((a, b, "cut") for a, b in pairs if not reaches(devices[a], devices[b])), None
            )

        layers = me.allgather([placement.link_layer for placement in placements])
        step = partial(run_step, allgather=me.allgather, host_names=names)
        network = choose_network(placements, layers, HOSTS, names, step, try_paths)
        device = network.placement and network.placement.rails[0].port.device
        return device, (network.failure, len(tries))

    devices, outcomes = zip(*run(len(HOSTS), body), strict=True)
    ((failure, tries),) = set(outcomes)
    return list(devices), failure, tries


def test_ports_that_reach_no_other_host_are_left_for_the_next_network(tmp_path):
    nics = [["ib_a", "ib_b", "slow"]] * 2
    failure = "ib_a port 1 on node0 does not reach ib_b port 1 on node1 (cut)"
    assert choose(tmp_path, nics, lambda a, b: a == b == "slow") == (["slow"] * 4, failure, 3)


def test_where_rails_are_separate_all_ranks_take_the_first(tmp_path):
    devices, _, tries = choose(tmp_path, [["ib_a", "ib_b", "slow"]] * 2, lambda a, b: a == b)
    assert (devices, tries) == (["ib_a"] * 4, 2)


def test_a_network_that_all_hosts_have_beats_a_faster_one(tmp_path):
    nics = [["fast", "ib_a"], ["ib_a"]]
    assert choose(tmp_path, nics, lambda a, b: a == b) == (["ib_a"] * 4, None, 1)


def test_each_network_is_tried_and_the_best_again_before_all_give_up(tmp_path):
    devices, failure, tries = choose(tmp_path, [["fast", "slow"], ["slow"]], lambda a, b: False)
    assert (devices, tries) == ([None] * 4, 3)
    assert failure.startswith("fast port 1 on node0 does not reach slow port 1 on node1")


def test_a_network_that_answers_only_the_long_try_is_kept(tmp_path):
    outcome = choose(tmp_path, [["fast", "slow"]] * 2, lambda a, b: False, recovers=True)
    assert outcome == (["fast"] * 4, None, 3)


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 4), st.sampled_from([None, "a", "b"])), min_size=1))
def test_every_rank_that_will_use_verbs_has_a_partner_on_another_host(ranks):
    partners = find_partners(*zip(*ranks, strict=True))
    for rank, (host, layer) in enumerate(ranks):
        peers = {i for i, (h, other) in enumerate(ranks) if layer and other == layer and h != host}
        assert partners[rank] <= peers and bool(partners[rank]) == bool(peers)
        assert all(rank in partners[partner] for partner in partners[rank])
