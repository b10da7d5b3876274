"""Ranks that are started by hand: the mesh, and every way in which set-up can fail."""

import signal
import socket
import sys
from hashlib import sha256
from pathlib import Path

import pytest

from launch.jobs import JOIN_TWICE, assert_one_job, finish
from ssp_coll import _engine
from support.manual_job import rank_environments

LOSE = "report_error(join)"


def assert_all_raise(results, kind, code, ranks):
    for result in results:
        report = result.report
        assert (report["kind"], report["code"], report["ranks"]) == (kind, code, ranks), result


def test_a_lone_program_is_one_rank_and_imports_nothing_heavy(jobs):
    body = """
        job = join()
        heavy = {"mpi4py", "asyncio", "torch", "click"} & set(sys.modules)
        report(place=[job.rank, job.size, job.local_rank], all=job.allgather(7), heavy=list(heavy))
    """
    result = jobs.run([sys.executable, jobs.script(body)])
    assert result.report == {"place": [0, 1, 0], "all": [7], "heavy": []}


def test_the_mesh_is_complete_quiet_and_on_loopback(jobs):
    body = """
        import select
        job = join()
        big = job.allgather(str(job.rank) * 3_000_000)
        assert big == [str(rank) * 3_000_000 for rank in range(job.size)]
        job.allgather(None)
        for sock in job.sockets.values():  # At once, so that a greedy reader would swallow it.
            sock.setblocking(True)
            sock.send(bytes([job.rank]))
        heard = {rank: list(sock.recv(100)) for rank, sock in job.sockets.items()}
        links = [f"/proc/self/fd/{fd}" for fd in os.listdir("/proc/self/fd")]
        sockets = sum("socket" in os.path.realpath(link) for link in links)
        ends = {end[0] for s in job.sockets.values() for end in (s.getsockname(), s.getpeername())}
        local = [job.local_rank, job.local_size]
        report(heard=heard, sockets=sockets, ends=list(ends), local=local)
    """
    for rank, result in enumerate(jobs.by_hand(5, body)):
        assert result.report == {
            "heard": {str(peer): [peer] for peer in range(5) if peer != rank},
            "sockets": 4,
            "ends": ["127.0.0.1"],
            "local": [rank, 5],
        }


@pytest.mark.parametrize("host", ["localhost", "::1"])
def test_a_second_join_works(jobs, host):
    if host == "::1" and not socket.has_dualstack_ipv6():
        pytest.skip("this kernel has no IPv6")
    for process in jobs.start_ranks(rank_environments(3, host), JOIN_TWICE):
        assert finish(process).report["ranks"] == [0, 1, 2]


@pytest.mark.parametrize("odd", [0, 2])
def test_another_version_is_refused_on_every_rank(jobs, odd):
    results = jobs.by_hand(3, f"if RANK == {odd}: ssp_coll.__version__ = '9.9'\n{LOSE}")
    for result in results:
        assert (result.report["kind"], result.report["code"]) == ("MismatchError", "E111")
        assert "9.9" in result.report["text"]


@pytest.mark.parametrize("odd", [0, 1])
@pytest.mark.parametrize(
    "change",
    [
        "ssp_coll._engine.sources_digest = lambda: 'other C++'",
        "read = Path.read_bytes; Path.read_bytes = lambda p: read(p) + b'#' * (p.stem == 'ring')",
        "_bootstrap.mesh.wire_version = lambda: '0.1.0'",
    ],
    ids=["native", "plan", "before builds were compared"],
)
def test_another_build_of_one_release_is_refused_on_both_sides(jobs, odd, change):
    results = jobs.by_hand(2, f"from pathlib import Path\nif RANK == {odd}: {change}\n{LOSE}")
    assert_all_raise(results, "MismatchError", "E111", [0, 1])
    assert all("(build " in result.report["text"] for result in results)


def test_the_native_digest_covers_every_native_source():
    root, digest = Path(__file__).parents[2], ""
    sources = [*root.glob("rdma/native/**/*.[ch]pp"), *root.glob("ssp_coll/native/**/*.[ch]pp")]
    for source in sorted(sources, key=str):
        digest = sha256((digest + sha256(source.read_bytes()).hexdigest()).encode()).hexdigest()
    assert _engine.sources_digest() == digest, "the build is older than its sources"


def test_another_size_is_refused_on_a_latecomer_too(jobs):
    environments = rank_environments(3)
    environments[1]["SSP_WORLD_SIZE"] = "2"
    body = f"if RANK == 2: await_mark('refused')\n{LOSE}\nif RANK == 1: mark('refused')"
    results = [finish(process) for process in jobs.start_ranks(environments, body)]
    assert_all_raise(results, "MismatchError", "E111", [0, 1])


def test_two_processes_with_one_rank_are_refused(jobs):
    first, second, _ = rank_environments(3)
    ranks = jobs.start_ranks([first, second, second], "report_error(join, 3)")
    assert_all_raise(map(finish, ranks), "MismatchError", "E111", [1])


@pytest.mark.parametrize("absent", [0, 2])
def test_a_rank_that_never_comes_is_named(jobs, absent):
    environments = rank_environments(3)
    del environments[absent]
    body = f"""
        mark(f"up{{RANK}}")
        for rank in {{0, 1, 2}} - {{{absent}}}:
            await_mark(f"up{{rank}}")
        report_error(join, 1)
    """
    results = map(finish, jobs.start_ranks(environments, body))
    assert_all_raise(results, "CollectiveTimeout", "E211", [absent])


@pytest.mark.parametrize(
    ("victim", "step"),
    [(0, "_close_listener"), (2, "_hear_chair"), (1, "_absent"), (3, "_close_listener")],
)
def test_a_death_at_each_step_of_set_up_is_blamed_on_the_dead(jobs, victim, step):
    body = f"""
        from ssp_coll._bootstrap.mesh import MeshBuilder
        if RANK == {victim}:
            MeshBuilder.{step} = lambda self: os._exit(0)
        mark(f"up{{RANK}}")
        for rank in range(4):
            await_mark(f"up{{rank}}")
        {LOSE}
    """
    results = jobs.by_hand(4, body)
    del results[victim]
    assert_all_raise(results, "PeerLostError", "E201", [victim])


def test_allgather_blames_the_dead_rank_and_not_one_that_left_because_of_it(jobs):
    # Rank 2 answers only rank 0 before it dies. Rank 1 then leaves, and rank 0 reads it first.
    body = """
        from ssp_coll._bootstrap.messages import MessageSocket
        job = join()
        if RANK == 2:
            MessageSocket(job.sockets[0]).send([[2, None]])
            os._exit(0)
        if RANK == 0:
            job.allgather(None)
            await_mark("left")
        report_error(job.allgather, None)
        if RANK == 1:
            mark("left")
    """
    assert_all_raise(jobs.by_hand(3, body)[:2], "PeerLostError", "E201", [2])


def test_allgather_names_a_slow_rank_and_its_host(jobs):
    body = """
        job = join()
        job.timeout = 0.3
        if RANK == 1:
            await_mark("done")
        else:
            report_error(job.allgather, None)
            mark("done")
    """
    waiter, _ = jobs.by_hand(2, body)
    assert_all_raise([waiter], "CollectiveTimeout", "E210", [1])
    assert socket.gethostname() in waiter.report["text"]


@pytest.mark.parametrize("rank", [0, 1])
def test_ctrl_c_ends_the_wait(jobs, rank):
    body = """
        import threading
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.2, mark, ["waiting"]).start()
        join()
    """
    (process,) = jobs.start_ranks([rank_environments(2)[rank]], body)
    jobs.await_mark("waiting")
    process.send_signal(signal.SIGINT)
    assert finish(process).verdict == "KeyboardInterrupt"


def test_a_port_in_use_is_reported(jobs):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        environments = rank_environments(2, port=taken.getsockname()[1])
        (process,) = jobs.start_ranks(environments[:1], LOSE)
        report = finish(process).report
    assert report["code"] == "E107"
    assert "already in use" in report["text"]


def srun_environments(size, step, **more):
    shared = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": str(step), "SLURM_STEP_NUM_TASKS": str(size)}
    return [{**shared, "SLURM_PROCID": str(rank), **more} for rank in range(size)]


def test_two_slurm_steps_meet_in_files_and_stay_apart(jobs):
    home = jobs.directory / "home"
    home.mkdir()
    more = {"SLURM_STEP_NUM_NODES": "1", "TMPDIR": str(home), "PMI_RANK": "0", "PMI_SIZE": "1"}
    steps = {size: srun_environments(size, size, **more) for size in (2, 3)}
    ranks = {size: jobs.start_ranks(steps[size], JOIN_TWICE) for size in steps}
    for size, processes in ranks.items():
        for process in processes:
            assert finish(process).report["ranks"] == list(range(size))
    assert [path for path in home.rglob("*") if path.is_file()] == []


def test_a_meeting_place_that_others_can_write_to_is_refused(jobs):
    place = jobs.directory / ".cache" / "ssp-coll"
    place.mkdir(parents=True)
    place.chmod(0o777)
    environments = srun_environments(2, 0, SLURM_STEP_NUM_NODES="2", HOME=str(jobs.directory))
    (process,) = jobs.start_ranks(environments[1:], LOSE)
    assert "another user can write" in finish(process).report["text"]


@pytest.mark.parametrize("step", [{}, {"SLURM_STEP_ID": "4294967290"}], ids=["sbatch", "salloc"])
def test_plain_python_in_an_allocation_is_one_rank(jobs, step):
    batch = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_PROCID": "0", **step}
    assert_one_job(jobs.run([sys.executable, jobs.script(JOIN_TWICE)], batch), 1)
