"""What must hold under every MPI. A subclass runs them with the fixture `mpi`."""

import signal
from typing import NamedTuple

from launch.jobs import JOIN_AND_REDUCE, assert_one_job, finish, is_running, wait_until


class Mpi(NamedTuple):
    python: str
    mpiexec: list

    def run(self, jobs, ranks, body):
        return jobs.run([*self.mpiexec, "-n", ranks, self.python, jobs.script(body)])

    def launch(self, jobs, ranks, body, *options):
        ssp_run = [self.python, "-m", "ssp_coll", "--launcher", "mpiexec"]
        return jobs.start([*ssp_run, "-n", ranks, *options, jobs.script(body)])


class MpiCases:
    def test_ranks_join_and_mpi_still_works(self, jobs, mpi):
        body = (
            JOIN_AND_REDUCE + "    from mpi4py import MPI; assert MPI.COMM_WORLD.allreduce(1) == 3"
        )
        assert_one_job(mpi.run(jobs, 3, body), 3)

    def test_split_communicators_are_jobs_of_their_own(self, jobs, mpi):
        body = """
            from mpi4py import MPI
            world = MPI.COMM_WORLD
            job = join(comm=world.Split(world.rank % 2, -world.rank))
            report(members=job.allgather(world.rank), alone=join(comm=MPI.COMM_SELF).size)
        """
        reports = mpi.run(jobs, 4, body).reports
        assert sorted(report["members"] for report in reports) == [[2, 0]] * 2 + [[3, 1]] * 2
        assert {report["alone"] for report in reports} == {1}

    def test_a_rank_that_never_calls_init_is_named_and_the_job_ends(self, jobs, mpi):
        body = """
            from mpi4py import MPI
            MPI.COMM_WORLD.Barrier()
            if MPI.COMM_WORLD.rank == 1:
                time.sleep(600)
            report_error(join, 1)
            mark(f"done{MPI.COMM_WORLD.rank}")
            await_mark("done0"), await_mark("done2")
            time.sleep(0.2)  # MPI_Abort can overtake output.
        """
        result = mpi.run(jobs, 3, body)
        assert [(report["code"], report["ranks"]) for report in result.reports] == [
            ("E211", [1])
        ] * 2
        assert result.status != 0

    def test_mpi_init_has_a_timeout(self, jobs, mpi):
        body = """
            if "1" in (os.environ.get("PMI_RANK"), os.environ.get("OMPI_COMM_WORLD_RANK")):
                time.sleep(600)
            join(1)
        """
        result = mpi.run(jobs, 2, body)
        assert result.status != 0
        assert "[E211]" in result.err

    def test_a_failing_rank_does_not_wait_in_mpi_finalize(self, jobs, mpi):
        body = """
            if join().rank == 1:
                _bootstrap.abort_mpi_at_exit(3)
                raise KeyError("boom")
            time.sleep(600)
        """
        result = finish(mpi.launch(jobs, 2, body))
        assert result.status != 0
        assert result.verdict.endswith("the first error came from rank 1: KeyError: 'boom'")

    def test_ssp_run_tags_whole_lines_and_passes_settings_on(self, jobs, mpi):
        body = "print('rank', join().rank, os.environ['SSP_TRANSPORT'], '\\nbye')"
        result = finish(mpi.launch(jobs, 3, body, "--hosts", "localhost", "--transport", "tcp"))
        expected = [f"[{r}] {text}" for r in range(3) for text in ("bye", f"rank {r} tcp ")]
        assert sorted(result.out.splitlines()) == expected, result

    def test_ssp_run_takes_a_hostfile(self, jobs, mpi):
        (jobs.directory / "hosts").write_text("localhost\n")
        assert_one_job(finish(mpi.launch(jobs, 2, JOIN_AND_REDUCE, "--hostfile", "hosts")), 2)

    def test_ctrl_c_or_a_killed_launcher_leaves_no_rank(self, jobs, mpi):
        for number in (signal.SIGINT, signal.SIGKILL):
            body = f"mark(f'{number.name}{{join().rank}}', os.getpid()); time.sleep(600)"
            launcher = mpi.launch(jobs, 2, body)
            ranks = [jobs.await_mark(f"{number.name}{rank}") for rank in range(2)]
            launcher.send_signal(number)
            assert finish(launcher).status == (130 if number == signal.SIGINT else -number)
            wait_until(lambda ranks=ranks: not any(map(is_running, ranks)))
