"""Seeded, random, legal programs. Every rank makes the same one, and runs its own part of it.

A program is some epochs. An epoch is a sequence of steps, and then a flush of everything. A rank
may leave the later steps for flush_all, and may end cleanly before any step or between flushes.
"""

import random
from dataclasses import dataclass, field, replace

ALGORITHMS = ("auto", "direct", "hypercube", "ring", "halving_doubling", "shard", "hierarchical")
CALLS = (*["weak_allreduce"] * 3, "weak_allgather", "reduce_scatter", "weak_exchange")


@dataclass(eq=False)
class Round:
    """A name from one flush to the next."""

    name: str
    length: int
    options: dict
    calls: list[int]
    """By each rank in all, once the program is complete."""
    function: str
    pairs: list[set[int]]
    """Of an exchange."""


@dataclass
class Step:
    action: str
    rounds: list[Round] = field(default_factory=list)
    argument: object = None


@dataclass
class Program:
    steps: list[list[Step]]
    """For each rank."""
    table_staleness: int
    table_steps: list[int]
    """By each rank in all."""


class _Writer:
    def __init__(self, seed, size):
        self.rng = random.Random(seed)
        self.size = size
        self.program = Program([[] for _ in range(size)], self.rng.choice([0, 2]), [0] * size)
        self.open = {}
        self.living = list(range(size))
        self.may_end = self.rng.random() < 0.5

    def write(self):
        for _ in range(self.rng.randint(2, 5)):
            for _ in range(self.rng.randint(0, 4)):
                self.maybe_end(self.living)
                self.step_together()
            self.finish_epoch()
        return self.program

    def add(self, ranks, action, rounds=(), argument=None):
        for rank in ranks:
            self.program.steps[rank].append(Step(action, list(rounds), argument))

    def maybe_end(self, among):
        if self.may_end and len(among) > 1 and self.rng.random() < 0.06:
            rank = self.rng.choice(among)
            for round in self.open.values():
                plain = (
                    round.function == "weak_allreduce" and round.options["delivery"] != "delayed"
                )
                if plain and round.calls[rank] and self.rng.random() < 0.5:
                    self.add([rank], "abandon", [round])
                    round.calls[rank] += 1
            self.living = [other for other in self.living if other != rank]
            return [other for other in among if other != rank]
        return among

    def pick(self, count, barred=()):
        """Rounds of different names. No name is new once a rank has ended: that would be E112."""
        rng = self.rng
        names = self.open if len(self.living) < self.size else "abcdef"
        names = [name for name in names if name not in barred]
        picked = rng.sample(names, min(count, len(names)))
        for name in picked:
            self.open.setdefault(name, self.new_round(name))
        return [self.open[name] for name in picked]

    def new_round(self, name):
        rng = self.rng
        options = {
            "staleness": rng.choice([0, 0, 1, 3]),
            "delivery": rng.choice(["latest", "once", "delayed"]),
            "algorithm": rng.choice(ALGORITHMS),
        }
        length = rng.choice([1, 1, 7, 300, 40_000])
        function = rng.choice(CALLS)
        if function != "weak_allreduce":
            options = {} if function == "reduce_scatter" else {"staleness": options["staleness"]}
        pairs = [set(rng.choices(range(self.size), k=2)) for _ in range(self.size + 1)]
        return Round(name, length, options, [0] * self.size, function, pairs)

    def end_round(self, old):
        self.open[old.name] = replace(old, calls=[0] * self.size)

    def call(self, ranks, barred=()):
        how = self.rng.choice(["call", "call", "start", "threads"])
        rounds = self.pick(1 if how == "call" else 3, barred)
        for _ in range(self.rng.randint(1, 3)):
            for rank in ranks:
                self.add([rank], how, self.rng.sample(rounds, len(rounds)))
                for round in rounds:
                    round.calls[rank] += 1

    def release(self, ranks):
        rounds = [self.open.pop(self.rng.choice(sorted(self.open)))] if self.open else []
        self.add(ranks, "release", rounds)
        return rounds

    def step_together(self):
        rng, ranks = self.rng, self.living
        action = rng.choice(["call", "call", "uneven", "release", "broadcast", "barrier", "table"])
        if action == "call":
            self.call(ranks)
        elif action == "release":
            self.release(ranks)
        elif action == "uneven":
            for round in self.pick(1):
                caller = rng.choice(ranks)
                for rank in ranks:
                    for _ in range(rng.randint(rank == caller, 4)):
                        self.add([rank], "call", [round])
                        round.calls[rank] += 1
                self.add(ranks, "flush", [round])
                self.end_round(round)
        elif action == "table":
            self.add(ranks, action, argument=rng.random() < 0.3)
            for rank in ranks:
                self.program.table_steps[rank] += 1
        else:
            self.add(ranks, action, argument=(rng.choice(ranks), rng.choice([3, 3, 100_000])))

    def finish_epoch(self):
        rng, going = self.rng, self.living
        missed_releases = {}  # by the ranks that have left for flush_all
        missed_briefs = {}
        for _ in range(rng.randint(0, 4)):
            going = self.maybe_end(going)
            if len(going) > 1 and rng.random() < 0.3:
                missed_releases[rng.choice(going)] = []
                going = [rank for rank in going if rank not in missed_releases]
            if (choice := rng.random()) < 0.2:
                released = self.release(going)
                for missed in missed_releases.values():
                    missed += released
            elif choice < 0.35 and self.open and len(self.living) == self.size:
                # The ranks that have left never hear of it from their program.
                brief = self.new_round("brief")
                for rank in going:
                    brief.calls[rank] = 1
                self.add(going, "call", [brief])
                self.add(going, "release", [brief])
                missed_briefs |= {rank: [brief] for rank in missed_releases}
            else:
                self.call(going, {r.name for missed in missed_releases.values() for r in missed})

        rounds = list(self.open.values())
        one_by_one = [rank for rank in going if rounds and rng.random() < 0.35]
        for rank in [*missed_releases, *(rank for rank in going if rank not in one_by_one)]:
            missed = missed_releases.get(rank, [])
            self.add([rank], "flush_all", rounds + missed + missed_briefs.get(rank, []))
            self.add([rank], "release", missed)
        for round in rng.sample(rounds, len(rounds)):
            self.add(one_by_one, "flush", [round])
            self.end_round(round)
            one_by_one = self.maybe_end(one_by_one)


def write_program(seed, size):
    return _Writer(seed, size).write()
