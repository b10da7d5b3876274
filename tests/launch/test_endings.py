"""How a program is run, how its end is judged, and what its workers may do, by each launcher."""

import sys
import textwrap
from pathlib import Path

import pytest

from launch.jobs import SSP_RUN, Result, finish
from support.manual_job import rank_environments

LAUNCH = "import sys, ssp_coll.launch as l; sys.exit(l.launch(sys.argv[1:], l.LaunchOptions(1)))"
SURROUNDINGS = """\
import sys
early = sorted({"numpy", "ssp_coll", "json"} & set(sys.modules))
import atexit, pickle
class Thing: pass
names = ("__name__", "__file__", "__package__")
print(early, sys.argv, sys.orig_argv[1:], sys.path[0], [globals().get(name) for name in names])
print(sorted(globals()), __spec__ and __spec__.name, type(__loader__), type(__builtins__))
atexit.register(lambda: print(pickle.loads(pickle.dumps(Thing)), Thing.__module__))
def fail():
    raise KeyError("boom")
try:
    fail()
finally:
    print("finally")
"""


@pytest.fixture(params=["by hand", "ssp-run", "mpiexec", "torchrun's variables"])
def run_two(request, jobs):
    """Runs a program as two ranks."""

    def run(body):
        if request.param == "ssp-run":
            return finish(jobs.launch(2, body))
        if request.param == "mpiexec":
            mpiexec = Path(sys.executable).with_name("mpiexec")
            return jobs.run([mpiexec, "-n", 2, sys.executable, jobs.script(body)])
        environments = rank_environments(2)
        if request.param != "by hand":
            shared = {"TORCHELASTIC_RUN_ID": "x", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
            environments = [shared | {"RANK": r, "TMPDIR": str(jobs.directory)} for r in "01"]
        first, second = map(finish, jobs.start_ranks(environments, body))
        return Result(first.status | second.status, first.out + second.out, first.err + second.err)

    return run


@pytest.mark.parametrize(
    "argv", [["sub/link.py"], ["-m", "real.program"], ["-c", SURROUNDINGS], ["broken.py"]]
)
def test_a_program_sees_what_it_sees_under_plain_python(jobs, argv):
    for folder in ("real", "sub"):
        (jobs.directory / folder).mkdir()
    (jobs.directory / "real/program.py").write_text(SURROUNDINGS)
    (jobs.directory / "sub/link.py").symlink_to("../real/program.py")
    (jobs.directory / "broken.py").write_text("def")
    plain = jobs.run([sys.executable, "-u", *argv, "-x", "two words"])
    launched = jobs.run([sys.executable, "-c", LAUNCH, *argv, "-x", "two words"])
    assert launched.status == plain.status == 1
    assert launched.out.replace("[0] ", "") == plain.out
    # From 3.13 the interpreter alone can quote the lines of `-c`.
    assert [
        line for line in launched.err.replace("[0] ", "").splitlines()[:-1] if line[:4] != "    "
    ] == [line for line in plain.err.splitlines() if line[:4] != "    "]


def test_under_ssp_run_the_interpreter_is_left_as_it_is(jobs):
    body = "ssp_coll.init(); print(type(vars(SystemExit)['code']).__name__)"
    assert finish(jobs.launch(1, body)).out == "[0] member_descriptor\n"


@pytest.mark.parametrize(
    ("body", "ending"),
    [
        ("print('epoch 3', file=sys.stderr); sys.exit(1)", "status 1"),
        ("import traceback\ntry: 1/0\nexcept: traceback.print_exc()\nsys.exit(1)", "status 1"),
        ("try: {}[7]\nexcept KeyError: sys.exit(1)", "status 1: KeyError: 7"),
        ("sys.excepthook = lambda *_: print('oh', file=sys.stderr)\n{}[7]", "1: KeyError: 7"),
    ],
)
def test_only_what_ended_a_rank_is_quoted_as_the_cause(jobs, body, ending):
    assert finish(jobs.launch(1, body)).verdict.endswith(ending)


def test_a_handled_exception_that_set_last_value_is_no_failure(run_two):
    body = """
        import code
        comm = ssp_coll.init()
        if comm.rank == 0:
            code.InteractiveInterpreter().runsource("1/0")
        else:
            comm.barrier()
            report(size=comm.size)
    """
    result = run_two(body)
    assert (result.status, result.reports) == (0, [{"size": 2}]), result


HANDLED = "try: 1/0\nexcept Exception: sys.last_type, sys.last_value, sys.last_traceback = info()\n"
IN_A_GENERATOR = f"def g():\n{textwrap.indent(HANDLED, '  ')}  yield\nkept = g(); next(kept)\n"


@pytest.mark.parametrize(
    ("ending", "heard"),
    [
        (HANDLED, "ended"),
        (HANDLED + "sys.exit()", "ended"),
        (IN_A_GENERATOR, "ended"),
        (HANDLED + "sys.exit(3)", "status 3"),
        (HANDLED + "try: {}[7]\nexcept KeyError: raise\nfinally: pass", "KeyError"),
        ("sys.ps1 = 'left by a console'; {}[7]", "KeyError"),
    ],
)
def test_without_a_launcher_peers_hear_what_really_ended_a_rank(jobs, ending, heard):
    body = f"""\
from sys import exc_info as info
comm = ssp_coll.init()
if comm.rank == 0:
    try:
        comm.barrier(), print("ended")
    except ssp_coll.PeerLostError as error:
        print(error.message)
    sys.exit()
{ending}
"""
    assert heard in jobs.by_hand(2, body)[0].out


SPAWN_WITHOUT_A_GUARD = """
    import multiprocessing
    report_error(lambda: ssp_coll.init(timeout=20))
    if __name__ == "__main__":
        worker = multiprocessing.get_context("spawn").Process(target=int)
        worker.start(), worker.join()
"""


def test_the_worker_of_a_lone_mpi_rank_is_refused_too(jobs):
    mpiexec = Path(sys.executable).with_name("mpiexec")
    result = jobs.run([mpiexec, "-n", 1, sys.executable, jobs.script(SPAWN_WITHOUT_A_GUARD)])
    assert (result.status, result.report["code"]) == (0, "E105"), result


def test_init_in_a_spawned_worker_names_the_main_guard(run_two):
    result = run_two(SPAWN_WITHOUT_A_GUARD)
    assert [report["code"] for report in result.reports] == ["E105"] * 2, result
    assert all("if __name__ == '__main__'" in report["text"] for report in result.reports)


def test_a_pools_worker_may_not_join_in_its_ranks_place_but_a_trials_process_may(jobs):
    body = """
        import multiprocessing
        def trial():
            report_error(lambda: report(size=ssp_coll.init(timeout=20).size))
        if __name__ == "__main__":
            ssp_coll.init().barrier()
            for daemon in (True, False):
                child = multiprocessing.get_context("spawn").Process(target=trial, daemon=daemon)
                child.start(), child.join()
    """
    for result in jobs.by_hand(2, body):
        refused, joined = result.reports
        assert (refused.get("code"), joined) == ("E105", {"size": 2})


def test_spawned_workers_with_ranks_of_their_own_form_a_job(jobs):
    body = f"""
        import multiprocessing
        def work(variables):
            os.environ.update(variables)
            report(total=ssp_coll.weak_allreduce(1, "workers"))
        if __name__ == "__main__" and ssp_coll.init().rank == 0:
            spawn = multiprocessing.get_context("spawn")
            workers = [spawn.Process(target=work, args=[own]) for own in {rank_environments(3)}]
            for worker in workers:
                worker.start()
    """
    result = jobs.run([*SSP_RUN, "-n", 2, jobs.script(body)])
    assert (result.status, result.reports) == (0, [{"total": 3}] * 3), result
