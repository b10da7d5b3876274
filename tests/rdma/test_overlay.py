"""A fabric with more ranks than one family: what is relayed, and links that are made on demand."""

import contextlib
import os
import random
import signal
import socket
import struct
import time
from dataclasses import replace
from itertools import pairwise

import pytest

from fabric_ranks import open_descriptors, run
from rdma import overlay

SIZE = 18  # Ranks 9 to 16 are the children of rank 1, and rank 17 is that of rank 2.
NEAR, FAR = 9, 17


def finish(me):
    """A rank that has heard from all has also relayed all, so it may stop serving."""
    me.swap()
    me.barrier()


@pytest.mark.parametrize("size", [1, 2, 9, 10, 73, 74, 600, 4096])
def test_there_is_one_short_way_between_two_ranks(size):
    generator = random.Random(size)
    for _ in range(200):
        one, other = generator.randrange(size), generator.randrange(size)
        way = [one, *overlay.way(one, other)]
        assert way == [other, *overlay.way(other, one)][::-1]
        assert len(way) <= 8
        assert all(b in overlay.neighbours(a, size) for a, b in pairwise(way))
        assert len(overlay.neighbours(one, size)) <= 16


def script(rank):
    """What a rank does: it tells one peer or all (None), and may first ask for a link."""
    generator = random.Random(rank)
    peers = generator.sample([peer for peer in range(SIZE) if peer != rank], 5)
    return [(generator.choice([None, *peers]), generator.random() < 0.1) for _ in range(100)]


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_messages_keep_their_order_whichever_way_they_go(transport):
    def links(rank):
        return [peer for peer, linked in script(rank) if linked and peer is not None]

    def body(me):
        fabric = me.connect(transport)
        for index, (peer, linked) in enumerate(script(me.rank)):
            if peer is None:
                fabric.send_control_to_all(b"%d" % index)
                continue
            if linked:
                fabric.link(peer).notify(b"linked", True)
            fabric.send_control(peer, b"%d" % index)
        for peer in me.peers:
            sent = [i for i, (to, _) in enumerate(script(peer)) if to in (None, me.rank)]
            assert [int(me.receive("control", peer)) for _ in sent] == sent
            for _ in range(links(peer).count(me.rank)):
                assert me.receive("notice", peer) == b"linked"
        finish(me)
        callers = [peer for peer in me.peers if me.rank in links(peer)]
        joined = {*overlay.neighbours(me.rank, SIZE), *links(me.rank), *callers}
        assert fabric.counters()["tcp.connections"] == len(joined)

    run(SIZE, body)


@pytest.mark.verbs
def test_queue_pairs_are_set_up_between_ranks_that_are_not_neighbours():
    def body(me):
        fabric = me.connect("verbs")
        if me.rank == 0:
            fabric.link(NEAR).notify(b"linked", True)
        if me.rank == NEAR:
            assert me.receive("notice", 0) == b"linked"
        finish(me)

    run(NEAR + 1, body)


def test_all_hear_of_an_inner_ranks_death_and_then_of_those_behind_it():
    def body(me):
        fabric = me.connect("tcp")
        if me.rank == FAR:
            fabric.link(1).notify(b"linked")
        if me.rank == 1:
            me.receive("notice", FAR)
        finish(me)
        if me.rank == 1:
            fabric.send_control_to_all(b"last words")
            fabric.flush()
            os.kill(os.getpid(), signal.SIGKILL)
        assert b"connection" in me.receive("disconnect", 1)
        assert list(me.arrived("control", 1)) == [b"last words"]
        children = set(range(9, 17))
        for peer in set(me.peers) - children - {1} if me.rank in children else children:
            assert b"through rank 1," in me.receive("disconnect", peer)

    run(SIZE, body, killed=[1])


def test_a_link_that_closes_is_not_reported_before_the_peers_last_words():
    def body(me):
        fabric = me.connect("tcp")
        if me.rank in (NEAR, FAR):
            fabric.link(NEAR + FAR - me.rank).notify(b"linked")
            me.receive("notice", NEAR + FAR - me.rank)
        finish(me)
        if me.rank == NEAR:
            fabric.send_control_to_all(b"last words")
            fabric.flush()
            fabric.close()
        me.barrier()
        if me.rank == FAR:  # The ranks between the two are not relaying.
            assert me.readable(30) and fabric.poll_events() == []
        me.barrier()
        if me.rank != NEAR:
            me.receive("disconnect", NEAR)
            assert list(me.arrived("control", NEAR)) == [b"last words"]
        me.barrier()

    run(SIZE, body)


def test_a_dead_address_is_passed_over_and_a_rank_without_another_is_named():
    def body(me):
        # Nothing listens on that address, at a port that the test holds on another.
        places = list(me.directory.places)
        places[NEAR] = ["127.0.0.2", "127.0.0.1"], places[NEAR][1]
        places[10] = ["127.0.0.2"], places[10][1]
        me.directory = replace(me.directory, places=places)
        fabric = me.connect("tcp", timeout=2)
        if me.rank == FAR:
            fabric.link(NEAR).notify(b"linked")
            fabric.link(10).notify(b"lost")
        if me.rank == NEAR:
            assert me.receive("notice", FAR) == b"linked"
        if me.rank in (10, FAR):
            reason = me.receive("disconnect", 10 + FAR - me.rank)
            assert b"rank 10 cannot be reached from rank 17 (127.0.0.2 port" in reason
            me.peers.remove(10 + FAR - me.rank)
        finish(me)

    run(SIZE, body)


def test_strangers_learn_nothing_hold_little_and_block_nothing():
    def body(me):
        place = "127.0.0.1", me.directory.places[NEAR][1]
        tokens = me.directory.contacts(FAR)[NEAR][2]
        fabric = me.connect("tcp")
        before = len(open_descriptors())
        finish(me)
        with contextlib.ExitStack() as stack:

            def stranger(words):
                sock = stack.enter_context(socket.create_connection(place, timeout=30))
                sock.sendall(words)
                return sock

            if me.rank == FAR:
                for words in [b""] * 10 + [b"G"] * 40:
                    stranger(words)
                for rank, token in ((FAR, bytes(16)), (3, tokens[:16]), (-1, tokens[:16])):
                    assert stranger(struct.pack("i", rank) + token).recv(100) == b""
                # The first token is all that a wrong address could have learnt.
                impostor = stranger(struct.pack("i", FAR) + tokens[:16])
                impostor.sendall(impostor.recv(16, socket.MSG_WAITALL))
                assert impostor.recv(100) == b""
                fabric.link(NEAR).notify(b"linked")
            if me.rank == NEAR:
                assert me.receive("notice", FAR) == b"linked"
                assert len(open_descriptors()) <= before + 1 + 8
            finish(me)

    run(SIZE, body)


def test_a_rank_that_is_slow_to_answer_is_not_taken_for_unreachable():
    def body(me):
        fabric = me.connect("tcp", timeout=2)
        finish(me)
        if me.rank == NEAR:
            fabric.link(FAR).notify(b"linked")
        if me.rank == FAR:
            time.sleep(1.6)
            assert me.receive("notice", NEAR) == b"linked"
        finish(me)

    run(SIZE, body)
