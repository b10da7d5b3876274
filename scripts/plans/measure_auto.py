"""One rank of scripts/measure-auto. Runs under any launcher, so on a cluster too."""

from __future__ import annotations

from statistics import median

from timed import open_collective, seconds_per_call

import ssp_coll
from ssp_coll._plans import ALGORITHMS
from ssp_coll._tools.simulator.report import align, format_bytes

SIZES = (8, 4 << 10, 64 << 10, 512 << 10, 4 << 20)
ROUNDS = 5
SECONDS_A_ROUND = 0.03
FEWEST_CALLS = 6


def time_algorithms(comm: ssp_coll.Communicator, nbytes: int, staleness: int) -> dict[str, float]:
    collectives = {name: open_collective(nbytes, staleness, name) for name in ALGORITHMS}
    calls = {}
    for name, collective in collectives.items():
        for _ in range(2):  # the first pass sets up and touches the memory
            seconds = seconds_per_call(comm, collective, nbytes, [0.0] * FEWEST_CALLS)
        calls[name] = [0.0] * max(FEWEST_CALLS, int(SECONDS_A_ROUND / seconds))
    rounds = [
        {name: seconds_per_call(comm, collectives[name], nbytes, calls[name]) for name in calls}
        for _ in range(ROUNDS)
    ]
    for collective in collectives.values():
        collective.close()
    return {name: median(times[name] for times in rounds) for name in ALGORITHMS}


def choice_of_auto(comm: ssp_coll.Communicator, nbytes: int, staleness: int) -> str:
    collective = open_collective(nbytes, staleness)
    seconds_per_call(comm, collective, nbytes, [0.0])
    choice = collective.stats().algorithm
    collective.close()
    return choice


def main() -> None:
    comm = ssp_coll.init()
    rows = [["size", "s", *ALGORITHMS, "auto picks", "auto / best"]]
    for staleness in (0, 2):
        for nbytes in SIZES:
            times = time_algorithms(comm, nbytes, staleness)
            choice = choice_of_auto(comm, nbytes, staleness)
            cells = [f"{seconds * 1e6:.1f}" for seconds in times.values()]
            loss = times[choice] / min(times.values())
            rows.append([format_bytes(nbytes), str(staleness), *cells, choice, f"{loss:.2f}"])
    if comm.rank == 0:
        print(f"{comm.size} ranks on {comm.transport}: us a call, median of {ROUNDS} rounds")
        print(align(rows))


if __name__ == "__main__":
    main()
