import random
from dataclasses import replace
from pathlib import Path

import pytest

from ssp_coll import UsageError
from ssp_coll._plans import ALGORITHMS, RankMap, program
from ssp_coll._plans.check import check_plan
from ssp_coll._plans.placement import hdrm_order
from ssp_coll._plans.topology import Nic, Topology, load_topology
from ssp_coll._tools.simulator.links import worst_link
from ssp_coll._tools.simulator.traffic import trace

EXAMPLES = Path(__file__).parents[2] / "examples"
GOOD = """
format_version = 1
kind = "fat_tree"
[switches]
spine = ["s"]
leaf = ["l0", "l1"]
[hosts]
a = { ib0 = "l0", ib1 = "l1" }
"b.example.org" = { ib0 = "l1" }
"""


@pytest.fixture
def read(tmp_path):
    def read(text, name="cluster.toml"):
        (tmp_path / name).write_text(text)
        return load_topology(tmp_path / name)

    return read


def bigraph(width, hosts):
    upper, lower = (tuple(f"{tier}{i}" for i in range(width)) for tier in "ul")
    nics = tuple(Nic(f"h{i}", "ib0", (upper + lower)[i * 2 * width // hosts]) for i in range(hosts))
    return Topology("bigraph", upper, lower, nics)


def link_load(rank_map, *, plain=False):
    planned_for = replace(rank_map, topology=None) if plain else rank_map
    return worst_link(trace("halving_doubling", planned_for, 1 << 22, stale=False), rank_map).flows


def test_hdrm_puts_one_flow_on_a_link_where_rank_order_puts_four():
    rank_map = RankMap(tuple(range(64)), topology=load_topology(EXAMPLES / "bigraph-64.toml"))
    assert (link_load(rank_map), link_load(rank_map, plain=True)) == (1, 4)


@pytest.mark.parametrize(("width", "size"), [(1, 2), (2, 8), (2, 32), (4, 16), (4, 64), (8, 256)])
def test_hdrm_load_whatever_rank_runs_where(width, size):
    topology = bigraph(width, size)
    names = random.Random(size).sample(topology.host_names, size)
    rank_map = RankMap(tuple(range(size)), tuple(names), topology)
    assert link_load(rank_map) == max(1, size // (2 * width**2))


def test_hdrm_keeps_the_largest_exchange_within_a_host():
    rank_map = RankMap(tuple(range(8)) * 2, topology=bigraph(2, 8))
    traffic = trace("halving_doubling", rank_map, 1600, stale=False)
    assert hdrm_order(rank_map)
    assert set(traffic.elements[~traffic.is_remote]) == {800}
    assert traffic.elements[traffic.is_remote].max() == 400


@pytest.mark.parametrize("size", [1, 8, 12])
def test_no_hdrm_when_the_job_does_not_fill_both_tiers_evenly(size):
    assert hdrm_order(RankMap(tuple(range(size)), topology=bigraph(2, 16))) is None


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_plans_on_a_topology_are_sound(algorithm):
    fat_tree = load_topology(EXAMPLES / "fat-tree-8.toml")
    for rank_map in (
        RankMap(tuple(range(16)), topology=bigraph(4, 16)),
        RankMap(tuple(range(11)), topology=bigraph(4, 16)),
        RankMap((0, 1, 2, 0, 2, 2, 1), ("gpu7", "gpu0", "gpu5"), fat_tree),
    ):
        for stale in (False, True):
            plan = [program(algorithm, r, rank_map, 99, stale=stale) for r in range(rank_map.size)]
            check_plan(plan, 99, stale=stale)


def test_ranks_share_their_hosts_nics_and_domains_are_optional(read):
    rank_map = RankMap((0, 0, 0, 0, 1), ("a.example.org", "b"), read(GOOD))
    assert [nic.name for nic in rank_map.nics] == ["ib0", "ib0", "ib1", "ib1", "ib0"]
    assert rank_map.nics[4].host == "b.example.org"


def test_a_host_that_the_file_lacks_is_named(read):
    with pytest.raises(UsageError, match=r"cluster\.toml: hosts: no entry for 'c'"):
        RankMap((0, 1), ("a", "c"), read(GOOD))


def test_fingerprint_follows_content_alone(read):
    same = read("# a comment\n" + GOOD.replace(" = ", "="), "other.toml")
    assert same.fingerprint == read(GOOD).fingerprint
    assert same.fingerprint != read(GOOD.replace('ib0 = "l1"', 'ib0 = "l0"')).fingerprint


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("format_version = 1", "", "format_version: missing"),
        ("format_version = 1", "format_version = 2", "format_version: is 2"),
        ("format_version = 1", "format_version = true", "format_version: is True"),
        ('"fat_tree"', '"torus"', "kind: must be 'bigraph' or 'fat_tree', not 'torus'"),
        ('"fat_tree"', "[]", "kind: must be"),
        ('kind = "fat_tree"', "", "kind: missing"),
        ('"fat_tree"', '"bigraph"', "switches.spine: unknown key; the keys here are upper, lower"),
        ("[hosts]", "[nodes]", "nodes: unknown key"),
        ("[hosts]", "[[hosts]]", "hosts: must be a table"),
        ("[switches]", "[[switches]]", "switches: must be a table"),
        ('["s"]', "4", "switches.spine: must be a list"),
        ('["s"]', "[]", "switches.spine: must be a list"),
        ('["s"]', '["l0"]', "switches.leaf: 'l0' is named twice"),
        ('ib1 = "l1"', 'ib1 = "l9"', "hosts.a.ib1: 'l9' is not a name in [switches]"),
        ('ib1 = "l1"', 'ib1 = "s"', "hosts.a.ib1: 's' is a spine"),
        ('ib1 = "l1"', '"x\\ny" = 3', "must be the name of a switch"),
        ('{ ib0 = "l1" }', '"l1"', "hosts.b.example.org: must map NICs to switches"),
        ('"b.example.org"', "b.example.org", "quote a host name that has dots"),
        ("[hosts]", "[hosts", "not valid TOML"),
    ],
)
def test_a_wrong_file_is_refused_with_the_key_and_the_reason(read, old, new, message):
    with pytest.raises(UsageError) as refusal:
        read(GOOD.replace(old, new))
    assert refusal.value.code == "E107"
    assert message in str(refusal.value)
    assert "\n" not in str(refusal.value)


def test_unreadable_files(tmp_path):
    (tmp_path / "binary").write_bytes(b"\xff\xfe\x00")
    for name, reason in [("absent", "No such file"), (".", "directory"), ("binary", "not valid")]:
        with pytest.raises(UsageError, match=reason):
            load_topology(tmp_path / name)
