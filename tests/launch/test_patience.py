"""Set-up under strain: a crowd of callers, a forgotten connection, and a suspended job."""

import contextlib
import signal
import socket
import time

import pytest

from launch.jobs import PATIENCE, finish
from ssp_coll._bootstrap import network
from ssp_coll._bootstrap.handshake import MAGIC, Listener
from support.manual_job import rank_environments


def test_512_callers_at_once_are_all_greeted_in_one_turn(monkeypatch):
    monkeypatch.setattr(socket, "SOMAXCONN", 128)  # As in conda-forge's Python.
    network.allow_descriptors(512)
    with contextlib.ExitStack() as stack:
        sock = network.listen("127.0.0.1")
        listener = stack.enter_context(contextlib.closing(Listener(sock, b"secret", 0, 513)))
        callers = [
            stack.enter_context(socket.create_connection(sock.getsockname(), timeout=5))
            for _ in range(512)
        ]
        listener.admit({sock})
        assert {caller.recv(len(MAGIC)) for caller in callers} == {MAGIC}


def test_a_connection_that_stays_silent_is_dialled_again(jobs):
    body = """
        from ssp_coll._bootstrap.handshake import Listener
        accept, forgotten = Listener._accept, []
        def forget_the_first(self):
            if RANK == 0 and not forgotten:
                return forgotten.append(self._socket.accept())
            return accept(self)
        Listener._accept = forget_the_first
        report(size=join(20).size, forgotten=len(forgotten))
    """
    assert jobs.by_hand(2, body)[0].report == {"size": 2, "forgotten": 1}


def test_a_slow_name_server_does_not_stretch_the_timeout(jobs):
    body = """
        import socket
        calls = []
        def fail_slowly(*_, **__):
            calls.append(time.sleep(1.5))
            raise socket.gaierror("no answer")
        socket.getaddrinfo = fail_slowly
        report_error(join, 1.4)
        print(len(calls), file=sys.stderr)
    """
    (rank,) = map(finish, jobs.start_ranks(rank_environments(2)[1:], body))
    assert (rank.report["code"], rank.verdict) == ("E211", "1")


@pytest.mark.parametrize(("late", "where"), [(0, "join"), (1, "join"), (1, "allgather")])
def test_time_for_which_the_whole_job_was_stopped_is_no_peers_delay(jobs, late, where):
    body = f"""
        import threading
        def step(name):
            if name != {where!r}:
                return
            if RANK == {late}:
                mark("ready")
                await_mark("woken")
            else:
                await_mark("ready")
                threading.Timer(0.1, mark, ["waiting"]).start()
        step("join")
        job = join({2 if where == "join" else PATIENCE})
        job.timeout = 2
        step("allgather")
        report(ranks=job.allgather(job.rank))
    """
    ranks = jobs.start_ranks(rank_environments(2), body)
    jobs.await_mark("waiting")
    for number, seconds in ((signal.SIGSTOP, 2.2), (signal.SIGCONT, 0.2)):
        for rank in ranks:
            rank.send_signal(number)
        time.sleep(seconds)
    (jobs.directory / "woken").touch()
    results = [finish(rank) for rank in ranks]
    assert [result.reports for result in results] == [[{"ranks": [0, 1]}]] * 2, results
