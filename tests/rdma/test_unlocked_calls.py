"""Allocating and committing beside the other calls. The binding lets go of the GIL for them."""

import contextlib
import os
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from fabric_ranks import TRANSPORTS, arena_status, open_descriptors, run, run_connected
from rdma import TransportError

MIB = 1 << 20


def committed_bytes(fabric):
    return fabric.counters()["arena.committed_bytes"]


def test_a_rank_receives_and_counts_in_the_middle_of_a_large_allocation():
    size = 512 * MIB

    def body(me):
        mailbox, keys = me.shared_region(4096)
        link = me.fabric.link(me.peer)
        if me.rank == 1:
            while me.receive("notice") == b"more":
                link.write(mailbox, 0, keys[0], 0, 8)
                link.notify(b"written")
            return None
        seen = set()
        with ThreadPoolExecutor(1) as pool:
            for _ in range(20):  # on a busy host, the other thread can finish unwatched
                allocation = pool.submit(me.fabric.allocate, size, size, [1])
                while not allocation.done():
                    link.notify(b"more")
                    me.receive("notice")
                    seen.add(committed_bytes(me.fabric))
                assert allocation.result().size == size
                if len(seen) > 4:
                    break
        link.notify(b"enough")
        return seen

    assert len(run_connected("tcp", 2, body)[0]) > 4


def test_threads_that_allocate_commit_and_drop_keep_the_books_right():
    def body(me):
        shared = me.fabric.allocate(40 * MIB, 0, [])

        def churn(seed):
            rng = random.Random(seed)
            for turn in range(1, 81):
                shared.commit(turn * MIB // 2)
                size = rng.randrange(1, 200_000)
                array = np.frombuffer(me.fabric.allocate(size, rng.randint(0, size), []), np.uint8)
                assert not array.any()
                array[:] = seed
                os.sched_yield()
                assert (array == seed).all()

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(churn, range(1, 5)))
        assert committed_bytes(me.fabric) == arena_status().st_blocks * 512 == 40 * MIB

    run_connected("shm", 1, body)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_closing_ends_the_allocations_of_other_threads(transport):
    def body(me):
        before = open_descriptors() - {connection.fileno() for connection in me.sockets.values()}
        fabric = me.connect(transport)
        idle = committed_bytes(fabric)

        def allocate_until_closed():
            with pytest.raises(TransportError, match="closed"):
                while True:
                    fabric.allocate(2 * MIB, 2 * MIB, me.peers)

        with ThreadPoolExecutor(2) as pool:
            threads = [pool.submit(allocate_until_closed) for _ in range(2)]
            with contextlib.closing(fabric):
                while committed_bytes(fabric) == idle and not threads[0].done():
                    fabric.poll()
        assert [thread.result() for thread in threads] == [None, None]
        assert open_descriptors() == before

    run(2, body)
