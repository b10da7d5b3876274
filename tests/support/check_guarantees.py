"""Checks the guarantees in whatever job it is started in, of up to 8 ranks.

    ssp-run -n 4 --transport tcp tests/support/check_guarantees.py --algorithms ring --staleness 0,3

A rank that sees a guarantee broken exits on an AssertionError. Rank 0 prints a line for each check
that passed, and then "guarantees hold on N ranks over TRANSPORT".
"""

import argparse
import pkgutil
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import ssp_coll
from support import guarantees
from support.streams import Trial


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for flag, kind, default in (
        ("--checks", str, list(guarantees.CHECKS)),
        ("--algorithms", str, guarantees.ALGORITHMS),
        ("--staleness", int, guarantees.STALENESSES),
        ("--deliveries", str, guarantees.DELIVERIES),
        ("--lengths", int, [37]),
    ):
        parser.add_argument(
            flag,
            type=lambda text, kind=kind: [kind(item) for item in text.split(",")],
            default=default,
            help="default: " + ",".join(map(str, default)),
        )
    parser.add_argument("--calls", type=int, default=12, help="in a round, beyond the staleness")
    parser.add_argument("--small-rings", action="store_true", help="stream short arrays too")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--arrays",
        default="support.streams:HostArrays",
        metavar="MODULE:CLASS",
        help="the kind of array to pass; it is made before init()",
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.checks) - set(guarantees.CHECKS):
        parser.error(f"no such check: {', '.join(sorted(unknown))}")
    return arguments


def main():
    given = parse_arguments()
    cases = guarantees.cross(given.algorithms, given.staleness, given.deliveries, given.lengths)
    arrays = pkgutil.resolve_name(given.arrays)()
    comm = ssp_coll.init()
    if given.small_rings:
        guarantees.small_rings().start()
    trial = Trial(comm, arrays, given.seed, given.calls)
    for name, check in guarantees.CHECKS.items():
        if name in given.checks:
            began = time.monotonic()
            check(trial, cases)
            if comm.rank == 0:
                print(f"{name}: {len(cases)} cases, {time.monotonic() - began:.1f} s", flush=True)
    comm.close()
    if comm.rank == 0:
        print(f"guarantees hold on {comm.size} ranks over {comm.transport}")


if __name__ == "__main__":
    main()
