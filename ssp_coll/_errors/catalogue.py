"""Every error code: the source of `ssp-run explain` and of docs/errors.md.

A code keeps its meaning for good. Its first digit gives the category.
"""

from __future__ import annotations

from typing import NamedTuple

CATEGORIES = {"1": "your program", "2": "a peer", "3": "the fabric", "4": "a limit", "5": "our bug"}


class Entry(NamedTuple):
    code: str
    exception: str
    title: str
    cause: str
    fix: str

    @property
    def category(self) -> str:
        return CATEGORIES[self.code[1]]


_ENTRIES = (
    Entry(
        "E101",
        "UsageError",
        "Bad argument",
        "An argument has a type or value that the call does not take. Nothing was sent.",
        "Correct the argument and call again.",
    ),
    Entry(
        "E102",
        "UsageError",
        "Signature changed",
        "A name was used with another shape, dtype, op, staleness, delivery or algorithm than "
        "at its first use on this rank.",
        "Use another name, or call release(name) on every rank first.",
    ),
    Entry(
        "E103",
        "UsageError",
        "Call still unfinished",
        "A name has one unfinished call at a time, and a second one was begun.",
        "Wait for the earlier request, or give each thread its own name.",
    ),
    Entry(
        "E104",
        "UsageError",
        "Use after close",
        "The collective, table or communicator had been closed.",
        "Make a new one, or close it later.",
    ),
    Entry(
        "E105",
        "UsageError",
        "Use in a rank's child",
        "A rank's child, such as a data loader's worker, used its parent's communicator or called "
        "init() in its parent's place.",
        "Call the library only from the rank itself. A spawned worker imports the script again, so "
        "put init() under `if __name__ == '__main__':`.",
    ),
    Entry(
        "E106",
        "UsageError",
        "Unknown name",
        "The name is not in use: this rank, or for a flush every rank, has not called it.",
        "Check the name's spelling.",
    ),
    Entry(
        "E107",
        "UsageError",
        "Bad setting",
        "An environment variable, launcher option or topology file has a value that cannot be "
        "used.",
        "Correct the setting that the message names.",
    ),
    Entry(
        "E108",
        "UsageError",
        "Bad file",
        "A checkpoint or another stored file is missing, damaged, of another shape, or from a "
        "newer release.",
        "Check the path, and the release that wrote the file.",
    ),
    Entry(
        "E109",
        "SspError",
        "Interrupted earlier",
        "A call was interrupted after its contribution had left, so a retry could count it twice.",
        "Release the name on every rank, or restart from a checkpoint.",
    ),
    Entry(
        "E110",
        "MismatchError",
        "Signatures differ",
        "Ranks gave one name different arguments. No data was mixed.",
        "Pass the same values on every rank.",
    ),
    Entry(
        "E111",
        "MismatchError",
        "Not one job",
        "Ranks disagree on the library's version or build, the job's size or a job-wide setting.",
        "Start every rank from one installation, with the same settings and a launcher that "
        "matches its MPI.",
    ),
    Entry(
        "E112",
        "MismatchError",
        "Rank ended without taking part",
        "A rank ended cleanly without ever using a name that others wait on.",
        "Have every rank call the name at least once, or call flush_all() before it ends.",
    ),
    Entry(
        "E120",
        "DeadlockError",
        "Ranks wait on each other",
        "Blocking calls form a cycle that no thread can break.",
        "Make blocking calls in the same order on every rank, or begin them with start().",
    ),
    Entry(
        "E201",
        "PeerLostError",
        "Rank lost",
        "A rank was killed, crashed, exited on an exception or a non-zero status, or cannot be "
        "reached.",
        "Read that rank's output for the first error, then restart the job.",
    ),
    Entry(
        "E202",
        "PeerLostError",
        "Voted out",
        "In a job with min_size, the others went on without this rank, which was stopped, stuck or "
        "cut off for the timeout.",
        "Exit, and start a replacement; if the rank was only slow, raise init(timeout=...).",
    ),
    Entry(
        "E203",
        "PeerLostError",
        "No job to rejoin",
        "A replacement found its job over or out of reach, has another secret, or wants a rank "
        "that is still held.",
        "Give a replacement the lost rank's environment, and each new job an empty SSP_JOB_DIR.",
    ),
    Entry(
        "E204",
        "PeerLostError",
        "A table has lost rows",
        "In a job with min_size, a rank was lost that held the only copy of some rows.",
        "Make the table with replicas=2. Close this one on every rank, make it again, and load a "
        "checkpoint.",
    ),
    Entry(
        "E210",
        "CollectiveTimeout",
        "Rank too slow",
        "A rank that others wait for made no progress within the timeout.",
        "Send it SIGUSR1 or attach a debugger to see where it is; if it is only slow, raise "
        "init(timeout=...).",
    ),
    Entry(
        "E211",
        "CollectiveTimeout",
        "Rank never joined",
        "A rank did not reach init() within the timeout.",
        "Check that every rank started and can reach rank 0's host.",
    ),
    Entry(
        "E301",
        "TransportError",
        "Link failed",
        "A transfer failed, or data stopped arriving between ranks that are both alive.",
        "Run `ssp-run doctor -n N` on the same hosts, and drain the one whose link is down.",
    ),
    Entry(
        "E302",
        "TransportError",
        "Transport unavailable",
        "The transport or GPU path that was asked for cannot serve every pair of ranks.",
        "Run `ssp-run doctor` to see why, or use transport='auto'.",
    ),
    Entry(
        "E303",
        "TransportError",
        "GPU call failed",
        "The CUDA driver reported an error.",
        "Check nvidia-smi and the kernel log on that host.",
    ),
    Entry(
        "E401",
        "ResourceError",
        "Limit reached",
        "Locked memory, shared memory, GPU memory or file descriptors ran short.",
        "Raise the limit that the message names, or use smaller arrays or fewer ranks per host.",
    ),
    Entry(
        "E501",
        "SspError",
        "Internal error",
        "The library broke one of its own rules.",
        "Please report it, with the message and the state that the ranks printed.",
    ),
)

CATALOGUE = {entry.code: entry for entry in _ENTRIES}
