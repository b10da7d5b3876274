"""Jobs that span hosts, each host a network namespace."""

import sys
from pathlib import Path

import pytest

from launch.jobs import finish
from launch.namespaces import hosts
from ssp_coll import UsageError
from ssp_coll._bootstrap.network import Address, choose_addresses
from support.manual_job import rank_environments

PORT = 29400
DESCRIBE = """
    job = join()
    ends = {rank: s.getpeername()[0].removeprefix("::ffff:") for rank, s in job.sockets.items()}
    report(hosts=job.hosts, local=[job.local_rank, job.local_size], ends=ends)
"""


def run_on(jobs, places, address, argv, **variables):
    environments = rank_environments(len(places), address, PORT)
    ranks = [
        jobs.start([*place.enter, sys.executable, *argv], environment | variables)
        for place, environment in zip(places, environments, strict=True)
    ]
    return [finish(rank) for rank in ranks]


@pytest.mark.parametrize(
    ("pattern", "chair"), [("10.1.0.{}/24", "10.1.0.1"), ("fd00::{}/64", "fd00::1")]
)
def test_ranks_know_their_hosts(jobs, pattern, chair):
    with hosts(3, eth0=pattern) as (a, b, c):
        results = run_on(jobs, [a, b, a, c, b], chair, [jobs.script(DESCRIBE)])
    assert [result.report["hosts"] for result in results] == [[0, 1, 0, 2, 1]] * 5
    assert [result.report["local"] for result in results] == [
        [0, 2],
        [0, 2],
        [1, 2],
        [0, 1],
        [1, 2],
    ]


def test_the_named_interface_carries_the_mesh(jobs):
    with hosts(3, eth0="10.1.0.{}/24", ib0="10.2.0.{}/24") as places:
        argv = [jobs.script(DESCRIBE)]
        named = run_on(jobs, places, "10.2.0.1", argv, SSP_SOCKET_IFNAME="ib")
        other = run_on(jobs, places, "10.1.0.1", argv, SSP_SOCKET_IFNAME="ib")
        wrong = run_on(jobs, places, "10.1.0.1", argv, SSP_SOCKET_IFNAME="wlan")
    assert named[2].report["ends"] == {"0": "10.2.0.1", "1": "10.2.0.2"}
    assert other[2].report["ends"] == named[2].report["ends"]
    assert all("[E107]" in result.err and "eth0, ib0" in result.err for result in wrong)


def with_speeds(body, **megabits):
    """No real link here has another speed than the rest, so the ranks get a made-up sysfs."""
    return f"""
    import functools, pathlib
    sysfs = pathlib.Path(f"sys{{RANK}}")
    for name, speed in {megabits}.items():
        (sysfs / "class/net" / name).mkdir(parents=True, exist_ok=True)
        (sysfs / "class/net" / name / "speed").write_text(f"{{speed}}\\n")
    network = _bootstrap.network
    network.local_addresses = functools.partial(network.local_addresses, sysfs)
    {body}"""


def test_the_fastest_interface_carries_the_mesh_though_the_ranks_met_on_another(jobs):
    body = DESCRIBE + "    assert ssp_coll.weak_allreduce(1, 'ranks') == 4"
    script = jobs.script(with_speeds(body, eno1=1000, eth1=100_000, tun0=-1))
    with hosts(3, eno1="10.1.0.{}/24", eth1="10.2.0.{}/24", tun0="10.3.0.{}/24") as (a, b, c):
        results = run_on(jobs, [a, b, c, a], "10.1.0.1", [script], SSP_LOG="info")
    assert [result.status for result in results] == [0] * 4, results
    assert results[2].report["ends"] == {"0": "10.2.0.1", "1": "10.2.0.2", "3": "10.2.0.1"}
    assert "10.2.0.3 (eth1, 100 Gb/s), 10.1.0.3 (eno1, 1 Gb/s), 10.3.0.3 (tun0)," in results[2].err


def test_the_first_link_to_rank_0_stays_if_no_other_port_can_be_reached(jobs):
    with hosts(2, eno1="10.1.0.{}/24", eth1="10.2.0.{}/24") as places:
        places[1].ip("route add unreachable 10.2.0.1")
        results = run_on(jobs, places, "10.1.0.1", [jobs.script(DESCRIBE)], SSP_SOCKET_IFNAME="eth")
    assert [result.report["ends"] for result in results] == [{"1": "10.1.0.2"}, {"0": "10.1.0.1"}]


def test_an_address_that_swallows_packets_is_passed_over(jobs):
    with hosts(3, eth0="10.1.0.{}/24", eth1="10.2.0.{}/24") as places:
        places[2].ip("neighbor add 10.1.0.2 lladdr 02:00:00:00:00:01 dev eth0")
        results = run_on(jobs, places, "10.1.0.1", [jobs.script(DESCRIBE)])
    assert results[2].report["ends"] == {"0": "10.1.0.1", "1": "10.2.0.2"}


def test_a_rank_that_cannot_be_reached_is_named_with_its_address(jobs):
    body = """
        mark(f"up{RANK}")
        for rank in range(3):
            await_mark(f"up{rank}")
        report_error(join, 2)
    """
    with hosts(3, eth0="10.1.0.{}/24") as places:
        places[2].ip("route add unreachable 10.1.0.2")
        results = run_on(jobs, places, "10.1.0.1", [jobs.script(body)])
    for result in results:
        assert (result.report["code"], result.report["ranks"]) == ("E201", [1])
        assert "10.1.0.2" in result.report["text"]


def test_the_guarantees_hold_on_tcp_across_three_hosts(jobs):
    checks = Path(__file__).parents[1] / "support" / "check_guarantees.py"
    argv = [checks, "--algorithms", "direct,hypercube", "--staleness", "0,3"]
    with hosts(3, eth0="10.1.0.{}/24") as places:
        results = run_on(jobs, places, "10.1.0.1", argv)
    assert [result.status for result in results] == [0] * 3, results
    assert "guarantees hold on 3 ranks over tcp" in results[0].out


def test_the_guarantees_hold_with_shm_inside_hosts_and_tcp_between(jobs):
    checks = Path(__file__).parents[1] / "support" / "check_guarantees.py"
    argv = [checks, "--algorithms", "hierarchical,shard", "--staleness", "0,3", "--calls", "6"]
    with hosts(2, eth0="10.1.0.{}/24") as (a, b):
        results = run_on(jobs, [a, b, a, b, a], "10.1.0.1", argv)
    assert [result.status for result in results] == [0] * 5, results
    assert "guarantees hold on 5 ranks over shm+tcp" in results[0].out


def test_more_ranks_than_one_family_blame_a_slow_one_and_call_each_other_across_hosts(jobs):
    body = """
        job = join()
        job.allgather(None)
        job.timeout = 0.5
        if RANK != 10:
            report_error(job.allgather, None)
            mark(f"gave up {RANK}")
        for rank in range(10):
            await_mark(f"gave up {rank}")
        assert ssp_coll.weak_allreduce(RANK, "ranks", algorithm="direct") == 55
    """
    with hosts(3, eth0="10.1.0.{}/24", eth1="10.2.0.{}/24") as places:
        places[2].ip("neighbor add 10.1.0.2 lladdr 02:00:00:00:00:01 dev eth0")
        results = run_on(jobs, (places * 4)[:11], "10.1.0.1", [jobs.script(body)])
    assert [result.status for result in results] == [0] * 11, results
    for result in results[:10]:
        assert (result.report["code"], result.report["ranks"]) == ("E210", [10])


def test_falling_back_to_tcp_beside_an_rdma_device_warns_once(jobs):
    body = """
        import rdma.verbs, ssp_coll

        def port_is_down(*_, **__):
            raise rdma.verbs.VerbsUnavailable("mlx5_0 port 1 is down", has_device=True)

        rdma.verbs.open_transport = port_is_down
        report(total=ssp_coll.weak_allreduce(1, "x"))
    """
    with hosts(2, eth0="10.1.0.{}/24") as places:
        results = run_on(jobs, places, "10.1.0.1", [jobs.script(body)])
    assert [result.report["total"] for result in results] == [2, 2]
    printed = "".join(result.err for result in results)
    assert printed.count("SlowTransportWarning") == 1 and "port 1 is down" in printed


ADDRESSES = [
    Address("lo", "127.0.0.1", True),
    Address("docker0", "172.17.0.1", False),
    Address("eth10", "10.10.0.1", False),
    Address("eth1", "fd00::1", False),
    Address("eth1", "10.1.0.1", False),
]


@pytest.mark.parametrize(
    ("ifname", "chosen"),
    [
        (None, ["10.10.0.1", "10.1.0.1", "fd00::1", "172.17.0.1"]),
        ("eth1", ["10.1.0.1"]),
        ("ib,eth", ["10.10.0.1"]),
        ("^eth", ["172.17.0.1"]),
    ],
)
def test_the_choice_of_addresses(ifname, chosen):
    assert [address.ip for address in choose_addresses(ADDRESSES, ifname)] == chosen


def test_loopback_cannot_serve_other_hosts():
    with pytest.raises(UsageError, match="spans hosts"):
        choose_addresses(ADDRESSES, "lo")
