"""The choice of port and GID, on made-up sysfs trees."""

from collections import Counter

import pytest

from rdma.device_choice import Seat
from rdma.devices import PciDistance, PciLocation, read_pci_location, read_ports
from rdma.verbs import VerbsUnavailable, list_placements, place_rank
from rdma.verbs_options import VerbsOptions
from ssp_coll._tools.doctor.host import _check_ports
from ssp_coll._tools.doctor.verbs import check_partitions
from support.fake_sysfs import V1, FakeSysfs, roce_gids

SOCKETS = [{*range(8), *range(16, 24)}, {*range(8, 16), *range(24, 32)}]
ANYWHERE = range(32)


@pytest.fixture
def host(tmp_path):
    return FakeSysfs(tmp_path)


def place(host, rank=0, size=1, cpus=ANYWHERE, gpu=None, **options):
    gpu = gpu and read_pci_location(gpu, host.root)
    return place_rank(VerbsOptions(**options), Seat(rank, size, cpus, gpu), host.root)


def nic(*args, **kwargs):
    (rail,) = place(*args, **kwargs).rails
    return int(rail.port.device.rpartition("_")[2])


@pytest.mark.parametrize("size", [8, 16])
@pytest.mark.parametrize("in_turn", [False, True])
def test_bound_ranks_spread_evenly_over_their_socket(host, size, in_turn):
    host.add_two_sockets()
    sockets = [rank % 2 if in_turn else 2 * rank // size for rank in range(size)]
    chosen = [nic(host, rank, size, SOCKETS[socket]) for rank, socket in enumerate(sockets)]
    assert [number // 4 for number in chosen] == sockets
    assert Counter(chosen) == dict.fromkeys(range(8), size // 8)


def test_unbound_ranks_spread_over_both_sockets_and_are_bound_there(host):
    host.add_two_sockets()
    assert [nic(host, rank, 8) for rank in range(8)] == list(range(8))
    placements = [place(host, rank, 2) for rank in range(2)]
    assert [(each.numa_node, each.numa_cpus) for each in placements] == list(enumerate(SOCKETS))
    unbound = place(host, numa_bind=False)
    assert (unbound.numa_node, unbound.numa_cpus) == (None, set())


def test_a_gpu_outweighs_the_cpus(host):
    gpus = host.add_two_sockets()
    assert [nic(host, cpus=SOCKETS[0], gpu=gpu) for gpu in gpus] == list(range(8))
    assert nic(host, gpu="00000000:5B:00.0") == 5


def test_a_port_that_is_down_is_passed_over(host):
    gpus = host.add_two_sockets(down={2})
    assert {nic(host, rank, 8) for rank in range(8)} == set(range(8)) - {2}
    assert nic(host, gpu=gpus[2]) == 3


def test_a_rank_far_from_every_nic_keeps_its_own_memory(host):
    host.add_two_sockets(down={0, 1, 2, 3})
    assert nic(host, cpus=SOCKETS[0]) >= 4
    assert place(host, cpus=SOCKETS[0]).numa_node is None


def test_the_fast_network_outweighs_a_near_port(host):
    host.add_two_sockets(down={0, 1, 2, 3})
    gids = roce_gids("::ffff:10.0.0.1")
    host.add_nic("mlx5_8", pci="pci0000:f0/0000:f0:00.0", node=0, gids=gids)
    host.add_nic("mlx5_9", pci="pci0000:f1/0000:f1:00.0", node=0, rate=25)
    assert nic(host, cpus=SOCKETS[0]) in range(4, 8)


@pytest.mark.parametrize(
    ("gids", "index", "routable"),
    [
        (roce_gids("2001:db8::7", "::ffff:10.0.0.7"), 5, True),
        (roce_gids("2001:db8::7"), 3, True),
        (roce_gids("::ffff:169.254.0.7", "fd00::7"), 5, True),
        (roce_gids("::ffff:169.254.0.7"), 1, False),
        (roce_gids(), 1, False),
        ([("::", None), *roce_gids("::ffff:10.0.0.7")], 4, True),
        ([("fe80::1", V1)], 0, False),
        (None, 0, False),
    ],
    ids=["both", "IPv6", "no DHCP", "no DHCP or IPv6", "link-local", "hole", "v1", "InfiniBand"],
)
def test_gid(host, gids, index, routable):
    host.add_nic("mlx5_0", gids=gids)
    (rail,) = place(host).rails
    assert (rail.gid.index, rail.gid.is_routable) == (index, routable)


def test_a_routable_port_outweighs_a_faster_link_local_one(host):
    host.add_nic("mlx5_0", gids=roce_gids(), rate=400)
    host.add_nic("mlx5_1", gids=roce_gids("2001:db8::7"), rate=100)
    assert nic(host) == 1


def add_hgx_b200(host):
    """Four InfiniBand ports that manage NVSwitch, and two of its RoCE ports."""
    for number in range(4):
        host.add_nic(f"mlx5_{number}", rate=100)
    for number in (4, 10):
        host.add_nic(f"mlx5_{number}", rate=400, gids=roce_gids(f"::ffff:10.0.{number}.1"))


def test_each_network_is_offered_twice_and_the_fastest_first(host):
    add_hgx_b200(host)
    placements = list_placements(VerbsOptions(), Seat(1, 2, ANYWHERE), host.root)
    assert [str(each) for each in placements] == [f"mlx5_{n} port 1" for n in (4, 10, 2, 0)]


@pytest.mark.parametrize(
    ("port_filter", "admitted"),
    [
        ("mlx5_1", {1, 10}),
        ("=mlx5_1", {1}),
        ("^mlx5_1,mlx5_4", {0, 2, 3}),
        ("^=mlx5_1, mlx5_4,", {0, 2, 3, 10}),
        ("mlx5_0:1,mlx5_2:2,mlx5_3::0:1", {0, 3}),
    ],
)
def test_the_filter_reads_as_nccl_reads_it(host, port_filter, admitted):
    add_hgx_b200(host)
    options = VerbsOptions(port_filter=port_filter)
    offered = {
        str(placement)
        for rank in range(4)
        for placement in list_placements(options, Seat(rank, 4, ANYWHERE), host.root)
    }
    assert offered == {f"mlx5_{number} port 1" for number in admitted}


@pytest.mark.parametrize(
    ("pkeys", "wanted", "index"),
    [
        ([0xFFFF, 0x8001], None, 0),
        ([0x7FFF, 0x8000, 0x0002, 0x8001], None, 3),
        ([0x0000, 0x7FFF, 0x0002], None, 1),
        ([0xFFFF, 0x0001, 0x8001], 0x0001, 2),
        ([0xFFFF, 0x0001], 0x8001, 1),
    ],
)
def test_a_full_membership_is_chosen_and_the_doctor_warns_of_another(host, pkeys, wanted, index):
    host.add_nic("mlx5_0", pkeys=pkeys)
    (rail,) = place(host, pkey=wanted).rails
    assert (rail.pkey.index, rail.pkey.value) == (index, pkeys[index])
    assert len(list(check_partitions([rail]))) == (pkeys[index] < 0x8000)


def test_a_port_outside_the_named_partition_is_passed_over(host):
    host.add_nic("mlx5_0", rate=400)
    host.add_nic("mlx5_1", pkeys=[0x7FFF, 0x8005])
    assert nic(host, pkey=5) == 1


def test_settings_are_obeyed_in_their_order(host):
    for name in ("a", "b", "c"):
        host.add_nic(name, gids=roce_gids("::ffff:10.0.0.7"))
        host.add_port(name, 2, gids=roce_gids("::ffff:10.0.1.7"))
    rails = place(host, devices=("c", "a"), port=2, gid_index=2).rails
    assert [(str(r.port), r.gid.index) for r in rails] == [("c port 2", 2), ("a port 2", 2)]


@pytest.mark.parametrize(
    ("device", "options", "reason"),
    [
        ({"state": "1: DOWN"}, {}, "mlx5_0 port 1 is down"),
        ({"state": "2: INIT"}, {}, "subnet manager"),
        ({"node_type": "4: RNIC", "gids": roce_gids()}, {}, "iWARP"),
        ({"gids": []}, {}, "has no GID"),
        ({}, {"devices": ("mlx5_7",)}, "'mlx5_7'.* from mlx5_0"),
        ({}, {"port_filter": "^mlx5"}, "SSP_IB_HCA.* none of mlx5_0 port 1"),
        ({}, {"pkey": 0x8001}, "partition 0x8001"),
        ({}, {"port": 2}, "only mlx5_0 port 1"),
        ({"gids": roce_gids()}, {"gid_index": 3}, "one of 0, 1$"),
    ],
)
def test_an_unusable_device_is_explained(host, device, options, reason):
    host.add_nic("mlx5_0", **device)
    with pytest.raises(VerbsUnavailable, match=reason) as caught:
        place(host, **options)
    assert caught.value.has_device


def test_no_device(host):
    with pytest.raises(VerbsUnavailable, match="no RDMA device") as caught:
        place(host)
    assert not caught.value.has_device


def test_the_distance_from_a_gpu_is_that_of_the_farthest_device(host):
    gpu = read_pci_location(host.add_two_sockets()[0], host.root)
    nics = [read_pci_location(f"0000:{i}a:00.0", host.root) for i in range(8)]
    distances = [gpu.farthest([location]) for location in nics]
    assert distances == [PciDistance.SWITCH, *[PciDistance.CPU] * 3, *[PciDistance.NODES] * 4]
    assert gpu.farthest([nics[4], nics[1], nics[0]]) == PciDistance.NODES
    assert gpu.farthest([nics[0], PciLocation()]) is gpu.farthest([]) is None


@pytest.mark.parametrize(
    "bad",
    [
        {"queue_pairs": 0},
        {"service_level": 16},
        {"devices": ("a", "a")},
        {"port_filter": "^"},
        {"port_filter": "a,^b"},
        {"port_filter": "a:b"},
    ],
)
def test_bad_options(bad):
    with pytest.raises(ValueError, match=r"must be|twice"):
        VerbsOptions(**bad)


def test_the_doctor_names_the_facts_of_a_port_as_format_1_does(host):
    host.add_nic("mlx5_0")
    (finding,) = _check_ports(read_ports(host.root), None)
    names = "device number node_type link_layer state gigabits lid gids place gid_index"
    assert set(finding.facts) == set(names.split())
