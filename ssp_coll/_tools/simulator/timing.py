"""Simulated time: what one call of a plan takes, and how iterations with stragglers unfold."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ssp_coll._plans.streaming import TREES
from ssp_coll._tools.simulator.links import worst_link
from ssp_coll._tools.simulator.traffic import Traffic

_PIECE_BYTES = 128 << 10  # values cross a verbs link in pieces of about this size


@dataclass(frozen=True)
class Machine:
    """Seconds, and bytes a second."""

    latency: float  # of one hop
    bandwidth: float  # of one direction of one link
    fold_bandwidth: float  # operands that one core reduces or copies
    message: float = 0.2e-6  # a core's time to send one message
    wakeup: float = 30e-6  # of the thread that forwards at staleness > 0
    spare_core: bool = True  # on which that thread moves a wave while the rank computes


class CallCost(NamedTuple):
    """Seconds."""

    busy: float  # that a call takes when it need not wait
    transit: float  # from the last rank's call until everyone can use it
    period: float  # between two values on the busiest link; newer ones merge meanwhile
    background: float = 0.0  # work that the next call must finish, unless computing has hidden it


class Prediction(NamedTuple):
    """Means over iterations. The collective's is a mean over ranks too."""

    iteration_seconds: float
    collective_seconds: float


def call_cost(traffic: Traffic, itemsize: int, machine: Machine) -> CallCost:
    wire = worst_link(traffic, traffic.rank_map).elements * itemsize / machine.bandwidth
    folding = traffic.elements_folded * (itemsize / machine.fold_bandwidth)
    work = float(np.max(folding + traffic.messages * machine.message))
    hops = traffic.steps * machine.latency
    pieces = max(1.0, traffic.count * itemsize / _PIECE_BYTES)

    def overlapped(folding: float) -> float:
        return max(wire, folding) + min(wire, folding) / pieces

    if not traffic.stale:
        return CallCost(0.0, hops + overlapped(work), 0.0)
    hops += max(0, traffic.steps - 1) * machine.wakeup
    if traffic.algorithm not in TREES:
        return CallCost(work, hops + wire, wire)
    # A wave begins once its call has taken x, and ends before the next begins.
    in_wave = float(traffic.elements_folded_in_wave.max()) * itemsize / machine.fold_bandwidth
    wave = hops + overlapped(in_wave)
    if machine.spare_core:
        return CallCost(work, work + wave, wave, in_wave)
    return CallCost(work + in_wave, work + wave, wave)


def simulate(
    costs: Mapping[int, CallCost], compute: Iterable[Sequence[float]], size: int
) -> dict[int, Prediction]:
    """Runs one job for each staleness in `costs`, all on the same compute times.

    `compute` gives, for each iteration, the seconds that each rank works before its call.
    """
    jobs = {staleness: _Job(staleness, cost, size) for staleness, cost in costs.items()}
    for seconds in map(np.array, compute):
        for job in jobs.values():
            job.iterate(seconds)
    return {staleness: job.prediction() for staleness, job in jobs.items()}


class _Arrival(NamedTuple):
    """When one clock has arrived from all peers: earlier at the rank that made it last."""

    everywhere: float
    last_rank: int
    at_last_rank: float


class _Job:
    def __init__(self, staleness: int, cost: CallCost, size: int) -> None:
        self._staleness = staleness
        self._cost = cost
        self._now: NDArray[np.float64] = np.zeros(size)
        self._arrivals: list[_Arrival] = []
        self._departure = -np.inf
        self._in_collective = 0.0

    def iterate(self, compute: NDArray[np.float64]) -> None:
        called = self._now + compute
        self._arrivals.append(self._send(called))
        needed = self._arrivals[max(0, len(self._arrivals) - 1 - self._staleness)]
        ready = np.full_like(called, needed.everywhere)
        ready[needed.last_rank] = needed.at_last_rank
        free = self._now + self._cost.background
        self._now = np.maximum(np.maximum(called, free), ready) + self._cost.busy
        self._in_collective += float(np.mean(self._now - called))

    def prediction(self) -> Prediction:
        iterations = len(self._arrivals)
        return Prediction(float(self._now.max()) / iterations, self._in_collective / iterations)

    def _send(self, called: NDArray[np.float64]) -> _Arrival:
        last_rank = int(called.argmax())
        if called[last_rank] > self._departure:  # else it merges into a value that still waits
            self._departure = max(called[last_rank], self._departure + self._cost.period)
        everywhere = self._departure + self._cost.transit
        if not self._staleness:
            return _Arrival(everywhere, last_rank, everywhere)
        lead = called[last_rank] - np.delete(called, last_rank).max(initial=0.0)
        return _Arrival(everywhere, last_rank, everywhere - lead)
