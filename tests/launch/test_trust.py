"""Connections that are not the job's own, made to a job that the test started on loopback."""

import contextlib
import json
import random
import socket
from pathlib import Path

from launch.jobs import JOIN_TWICE, PATIENCE, assert_one_job, finish, wait_until
from ssp_coll._bootstrap.handshake import MAGIC, MAX_STRANGERS
from support.manual_job import free_port, rank_environments

GREETING_BYTES = len(MAGIC) + 24
ANSWER_BYTES = 4 + 24 + 32


def connect(port):
    with contextlib.suppress(ConnectionRefusedError):
        return socket.create_connection(("127.0.0.1", port), timeout=PATIENCE)


def read_to_end(sock):
    data = b""
    with contextlib.suppress(ConnectionResetError):
        while chunk := sock.recv(4096):
            data += chunk
    return data


def test_garbage_and_silence_learn_nothing_and_stall_nothing(jobs):
    port = free_port()
    first, *others = rank_environments(3, port=port)
    ranks = jobs.start_ranks([first], JOIN_TWICE)
    generator = random.Random(0)
    with contextlib.ExitStack() as stack:
        silent = [stack.enter_context(wait_until(lambda: connect(port)))]
        silent += [stack.enter_context(connect(port)) for _ in range(MAX_STRANGERS + 20)]
        assert len(read_to_end(silent[0])) == GREETING_BYTES, "the oldest makes room"
        for length in (0, 1, ANSWER_BYTES - 1, ANSWER_BYTES, 5000):
            with connect(port) as stranger:
                assert stranger.recv(GREETING_BYTES, socket.MSG_WAITALL).startswith(MAGIC)
                stranger.sendall(generator.randbytes(length))
                with contextlib.suppress(OSError):
                    stranger.shutdown(socket.SHUT_WR)
                assert not any(read_to_end(stranger))
        ranks += jobs.start_ranks(others, JOIN_TWICE)
        assert [finish(rank).report["ranks"] for rank in ranks] == [[0, 1, 2]] * 3
        assert all(len(read_to_end(sock)) <= GREETING_BYTES for sock in silent[1:])


def test_a_rank_with_another_secret_is_told_so_and_does_no_harm(jobs):
    first, second = rank_environments(2)
    (chair,) = jobs.start_ranks([first], JOIN_TWICE)
    (outsider,) = jobs.start_ranks([second | {"SSP_SECRET": "x" * 32}], "report_error(join)")
    assert "another secret" in finish(outsider).report["text"]
    jobs.start_ranks([second], JOIN_TWICE)
    assert finish(chair).report["ranks"] == [0, 1]


def test_a_listener_without_the_secret_is_not_believed(jobs):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(PATIENCE)
        environment = rank_environments(2, port=listener.getsockname()[1])[1]
        (rank,) = jobs.start_ranks([environment], "report_error(join)")
        with listener.accept()[0] as sock:
            sock.settimeout(10)
            sock.sendall(MAGIC + bytes(24))
            answer = sock.makefile("rb", 0).read(ANSWER_BYTES)
            sock.sendall(answer[-32:])  # The rank's own proof must not serve as ours.
            assert read_to_end(sock) == b""
    assert finish(rank).report["code"] == "E111"


def test_two_jobs_on_one_host_stay_apart(jobs):
    launchers = {size: jobs.launch(size, JOIN_TWICE) for size in (2, 3)}
    for size, launcher in launchers.items():
        assert_one_job(finish(launcher), size)


def test_ssp_run_listens_on_loopback_and_shows_the_secret_nowhere(jobs):
    body = """
        from ssp_coll._bootstrap.rendezvous import LauncherLogRendezvous
        publish = LauncherLogRendezvous.publish
        def spy(self, contact):
            mark("contact", json.dumps([os.getpid(), contact.port, contact.secret]))
            await_mark("seen")
            publish(self, contact)
        LauncherLogRendezvous.publish = spy
        join()
    """
    launcher = jobs.launch(2, body)
    pid, port, secret = json.loads(jobs.await_mark("contact"))
    assert f"0100007F:{port:04X} 00000000:0000 0A" in Path(f"/proc/{pid}/net/tcp").read_text()
    assert len(secret) == 64
    for process in (pid, launcher.pid):
        assert secret not in Path(f"/proc/{process}/cmdline").read_text()
    (jobs.directory / "seen").touch()
    assert finish(launcher).status == 0
