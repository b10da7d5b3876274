"""The arena, and the limits of the host."""

import random
import resource
import signal
import threading
from pathlib import Path

import numpy as np
import pytest

from fabric_ranks import arena_status, open_descriptors, run_connected
from rdma import ResourceError, TransportError
from rdma._fabric import memory_headroom

GIB, TIB = 1 << 30, 1 << 40


def alone(body):
    run_connected("shm", 1, lambda me: body(me.fabric))


def test_regions_start_zeroed_never_overlap_and_leave_nothing_behind():
    def body(fabric):
        rng = random.Random(1)
        descriptors = open_descriptors()
        live = {}
        for cycle in range(1000):
            size = rng.choice([0, 1, 4096, 4097, rng.randrange(300_000)])
            array = np.frombuffer(fabric.allocate(size, rng.randint(0, size), []), np.uint8)
            assert not array.any()
            assert size == 0 or array.ctypes.data % resource.getpagesize() == 0
            array[:] = cycle % 255 + 1
            live[cycle] = array
            if len(live) > 10:
                oldest = rng.choice(list(live))
                assert (live.pop(oldest) == oldest % 255 + 1).all()
        del array
        live.clear()
        counters = fabric.counters()
        assert counters["arena.regions"] == counters["arena.committed_bytes"] == 0
        assert arena_status().st_blocks == 0
        assert open_descriptors() == descriptors
        reserved = counters["arena.reserved_bytes"]
        assert reserved < 4_000_000
        fabric.allocate(reserved, 0, [])  # fits only if every gap has merged
        assert fabric.counters()["arena.reserved_bytes"] == reserved

    alone(body)


def test_only_what_is_committed_takes_memory():
    def body(fabric):
        region = fabric.allocate(64 * GIB, 1 << 20, [])
        assert arena_status().st_blocks * 512 == 1 << 20
        region.commit(40 << 20)
        region.commit(1)
        assert arena_status().st_blocks * 512 == 40 << 20
        with pytest.raises(TransportError, match="cannot commit"):
            region.commit(64 * GIB + 1)

    alone(body)


def test_a_region_can_be_dropped_on_another_thread():
    def body(fabric):
        regions = [fabric.allocate(8192, 8192, []) for _ in range(100)]
        thread = threading.Thread(target=regions.clear)
        thread.start()
        thread.join()
        assert arena_status().st_blocks == 0

    alone(body)


def test_more_than_the_host_has_is_refused_before_any_of_it_is_taken():
    def body(fabric):
        too_much = 4 * memory_headroom()[0]
        with pytest.raises(ResourceError, match=r"need .*iB more .* leaves .*iB\. .*smaller"):
            fabric.allocate(too_much, too_much, [])
        assert arena_status().st_blocks == 0
        with pytest.raises(ResourceError):
            fabric.allocate(2**64 - 1, 0, [])
        assert not any(bytes(fabric.allocate(4096, 4096, [])))

    alone(body)


@pytest.mark.parametrize(
    ("limit", "fix"), [(resource.RLIMIT_FSIZE, "ulimit -f"), (resource.RLIMIT_AS, "ulimit -v")]
)
def test_a_process_limit_gives_the_need_the_limit_and_the_fix(limit, fix):
    def body(fabric):
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        # A sanitizer has mapped terabytes already.
        mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        tib = 2 + (mapped // TIB if limit == resource.RLIMIT_AS else 0)
        resource.setrlimit(limit, (tib * TIB, resource.getrlimit(limit)[1]))
        with pytest.raises(ResourceError, match=f"3.0 TiB.*{tib}.0 TiB.*{fix}"):
            fabric.allocate(3 * TIB, 0, [])
        assert fabric.allocate(4096, 4096, []).size == 4096

    alone(body)


V2 = "sys/fs/cgroup"
V1 = "sys/fs/cgroup/memory"


@pytest.mark.parametrize(
    ("groups", "files", "gib_left", "named"),
    [
        ("0::/", {}, 9, "the host's free memory"),
        ("0::/job/step", {f"{V2}/job/step/memory.max": "max"}, 9, "the host's free memory"),
        (
            "0::/job/step",
            {
                f"{V2}/job/step/memory.max": 6 * GIB,
                f"{V2}/job/memory.max": 4 * GIB,
                f"{V2}/job/memory.current": 3 * GIB,
                f"{V2}/job/memory.stat": f"anon 5\ninactive_file {GIB}\nactive_file {GIB}",
            },
            3,
            "job/memory.max",
        ),
        ("0::/", {f"{V2}/memory.max": GIB, f"{V2}/memory.current": 2 * GIB}, 0, "memory.max"),
        (
            "5:cpu:/other\n4:memory:/docker/hidden\n0::/",
            {f"{V1}/memory.limit_in_bytes": 2 * GIB, f"{V1}/memory.usage_in_bytes": GIB},
            1,
            "memory.limit_in_bytes",
        ),
    ],
)
def test_the_tightest_cgroup_sets_the_headroom(tmp_path, groups, files, gib_left, named):
    meminfo = f"MemTotal: {64 << 20} kB\nMemAvailable: {8 << 20} kB\nSwapFree: {1 << 20} kB"
    for name, text in {"proc/meminfo": meminfo, "proc/self/cgroup": groups, **files}.items():
        path = Path(tmp_path, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n")
    left, limit, _ = memory_headroom(str(tmp_path))
    assert left == gib_left * GIB
    assert named in limit


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_gpu_memory_is_refused_without_verbs(transport):
    def body(me):
        region, keys = me.shared_region(4096)
        link = me.fabric.link(me.peer)
        assert link.transport == transport
        with pytest.raises(TransportError, match="no peer is reached over verbs"):
            me.fabric.enroll_device(4096, 4096)
        device_key = keys[me.peer][:16] + b"\xff" * 8 + keys[me.peer][24:]
        with pytest.raises(TransportError, match="only verbs"):
            link.write(region, 0, device_key, 0, 1)

    run_connected(transport, 2, body)
