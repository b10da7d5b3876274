"""A rank that ends cleanly, at whatever point, causes no wrong value and no failure."""

import contextlib
import signal
import subprocess
import sys

import numpy as np
import pytest

import ssp_coll
from support.ranks import Job


def broadcast_until_the_root_ends(rank, seconds):
    x = np.ones(1 << 22, np.float32)
    signal.signal(signal.SIGALRM, lambda *_: sys.exit(0))
    with contextlib.suppress(SystemExit), ssp_coll.init(timeout=60) as comm:
        comm.broadcast(x)
        if rank == 0:
            signal.setitimer(signal.ITIMER_REAL, seconds)
        with pytest.raises(ssp_coll.MismatchError, match="Rank 0 ended") as caught:
            while True:
                assert comm.broadcast(x if rank == 0 else None).all()
        return caught.value.message


def test_a_broadcast_whose_root_ends_gives_its_data_or_an_error():
    with Job(3, join=False) as job:
        for attempt in range(100):
            messages = job.run(broadcast_until_the_root_ends, 0.02 + attempt / 500)
            if "in the middle" in messages[1]:
                return
    pytest.fail("the root never ended between two pieces")


DAEMONS = """
import sys, threading, time
import numpy as np, ssp_coll

def work(call):
    try:
        while True:
            call()
    except ssp_coll.UsageError:
        pass

class Slow:
    def __del__(self, sleep=time.sleep):
        sleep(0.3)  # Threads can then ask for the GIL while the interpreter is being torn down.

ssp_coll.init()
reduce, x = ssp_coll.WeakAllreduce("x", 1 << 20, "f4"), np.ones(1 << 20, "f4")
calls = [lambda: reduce(x), lambda: ssp_coll.weak_allreduce(x[::2], "strided")]
for call in calls:
    call()
    threading.Thread(target=work, args=[call], daemon=True).start()
threading.Thread(target=work, args=[reduce.stats], daemon=True).start()
sys.slow = Slow()
time.sleep(0.1)
"""


def test_daemon_threads_in_calls_at_exit_cause_no_abort_and_no_warning():
    for _ in range(3):
        done = subprocess.run([sys.executable, "-c", DAEMONS], capture_output=True, timeout=60)
        assert (done.returncode, done.stderr) == (0, b"")
