"""Time against DDP. All modes get the same model, batches and sleeps."""

import statistics
import time

import torch
from common import comm, say
from torch import nn

from ssp_coll.experiments import Straggler
from ssp_coll.torch import WeakOptimizer

STEPS, ROUNDS, WIDTH, BATCH = 100, 3, 128, 32
MODES = {"ddp": None, "s=0": 0, "s=2": 2, "s=8": 8}

teacher = torch.randn(WIDTH, 10, generator=torch.Generator().manual_seed(0))


def loss_on(model, x):
    return nn.functional.cross_entropy(model(x), (x @ teacher).argmax(dim=1))


def train(staleness, straggler, seed):
    """Seconds until every rank has the final model, and that model's loss on fresh data."""
    torch.manual_seed(seed)
    model = trained = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, 10))
    test = torch.randn(2000, WIDTH)
    torch.manual_seed(1000 * (comm.rank + 1) + seed)
    batches = torch.randn(STEPS, BATCH, WIDTH)
    # A rank's own gradients are noisier than their average, which shortens Adam's steps.
    lr = 0.003 * (1 if staleness is None else comm.size**0.5)
    optimizer = torch.optim.Adam(model.parameters(), lr)
    if staleness is None:
        trained = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    else:
        optimizer = WeakOptimizer(optimizer, staleness=staleness)

    comm.barrier()
    began = time.perf_counter()
    for clock, x in enumerate(batches, 1):
        if straggler:
            time.sleep(straggler.delay(seed=seed, rank=comm.rank, size=comm.size, clock=clock))
        optimizer.zero_grad()
        loss_on(trained, x).backward()
        optimizer.step()
    if staleness is not None:
        optimizer.close()
    comm.barrier()
    return time.perf_counter() - began, loss_on(model, test).item()


say(f"# Adam, {STEPS} steps")
say(f"# medians of {ROUNDS} interleaved rounds; lr is DDP's times the square root of the ranks")
say(f"{'straggler':15} {'mode':5} {'seconds':>8} {'range':>13} {'speed-up':>9} {'test loss':>10}")
for straggler in (None, Straggler.parse("random:0.1:20")):
    runs = {mode: [] for mode in MODES}
    for seed in range(ROUNDS):
        for mode, staleness in MODES.items():
            runs[mode].append(train(staleness, straggler, seed))
    baseline = statistics.median(seconds for seconds, _ in runs["ddp"])
    for mode, results in runs.items():
        times, losses = zip(*results, strict=True)
        median, span = statistics.median(times), f"{min(times):.2f}-{max(times):.2f}"
        figures = f"{median:8.2f} {span:>13} {baseline / median:8.2f}x"
        say(f"{straggler or 'none'!s:15} {mode:5} {figures} {statistics.median(losses):10.3f}")
