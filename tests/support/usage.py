"""What a process holds."""

import contextlib
import mmap
from pathlib import Path


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def descriptor_count():
    return len(list(Path("/proc/self/fd").iterdir()))


def connections(pid):
    """The (local port, remote port) of each established IPv4 TCP connection of a process."""
    links = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            links.add(str(descriptor.readlink()))
    rows = [line.split() for line in Path(f"/proc/{pid}/net/tcp").read_text().splitlines()[1:]]
    return {
        (int(row[1][-4:], 16), int(row[2][-4:], 16))
        for row in rows
        if row[3] == "01" and f"socket:[{row[9]}]" in links
    }


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] not in "ZX"
    except (FileNotFoundError, ProcessLookupError):
        return False
