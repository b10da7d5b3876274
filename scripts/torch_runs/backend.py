"""Time in communication for a 100 MiB model under DDP: the backend "ssp" against Gloo."""

import statistics
import time

import torch
import torch.distributed as dist
from common import comm, say
from torch import nn

import ssp_coll.torch  # noqa: F401

ROUNDS, LAYERS, WIDTH = 15, 25, 1024

groups = {"gloo": dist.group.WORLD, "ssp": dist.new_group(backend="ssp")}
buckets = torch.ones(LAYERS * WIDTH * WIDTH).chunk(4)  # DDP's are 25 MiB


def make_ddp(group):
    layers = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS))
    return nn.parallel.DistributedDataParallel(nn.Sequential(*layers), process_group=group)


def send_nothing(_, bucket):
    done = torch.futures.Future()
    done.set_result(bucket.buffer())
    return done


def step(model):
    model.zero_grad(set_to_none=False)
    model(torch.randn(2, WIDTH)).square().mean().backward()


def reduce_buckets(group):
    for work in [dist.all_reduce(each, group=group, async_op=True) for each in buckets]:
        work.wait()


def milliseconds(action, argument):
    comm.barrier()
    began = time.perf_counter()
    action(argument)
    comm.barrier()
    return 1000 * (time.perf_counter() - began)


def report(what, gloo, ssp):
    ratio = statistics.median(ours / theirs for ours, theirs in zip(ssp, gloo, strict=True))
    say(f"{what:42} {statistics.median(gloo):8.1f} {statistics.median(ssp):8.1f} {ratio:8.2f}")


models = [make_ddp(group) for group in (*groups.values(), None)]
models[-1].register_comm_hook(None, send_nothing)
runs = [*((reduce_buckets, group) for group in groups.values()), *((step, m) for m in models)]
rounds = [[milliseconds(*run) for run in runs] for _ in range(3 + ROUNDS)][3:]
gloo, ssp, gloo_step, ssp_step, bare_step = torch.tensor(rounds).T
say(f"# medians of {ROUNDS} interleaved rounds, in ms\n{'':42} {'gloo':>8} {'ssp':>8} {'ratio':>8}")
report("allreduce of the gradients alone", gloo.tolist(), ssp.tolist())
report("forward and backward", gloo_step.tolist(), ssp_step.tolist())
extra = ((each - bare_step).tolist() for each in (gloo_step, ssp_step))
report("the same, beyond a DDP that sends nothing", *extra)
