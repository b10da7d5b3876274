"""Runs random programs, and holds every result to the guarantees. As a job of any size:

ssp-run -n 3 tests/support/run_programs.py [FIRST_SEED [COUNT]]

A contribution has a column for each four ranks, and in its own column each rank has 16 bits to
itself. So a result shows every rank's clock.
"""

import random
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import ssp_coll
from support.programs import write_program

BITS = 16


def columns(comm):
    return (comm.size + 3) // 4


def encode(comm, value, rows):
    x = np.zeros((rows, columns(comm)), np.int64)
    x[:, comm.rank // 4] = value << BITS * (comm.rank % 4)
    return x


def share_of(rank, result):
    return (result[:, rank // 4] >> BITS * (rank % 4)) & (2**BITS - 1)


class Ledger:
    """What this rank has given and been given in one round."""

    def __init__(self, comm, round):
        self.comm, self.round = comm, round
        self.clock = 0
        self.total = encode(comm, 0, round.length)
        self.clocks = [0] * comm.size

    def contribution(self):
        self.clock += 1
        return encode(self.comm, self.clock, self.round.length)

    def sources(self):
        return range(self.comm.size)

    def check(self, result, *, flushed=False):
        options, t = self.round.options, self.clock
        s = options.get("staleness", 0)
        self.total += result
        for rank in self.sources():
            last = self.round.calls[rank]
            clocks = share_of(rank, result)
            if options.get("delivery") == "once":  # The shares add up to 1 + 2 + ... + the clock.
                clocks = (np.sqrt(8 * share_of(rank, self.total) + 1) - 1) / 2
            least, most = min(max(1, t - s), last), last
            if flushed:
                least = last
            elif s == 0 or rank == self.comm.rank:
                least = most = min(t, last)
            right = (clocks % 1 == 0) & (clocks >= np.maximum(least, self.clocks[rank]))
            assert (right & (clocks <= most)).all(), (
                f"{'The flush' if flushed else f'Call {t}'} of {self.round} has rank {rank} at "
                f"clocks {np.unique(clocks)}, not {least} to {most}"
            )
            self.clocks[rank] = clocks


class DelayedLedger(Ledger):
    def check(self, result, *, flushed=False):
        t, s = self.clock, self.round.options["staleness"]
        due = range(max(t - s, 0) + 1, t + 1) if flushed else [t - s] * (t > s)
        results = result if flushed else [result] * (result is not None)
        assert len(results) == len(due), f"Call {t} of {self.round} gave {len(results)} results"
        for clock, summed in zip(due, results, strict=True):
            for rank, last in enumerate(self.round.calls):
                clocks = share_of(rank, summed)
                assert (clocks == clock * (clock <= last)).all(), (
                    f"Result {clock} of {self.round} has rank {rank} at {np.unique(clocks)}"
                )


class AllgatherLedger(Ledger):
    def check(self, result, *, flushed=False):
        for rank, row in enumerate(result):
            assert np.count_nonzero(row) == np.count_nonzero(share_of(rank, row)), "a row moved"
        super().check(result.sum(axis=0), flushed=flushed)
        if self.clock:  # Otherwise flush_all may have released the name.
            self.check_stats()

    def check_stats(self):
        clocks = {rank: self.clocks[rank][0] for rank in self.sources()}
        said = ssp_coll.stats(self.round.name).clocks
        assert {rank: said.get(rank, 0) for rank in clocks} == clocks, (said, self.round)


class ReduceScatterLedger(Ledger):
    """Row r is multiplied by 2r + 1, which its rank undoes modulo 2**64."""

    def contribution(self):
        return np.multiply.outer(2 * np.arange(self.comm.size) + 1, super().contribution())

    def check(self, result, *, flushed=False):
        inverse = np.uint64(pow(2 * self.comm.rank + 1, -1, 2**64))
        super().check((result.view(np.uint64) * inverse).view(np.int64), flushed=flushed)


class ExchangeLedger(AllgatherLedger):
    """A block is as much longer as the number of the rank that it is for."""

    def peers(self):
        rank = self.comm.rank
        return [min(pair - {rank}, default=rank) for pair in self.round.pairs if rank in pair]

    def sources(self):
        # A rank that has not called has named no peers, unless it did so in an earlier round.
        return self.peers() if self.clock else []

    def contribution(self):
        self.clock += 1
        length = self.round.length
        return {peer: encode(self.comm, self.clock, length + peer) for peer in self.peers()}

    def check(self, result, *, flushed=False):
        senders = {peer for peer in self.peers() if self.round.calls[peer]}
        assert result.keys() == senders or not (result or self.clock), (result.keys(), self.round)
        total = sum(result.values(), encode(self.comm, 0, self.round.length + self.comm.rank))
        assert (total == total[0]).all(), "a block is torn"
        Ledger.check(self, total[: self.round.length], flushed=flushed)
        if self.clock and not flushed:
            self.check_stats()


LEDGERS = {
    "weak_allgather": AllgatherLedger,
    "reduce_scatter": ReduceScatterLedger,
    "weak_exchange": ExchangeLedger,
    "delayed": DelayedLedger,
}


class Runner:
    """A method for each action of a program's steps."""

    def __init__(self, comm, program):
        self.comm, self.program = comm, program
        self.ledgers = {}
        self.abandoned = []
        self.persistent = {}
        self.known = set()
        self.table = ssp_coll.Table(
            "table", 8, columns(comm), "int64", staleness=program.table_staleness
        )
        self.table_clock = 0

    def ledger(self, round):
        kind = LEDGERS.get(round.options.get("delivery", round.function), Ledger)
        return self.ledgers.setdefault(round, kind(self.comm, round))

    def call_by_name(self, round):
        self.known.add(round.name)
        ledger = self.ledger(round)
        function = getattr(ssp_coll, round.function)
        ledger.check(function(ledger.contribution(), round.name, **round.options))

    def call(self, step):
        for round in step.rounds:
            self.call_by_name(round)

    def threads(self, step):
        with ThreadPoolExecutor() as pool:
            list(pool.map(self.call_by_name, step.rounds))

    def start(self, step):
        """A name that was first called by name cannot be started, so it gets a thread."""
        with ThreadPoolExecutor() as pool:
            requests, calls = {}, []
            for round in step.rounds:
                if round.name not in self.known and round.function == "weak_allreduce":
                    self.known.add(round.name)
                    self.persistent[round.name] = ssp_coll.WeakAllreduce(
                        round.name, (round.length, columns(self.comm)), "int64", **round.options
                    )
                if reduce := self.persistent.get(round.name):
                    requests[round] = reduce.start(self.ledger(round).contribution())
                else:
                    calls.append(pool.submit(self.call_by_name, round))
            for round, request in reversed(requests.items()):
                self.ledger(round).check(request.wait())
            for call in calls:
                call.result()

    def abandon(self, step):
        """The rank ends in the middle of this call, whose contribution still counts."""
        [round] = step.rounds
        state = self.comm._session.names.get(round.name)
        self.abandoned.append(state.start(self.ledger(round).contribution(), None))

    def flush(self, step):
        for round in step.rounds:
            self.ledger(round).check(ssp_coll.flush(round.name), flushed=True)

    def flush_all(self, step):
        results = ssp_coll.flush_all()
        expected = sorted(round.name for round in step.rounds)
        assert sorted(results) == expected, f"flush_all took {sorted(results)}, not {expected}"
        for round in step.rounds:
            self.ledger(round).check(results[round.name], flushed=True)

    def release(self, step):
        for round in step.rounds:
            ssp_coll.release(round.name)
            self.known.discard(round.name)
            self.persistent.pop(round.name, None)

    def barrier(self, step):
        self.comm.barrier()

    def broadcast(self, step):
        root, length = step.argument
        sent = np.arange(length) + root
        assert np.array_equal(self.comm.broadcast(sent * (self.comm.rank == root), root), sent)

    def use_table(self, step):
        rows = np.arange(8)
        self.table.inc(rows, encode(self.comm, 1, 8))
        self.table_clock += 1
        self.table.flush() if step.argument else self.table.clock()
        values = self.table.get(rows)
        for rank, last in enumerate(self.program.table_steps):
            exact = step.argument or rank == self.comm.rank
            least = min(self.table_clock - (0 if exact else self.program.table_staleness), last)
            counts = share_of(rank, values)
            assert ((counts >= least) & (counts <= last)).all(), f"The table has {counts} of {rank}"


def run_program(seed, **init_options):
    with warnings.catch_warnings(), ssp_coll.init(**init_options) as comm:
        warnings.simplefilter("ignore", ssp_coll.UnwaitedRequestWarning)
        program = write_program(seed, comm.size)
        runner, pauses = Runner(comm, program), random.Random(f"{seed} {comm.rank}")
        for index, step in enumerate(program.steps[comm.rank]):
            if pauses.random() < 0.1:
                time.sleep(pauses.random() * 0.003)
            try:
                getattr(runner, "use_table" if step.action == "table" else step.action)(step)
            except (AssertionError, ssp_coll.SspError) as error:
                raise AssertionError(
                    f"Seed {seed}, step {index}, {step.action}: {error}"
                ) from error


if __name__ == "__main__":
    first, count = (*map(int, sys.argv[1:]), *(0, 500)[len(sys.argv) - 1 :])
    for seed in range(first, first + count):
        run_program(seed, timeout=60)
    print(f"{count} programs kept the guarantees")
