"""How long torchft's survivors take from one committed step to the next when a replica is killed.

python torchft_recovery.py REPLICAS JOIN_TIMEOUT_MS

A quorum waits that long for a replica whose heartbeat has not yet timed out, which takes 5 s.
"""

import logging
import multiprocessing
import os
import signal
import statistics
import sys
import time
from multiprocessing.queues import SimpleQueue

import torch
import torchft
from torchft.coordination import LighthouseServer

_FATAL_STEP, _STEPS, _VICTIM = 20, 60, 3
_FLOATS = 1 << 18


def replica(rank: int, size: int, addresses: SimpleQueue, results: SimpleQueue) -> None:
    logging.disable()
    torch.set_num_threads(1)
    store = torch.distributed.TCPStore("localhost", 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(),
        load_state_dict=lambda _: None,
        state_dict=dict,
        min_replica_size=size - 1,
        rank=0,
        world_size=1,
        store_addr="localhost",
        store_port=store.port,
        lighthouse_addr=addresses.get(),
        replica_id=str(rank),
    )
    x, seconds, began = torch.ones(_FLOATS), [], time.perf_counter()
    full_steps = 0
    while manager.current_step() < _STEPS:
        manager.start_quorum()
        if rank == _VICTIM and full_steps == _FATAL_STEP:
            os.kill(os.getpid(), signal.SIGKILL)
        manager.allreduce(x).wait()
        if manager.should_commit():
            full_steps += manager.num_participants() == size
            ended = time.perf_counter()
            seconds += [ended - began] if full_steps > 1 else []
            began = ended
    results.put((statistics.median(seconds), max(seconds), manager.num_participants()))
    time.sleep(600)  # Its peers may still need it.


def main(size: int, join_ms: int) -> None:
    context = multiprocessing.get_context("fork")
    addresses, results = context.SimpleQueue(), context.SimpleQueue()
    for rank in range(size):
        context.Process(target=replica, args=(rank, size, addresses, results), daemon=True).start()
    lighthouse = LighthouseServer("[::]:0", size - 1, join_timeout_ms=join_ms, quorum_tick_ms=10)
    for _ in range(size):
        addresses.put(lighthouse.address())
    usual, longest, left = map(max, zip(*(results.get() for _ in range(size - 1)), strict=True))
    print(
        f"torchft, join timeout {join_ms} ms: a step takes {1000 * usual:.0f} ms, and "
        f"the longest {1000 * longest:.0f} ms; {left} of {size} replicas are left"
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
