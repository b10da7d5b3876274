"""See scripts/measure-min-size. It forks the ranks itself, on loopback."""

import itertools
import multiprocessing
import os
import secrets
import signal
import socket
import statistics
import sys
import tempfile
import time
import warnings

import numpy as np

import ssp_coll
from ssp_coll._api import communicator

KINDS = [(2, "once"), (2, "latest"), (0, "once"), (0, "latest")]
SIZES = {"1 KiB": 1 << 10, "64 KiB": 1 << 16, "1 MiB": 1 << 20, "16 MiB": 1 << 24}
ROUNDS, ROUND_SECONDS = 15, 0.02
KILLS, STEPS_BETWEEN_KILLS = 3, 10


def cost(comm, plain, _):
    """The same calls on a communicator without min_size, in turns, in the same processes."""
    cores = sorted(os.sched_getaffinity(0))
    if comm.size <= len(cores):
        os.sched_setaffinity(0, {cores[comm.rank]})
    for (size, nbytes), (staleness, delivery) in itertools.product(SIZES.items(), KINDS):
        x, out = np.ones(nbytes // 4, np.float32), np.ones(nbytes // 4, np.float32)
        terms = {"staleness": staleness, "delivery": delivery}
        pair = [
            ssp_coll.WeakAllreduce("x", x.shape, x.dtype, comm=each, **terms)
            for each in (plain, comm)
        ]

        def seconds_per_call(allreduce, calls, x=x, out=out):
            plain.barrier()
            began = time.perf_counter()
            for _ in range(calls):
                allreduce(x, out)
            seconds = (time.perf_counter() - began) / calls
            return ssp_coll.weak_allreduce(seconds, "slowest", op="max", comm=plain)

        guess = min(seconds_per_call(each, 4) for each in pair * 2)
        calls = max(4, int(ROUND_SECONDS / guess))
        times = [[seconds_per_call(each, calls) for each in pair] for _ in range(ROUNDS)]
        ratio = statistics.median(lasting / usual for usual, lasting in times)
        usual = statistics.median(usual for usual, _ in times)
        if comm.rank == 0:
            print(f"{size:>6} s={staleness} {delivery:6} {1e6 * usual:9.1f} us  x {ratio:.2f}")
        for allreduce in pair:
            allreduce.flush()
            allreduce.close()
    plain.close()


def recovery(comm, _, staleness):
    """The leader dies first, then others. Each figure is the longest call on any survivor."""
    warnings.simplefilter("ignore", ssp_coll.RankLostWarning)
    x = np.ones(1 << 18, np.float32)
    allreduce = ssp_coll.WeakAllreduce("x", x.shape, x.dtype, staleness=staleness, delivery="once")
    allreduce(x)
    for victim in [0, *range(comm.size - KILLS + 1, comm.size)]:
        comm.barrier()
        longest = 0.0
        for step in range(STEPS_BETWEEN_KILLS):
            if comm.rank == victim and step == 2:
                os.kill(os.getpid(), signal.SIGKILL)
            began = time.perf_counter()
            allreduce(x)
            longest = max(longest, time.perf_counter() - began)
        longest = ssp_coll.weak_allreduce(longest, "longest", op="max")
        if comm.rank == 1:
            print(f"s={staleness}, rank {victim} killed: {1e3 * longest:.0f} ms", flush=True)


def run_rank(rank, measure, transport, argument):
    os.environ["SSP_RANK"] = str(rank)
    with ssp_coll.init(transport=transport, min_size=1) as comm:
        plain = communicator._join(None, transport, None, None) if measure is cost else None
        measure(comm, plain, argument)


def run_job(measure, size, transport, argument):
    with tempfile.TemporaryDirectory() as folder:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        os.environ |= {
            "SSP_WORLD_SIZE": str(size),
            "SSP_JOB_DIR": folder,
            "SSP_RENDEZVOUS": address,
            "SSP_SECRET": secrets.token_hex(16),
            "SSP_SOCKET_IFNAME": "lo",
        }
        fork = multiprocessing.get_context("fork")
        ranks = [
            fork.Process(target=run_rank, args=(rank, measure, transport, argument))
            for rank in range(size)
        ]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
        if any(rank.exitcode not in (0, -signal.SIGKILL) for rank in ranks):
            sys.exit("A rank has failed.")


def main(what, size, transport="shm"):
    import ssp_coll._api.lasting
    import ssp_coll._elastic.joining  # noqa: F401  Once, and not in every rank.

    if what == "cost":
        run_job(cost, int(size), transport, None)
    else:
        for staleness in (2, 0):
            run_job(recovery, int(size), transport, staleness)


if __name__ == "__main__":
    main(*sys.argv[1:])
