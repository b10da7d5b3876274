"""Jobs under the real torchrun."""

import pytest

from launch.jobs import JOIN_AND_REDUCE, Result, assert_one_job, finish, overlay_python
from launch.namespaces import hosts

pytestmark = pytest.mark.cluster


@pytest.fixture
def torchrun():
    return overlay_python("torch").with_name("torchrun")


def test_one_host_beside_a_torch_process_group(jobs, torchrun):
    body = """
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    """
    after = """
    total = torch.ones(1)
    dist.all_reduce(total)
    dist.destroy_process_group()
    assert total.item() == 2
    """
    with hosts(1, eth0="10.1.0.{}/24") as (host,):
        command = [*host.enter, torchrun, "--nproc-per-node=2", "--master-addr=127.0.0.1"]
        script = jobs.script(body + JOIN_AND_REDUCE + after)
        assert_one_job(jobs.run([*command, script], {"GLOO_SOCKET_IFNAME": "lo"}), 2)


@pytest.mark.parametrize("secret", ["", "a secret that the store never sees"])
def test_two_hosts_meet_through_the_store(jobs, torchrun, secret):
    script = jobs.script(JOIN_AND_REDUCE)
    options = ["--nnodes=2", "--nproc-per-node=2", "--master-addr=10.1.0.1", "--master-port=29500"]
    with hosts(2, eth0="10.1.0.{}/24") as places:
        agents = [
            jobs.start(
                [*place.enter, torchrun, *options, f"--node-rank={node}", script],
                {"SSP_SECRET": secret},
            )
            for node, place in enumerate(places)
        ]
        first, second = map(finish, agents)
    result = Result(first.status | second.status, first.out + second.out, first.err + second.err)
    assert_one_job(result, 4)
    assert all(report["hosts"] == [0, 0, 1, 1] for report in result.reports)
