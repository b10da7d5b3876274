"""The time of a flush, by the number of tensors."""

import statistics
import time

import torch
from common import comm, say

from ssp_coll.torch import WeakOptimizer

say("tensors  staleness  seconds, the median of 3")
for count in (1, 200):
    for staleness in (0, 2):
        weights = [torch.zeros(1000, requires_grad=True) for _ in range(count)]
        optimizer = WeakOptimizer(torch.optim.SGD(weights, 1), staleness=staleness)
        times = []
        for _ in range(3):
            optimizer.step()
            comm.barrier()
            began = time.perf_counter()
            optimizer.flush()
            times.append(time.perf_counter() - began)
        optimizer.close()
        say(f"{count:7} {staleness:10} {statistics.median(times):8.2f}")
