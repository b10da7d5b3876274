"""The last rank sleeps twice as long in each step as the others, and gets half as many batches."""

import statistics
import time

import torch
from common import comm, say
from digits import digits, make_cnn, percent_right
from torch import nn

from ssp_coll.torch import WeakOptimizer

STEPS, STEP_SECONDS, BATCH, SEEDS = 200, 0.02, 16, 5
MODES = {"every step": {}, "local_seconds": {"local_seconds": 4 * STEP_SECONDS}}
(train_x, train_y), test = digits()
slowness = 2 if comm.rank == comm.size - 1 else 1


def train(options, seed):
    """Seconds until every rank has the final model, and its test accuracy."""
    torch.manual_seed(seed * comm.size + comm.rank)
    model = make_cnn()
    batches = torch.randint(len(train_x), (STEPS // slowness, BATCH))
    plain = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    schedule = torch.optim.lr_scheduler.OneCycleLR(plain, 0.1, len(batches), cycle_momentum=False)
    optimizer = WeakOptimizer(plain, staleness=2, buffers=model, **options)
    comm.barrier()
    began = time.perf_counter()
    for batch in batches:
        computed = time.perf_counter() + slowness * STEP_SECONDS
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(train_x[batch]), train_y[batch]).backward()
        time.sleep(max(computed - time.perf_counter(), 0))
        optimizer.step()
        schedule.step()
    optimizer.close()
    return time.perf_counter() - began, percent_right(model, *test)


ideal = STEPS * STEP_SECONDS
say(f"# the CNN at staleness 2, {SEEDS} interleaved seeds; the ideal time is {ideal:.1f} s")
runs = [{mode: train(options, seed) for mode, options in MODES.items()} for seed in range(SEEDS)]
for mode in MODES:
    times, scores = zip(*(run[mode] for run in runs), strict=True)
    seconds, accuracy = statistics.median(times), statistics.mean(scores)
    say(f"{mode:14} {seconds:.2f} s, {seconds / ideal - 1:.1%} over; accuracy {accuracy:.1f}%")
