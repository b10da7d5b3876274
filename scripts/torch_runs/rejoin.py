"""Accuracy of a CNN on scikit-learn's digits when a rank is killed and replaced, and when none is.

ssp-run -n 4 --min-size 3 --restarts 1 scripts/torch_runs/rejoin.py SEED [KILL_STEP]
"""

import os
import signal
import sys
import time

import torch
from digits import digits, make_cnn, percent_right

import ssp_coll
from ssp_coll.torch import WeakOptimizer

STEPS, BATCH, VICTIM = 400, 16, 1
seed, kill_step = int(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else None
(x, y), test = digits()
comm = ssp_coll.init()
torch.manual_seed(seed + 1000 * comm.rejoined)  # A replacement must not get level by luck.
model = make_cnn()
sgd = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
optimizer = WeakOptimizer(sgd, staleness=2, buffers=model)
first_step = optimizer.steps
for step in range(first_step, STEPS):
    if (comm.rank, step, comm.rejoined) == (VICTIM, kill_step, False):
        os.kill(os.getpid(), signal.SIGKILL)
    # The job is so short that it would otherwise be over before a replacement has imported torch.
    while step >= STEPS // 2 and len(comm.alive) < comm.size:
        time.sleep(0.1)
    sgd.param_groups[0]["lr"] = 0.1 * min((step + 1) / 40, 1 - step / STEPS)
    random = torch.Generator().manual_seed((seed * STEPS + step) * comm.size + comm.rank)
    batch = torch.randint(len(x), (BATCH,), generator=random)
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(x[batch]), y[batch]).backward()
    optimizer.step()
optimizer.close()
level = all(torch.equal(p, comm.broadcast(p)) for p in model.state_dict().values())
print(f"from step {first_step}: {percent_right(model, *test):.2f}% right, level: {level}")
