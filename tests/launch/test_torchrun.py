"""Jobs under the real torchrun."""

import pytest

from launch.jobs import JOIN_AND_REDUCE, Result, assert_one_job, finish, torchrun
from launch.namespaces import hosts

pytestmark = pytest.mark.cluster


def together(agents):
    first, second = (finish(agent, patience=150) for agent in agents)
    return Result(first.status | second.status, first.out + second.out, first.err + second.err)


def test_one_host_beside_a_torch_process_group(jobs):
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
        command = [*host.enter, *torchrun(), "--nproc-per-node=2", "--master-addr=127.0.0.1"]
        script = jobs.script(body + JOIN_AND_REDUCE + after)
        assert_one_job(jobs.run([*command, script], {"GLOO_SOCKET_IFNAME": "lo"}), 2)


@pytest.mark.parametrize("secret", ["", "a secret that the store never sees"])
def test_two_hosts_meet_through_the_store(jobs, secret):
    script = jobs.script(JOIN_AND_REDUCE)
    options = ["--nnodes=2", "--nproc-per-node=2", "--master-addr=10.1.0.1", "--master-port=29500"]
    with hosts(2, eth0="10.1.0.{}/24") as places:
        agents = [
            jobs.start(
                [*place.enter, *torchrun(), *options, f"--node-rank={node}", script],
                {"SSP_SECRET": secret},
            )
            for node, place in enumerate(places)
        ]
        result = together(agents)
    assert_one_job(result, 4)
    assert all(report["hosts"] == [0, 0, 1, 1] for report in result.reports)


def test_two_agents_on_loopback_meet_again_after_one_has_restarted_its_worker(jobs):
    body = """
    job = join(20)
    if not os.path.exists("failed"):
        job.allgather(None)
        if job.rank == 1:
            mark("failed")
            sys.exit(1)
        time.sleep(600)
    report(restarts=job.allgather(os.environ["TORCHELASTIC_RESTART_COUNT"]))
    """
    options = ["--nnodes=2", "--max-restarts=1", "--rdzv-backend=c10d", "--local-addr=127.0.0.1"]
    options += ["--rdzv-endpoint=127.0.0.1:29400", jobs.script(body)]
    with hosts(1) as (host,):
        result = together([jobs.start([*host.enter, *torchrun(), *options]) for _ in range(2)])
    assert (result.status, result.reports) == (0, [{"restarts": ["0", "1"]}] * 2), result


def test_a_data_loaders_spawned_worker_forms_no_second_job(jobs):
    body = """
    from torch.utils.data import DataLoader
    report_error(ssp_coll.init)
    if __name__ == "__main__":
        assert len(list(DataLoader(range(3), num_workers=1, multiprocessing_context="spawn"))) == 3
    """
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", jobs.script(body)]
    with hosts(1) as (host,):
        result = finish(jobs.start([*host.enter, *torchrun(), *options]), patience=150)
    assert (result.status, [report["code"] for report in result.reports]) == (0, ["E105"] * 2)
