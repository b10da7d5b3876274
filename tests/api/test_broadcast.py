"""broadcast: every size and root, `out`, its refusals, and the way that its data takes."""

import itertools
import random

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import ssp_coll
from ssp_coll import MismatchError, UsageError
from ssp_coll._plans import RankMap, program
from ssp_coll._plans.check import check_plan
from support.ranks import Job, on_ranks


def noise(seed, nbytes):
    """At an odd address."""
    return np.frombuffer(bytearray(np.random.default_rng(seed).bytes(nbytes + 1)), np.uint8)[1:]


@on_ranks(1, 2, 5, transports=("shm", "tcp"))
def test_every_size_arrives_from_every_root(comm):
    rng = random.Random(0)
    edges = [(1 << bits) + step for bits in (10, 12, 18, 20) for step in (-1, 0, 1)]
    for nbytes in [0, 1, *edges, *(int(2 ** rng.uniform(3, 22)) for _ in range(12))]:
        root = rng.randrange(comm.size)
        sent, x = noise(root, nbytes), noise(comm.rank, nbytes)
        result = comm.broadcast(x if comm.rank == root else None, root)
        assert np.array_equal(result, sent) and not np.shares_memory(result, x)
        # A byte on each side shows that nothing is written beyond `out`.
        padded = np.full(nbytes + 2, 7, np.uint8)
        comm.broadcast(x, root, out=padded[1:-1])
        assert padded.tobytes() == b"\7" + sent.tobytes() + b"\7"
        assert comm.broadcast(x, root, out=x) is x
        assert np.array_equal(x, sent)


@on_ranks(2)
@pytest.mark.parametrize("length", [3, 300_000])
def test_out_may_have_any_layout_and_overlap_x(comm, length):
    sent = np.arange(length, dtype="f8")
    for out in (np.empty(2 * length)[::2], np.empty(length, ">f8")):
        assert comm.broadcast(sent + comm.rank, out=out) is out
        assert_array_equal(out, sent)
    both = np.arange(length + 1, dtype="f8")
    comm.broadcast(both[:-1], out=both[1:])
    assert_array_equal(both[1:], sent)


@on_ranks(2)
def test_any_plain_dtype_and_any_number_of_dimensions(comm):
    most_dims = 64 if np.lib.NumpyVersion(np.__version__) >= "2.0.0" else 32
    for dtype, shape in itertools.product(["?", "g", ">i2", "U3", "M8[s]"], [(), (0, 3), (2, 900)]):
        for sent in (np.ones(shape, "i1").astype(dtype), np.ones((1,) * most_dims, dtype)):
            result = comm.broadcast(None if comm.rank else sent)
            assert result.dtype == sent.dtype.newbyteorder("=")
            assert (result.shape, result.tolist()) == (sent.shape, sent.tolist())


@on_ranks(3)
@pytest.mark.parametrize("length", [4, 400_000])
def test_an_out_that_does_not_fit_is_refused_and_the_ranks_stay_in_step(comm, length):
    x = np.ones(length)
    for out in (np.zeros(length + 1), np.zeros(length, "i8"), np.zeros((2, length // 2))):
        if comm.rank == 0:
            with pytest.raises(UsageError, match="out has shape"):
                comm.broadcast(x, out=out)
        if comm.rank == 1:
            with pytest.raises(MismatchError, match=rf"rank 0 broadcast shape \({length},\)"):
                comm.broadcast(None, out=out)
            assert not out.any()
        else:
            assert_array_equal(comm.broadcast(x), x)
    with pytest.raises(UsageError, match="writable"):
        comm.broadcast(x, out=np.broadcast_to(x, x.shape))
    assert comm.broadcast(comm.rank, root=2) == 2


def name_different_roots(comm):
    for roots in ([0, 0, 1], [0, 1, 2], [1, 0, 0], [1, 2, 0]):
        out = np.zeros(3)
        with pytest.raises(MismatchError, match="disagree on the root"):
            comm.broadcast(np.ones(3), roots[comm.rank], out=out)
        assert not out.any()


def test_every_rank_learns_that_the_roots_differ():
    with Job(3) as job:
        job.run(name_different_roots)


def broadcast_past_ended_ranks(rank):
    with ssp_coll.init(timeout=60) as comm:
        if rank >= 2:
            assert_array_equal(comm.broadcast(noise(rank, 3 << 20), 3), noise(3, 3 << 20))


def test_ended_ranks_forward_the_data():
    """The way from rank 3 to rank 2 leads through ranks 1 and 0."""
    with Job(4, join=False) as job:
        job.run(broadcast_past_ended_ranks)


def bytes_sent_in_a_broadcast(comm, root):
    comm.broadcast(np.ones(1 << 20, np.uint8), root)
    comm.barrier()
    return comm._session.names.get(f"broadcast of {1 << 20} B", builtin=True).stats().bytes_sent


def test_each_rank_is_sent_the_data_once():
    with Job(5, transport="tcp") as job:
        for count, root in enumerate((0, 4), 1):
            assert sum(job.run(bytes_sent_in_a_broadcast, root)) == count * 4 << 20


@pytest.mark.parametrize("seed", range(10))
def test_the_plan_is_a_narrow_tree_that_enters_each_host_once(seed):
    rng = random.Random(seed)
    hosts = [host for host in range(rng.randint(1, 9)) for _ in range(rng.randint(1, 8))]
    rng.shuffle(hosts)
    rank_map, count = RankMap(tuple(hosts)), rng.choice([128, 1 << 17])
    programs = [program("broadcast", r, rank_map, count, stale=False) for r in range(len(hosts))]
    check_plan(programs, count, stale=True)  # Those rules forbid sending a rank its own data.
    readers = [[peer for node in own[0].nodes for peer in node.readers] for own in programs]
    assert max(map(len, readers)) <= 5
    crossings = sum(hosts[r] != hosts[peer] for r, peers in enumerate(readers) for peer in peers)
    assert crossings == 2 * max(hosts)
