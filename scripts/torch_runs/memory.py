"""How much a rank's proportional set grows when it trains a 100 MiB model with AdamW."""

import re
import sys
import time
from pathlib import Path

import torch
from common import comm, say
from torch import nn

import ssp_coll
from ssp_coll.torch import WeakOptimizer


def mean_over_ranks(field):
    comm.barrier()
    kib = re.search(rf"{field}:\s*(\d+)", Path("/proc/self/smaps_rollup").read_text())[1]
    return ssp_coll.weak_allreduce(int(kib) / 1024, "memory", op="mean")


def train(mode, layers, width):
    model = nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(layers)))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    if mode == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        optimizer = WeakOptimizer(optimizer, staleness=int(mode))
    for _ in range(8):
        optimizer.zero_grad()
        model(torch.randn(2, width)).square().mean().backward()
        optimizer.step()
    return model, optimizer


kept = [train(sys.argv[1], 1, 8)]  # loads the code that training needs
before = {field: mean_over_ranks(field) for field in ("Pss", "Pss_Shmem")}
kept.append(train(sys.argv[1], 25, 1024))
time.sleep(1)
total, shared = (mean_over_ranks(field) - first for field, first in before.items())
say(f"{sys.argv[1]}: grows by {total:.0f} MiB after 8 steps, {shared:.0f} of it in shared memory")
