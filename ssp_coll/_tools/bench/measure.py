"""Times the contenders at one size, in turns, so that each sees the same machine."""

from __future__ import annotations

import gc
import statistics
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from ssp_coll._tools.bench.config import Config
from ssp_coll._tools.bench.contenders import Contender
from ssp_coll._tools.bench.schedule import ideal_seconds
from ssp_coll._tools.bench.values import Values
from ssp_coll._tools.bench.world import World
from ssp_coll.experiments import Straggler

_TURN_SECONDS = 0.02
_CROWDED_TURN_SECONDS = 0.1  # Many time slices of the scheduler.
_PACED_CALLS = 200
_LEAST_STALE_CALLS = 16
_IDLE_SECONDS = 1.0


@dataclass
class _Log:
    """What one rank saw of one contender. The lists have an entry for each round."""

    wrong: int = 0
    seconds: list[float] = field(default_factory=list)
    sleeps: list[list[float]] = field(default_factory=list)
    counters: Counter[str] = field(default_factory=Counter)


def measure(world: World, config: Config, contenders: dict[str, Contender]) -> dict[str, Any]:
    """The result of each contender, the same on every rank."""
    values = Values(config.op, world.size)
    logs = {name: _Log() for name in contenders}
    calls = {}
    for name, contender in contenders.items():
        contender.fill(values, 0)
        if config.check:
            logs[name].wrong = contender.count_wrong(values)
        _turn(world, contender, config.warmup, _Log())
        calls[name] = config.iters or (_PACED_CALLS if config.paced else _fit(world, contender))
        contender.out[...] = 0
    names = list(contenders)
    for round_ in range(config.rounds):
        first = round_ % len(names)  # No contender always follows the same pause.
        for name in names[first:] + names[:first]:
            pace = _pace(world, config, round_, calls[name]) if config.paced else None
            _turn(world, contenders[name], calls[name], logs[name], pace)
    results = {}
    for name, contender in contenders.items():
        if config.check and contender.repeats_result:
            logs[name].wrong += contender.count_wrong_in_result(values, 0)
        ranks = [_Log(**log) for log in world.gather(vars(logs[name]))]
        results[name] = _combine(config, contender, calls[name], ranks)
    return results


def cpu_shares(world: World, contender: Contender) -> dict[str, float]:
    """The most of a core that a rank uses between calls, and in a call that rank 0 is late for."""

    def share(*, sleep: bool, call: bool) -> float:
        world.comm.barrier()
        contender.align()
        cpu, wall = time.process_time(), time.perf_counter()
        if sleep:
            time.sleep(_IDLE_SECONDS)
        if call:
            contender.run(1)
            contender.drain()
        used = (time.process_time() - cpu) / (time.perf_counter() - wall)
        contender.align()
        return world.largest(used)

    return {
        "idle": share(sleep=True, call=False),
        "waiting": share(sleep=not world.rank, call=True),
    }


def _turn(
    world: World, contender: Contender, calls: int, log: _Log, pace: list[float] | None = None
) -> None:
    # Our barrier sleeps. It holds the ranks until none is left spinning in the previous library.
    world.comm.barrier()
    if pace is None and calls >= 8:
        contender.run(calls // 8)  # Refills caches, and lets the scheduler place the ranks anew.
        contender.drain()
    run, now, sleeps = contender.run, time.perf_counter, []
    gc.disable()
    world.memory.synchronize()
    contender.align()
    before = contender.counters()
    start = now()
    if pace is None:
        run(calls)
    else:
        for seconds in pace:
            fell_asleep = now()
            if seconds:
                time.sleep(seconds)
            sleeps.append(now() - fell_asleep)
            run(1)
    contender.drain()
    log.seconds.append(now() - start)
    log.counters.update({key: n - before.get(key, 0) for key, n in contender.counters().items()})
    contender.align()  # MPI moves a peer's data only while this rank is inside MPI.
    gc.enable()
    log.sleeps.append(sleeps)


def _fit(world: World, contender: Contender) -> int:
    """How many calls fill a turn."""
    wanted = _CROWDED_TURN_SECONDS if world.crowded else _TURN_SECONDS
    # A stale turn ends with a flush, which would be a large part of two calls.
    least = _LEAST_STALE_CALLS if contender.staleness else 2
    calls = 2
    while True:
        log = _Log()
        _turn(world, contender, calls, log)
        seconds = world.largest(log.seconds[0])
        if seconds > wanted / 3:
            return max(least, round(calls * wanted / seconds))
        calls *= 4


def _pace(world: World, config: Config, round_: int, calls: int) -> list[float]:
    """This rank's sleep before each call of a round, the same for every contender."""
    straggler = Straggler.parse(config.straggler or "rotate:0")
    return [
        config.compute_ms / 1000
        + straggler.delay(seed=config.seed, rank=world.rank, size=world.size, clock=clock)
        for clock in range(round_ * calls + 1, (round_ + 1) * calls + 1)
    ]


def _combine(config: Config, contender: Contender, calls: int, ranks: list[_Log]) -> dict[str, Any]:
    rounds = range(config.rounds)
    seconds = [max(rank.seconds[r] for rank in ranks) for r in rounds]
    microseconds = [1e6 * total / calls for total in seconds]
    totals: Counter[str] = Counter()
    for rank in ranks:
        totals.update(rank.counters)
    all_calls = calls * config.rounds * len(ranks)
    result = {
        "time_us": statistics.median(microseconds),
        "rounds_us": microseconds,
        "calls": calls,
        "wrong": sum(rank.wrong for rank in ranks) if config.check else None,
        "per_call": {key: total / all_calls for key, total in totals.items()},
        **contender.facts(),
    }
    if config.paced:
        ideal = [ideal_seconds([k.sleeps[r] for k in ranks], contender.staleness) for r in rounds]
        result["ideal_us"] = 1e6 * statistics.median(ideal) / calls
        result["over_ideal"] = statistics.median(seconds[r] / ideal[r] for r in rounds)
    return result
