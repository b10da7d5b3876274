"""WeakOptimizer in a job that loses its rank 0, and takes in a replacement."""

import sys
from contextlib import closing

import pytest

from launch.jobs import Jobs, finish

pytest.importorskip("torch")

# One process forks the ranks and the replacement, since importing torch is slow.
PROGRAM = """
    import multiprocessing, warnings, torch
    from ssp_coll.torch import WeakOptimizer, _bucket

    def train(rank, seed):
        os.environ.update(SSP_RANK=str(rank))
        warnings.simplefilter("ignore", ssp_coll.RankLostWarning)
        comm = ssp_coll.init()
        torch.manual_seed(seed)
        layers = [torch.nn.Linear(4, 4) for _ in range(3)]
        model = torch.nn.Sequential(*layers, torch.nn.BatchNorm1d(4))
        model[0].requires_grad_(False)
        sgd = torch.optim.SGD(model.parameters(), 1.0)
        optimizer = WeakOptimizer(sgd, staleness=STALENESS, buffers=model)
        first, frozen = optimizer.steps, model[0].weight.sum().item()
        with torch.no_grad():  # As if it loaded a checkpoint.
            model[1].weight.fill_(1000.0)
        back = ssp_coll.WeakAllreduce("back", (), "int64", delivery="once", staleness=1000)
        back.catch_up()
        returned = values = None
        while optimizer.steps < (returned or 10**6) + 20:
            if optimizer.steps == 15 and seed == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            for parameter in model[1:].parameters():
                parameter.grad = torch.ones_like(parameter)
            optimizer.step()
            values = values or [optimizer.steps, model[1].weight[0, 0].item()]
            if optimizer.steps == 10:
                optimizer.flush()
            if back(int(comm.rejoined)) and not returned:
                returned = optimizer.steps
            time.sleep(0.005)
        optimizer.close()
        state = [value.flatten().tolist() for value in model.state_dict().values()]
        steps = optimizer.steps
        report(rank=rank, first=first, frozen=frozen, values=values, steps=steps, state=state)
        comm.close()

    _bucket._BUCKET_BYTES = 64
    os.environ.update(SSP_WORLD_SIZE="3", SSP_MIN_SIZE="2", SSP_SOCKET_IFNAME="lo")
    context = multiprocessing.get_context("fork")

    def start(*arguments):
        process = context.Process(target=train, args=arguments, daemon=True)
        process.start()
        return process

    for STALENESS in (0, 2):
        os.environ["SSP_JOB_DIR"] = f"job-{STALENESS}"
        victim, *others = (start(rank, rank) for rank in range(3))
        victim.join()
        for process in (start(0, 99), *others):
            process.join()
"""


def test_a_replacement_gets_the_parameters_and_the_step_and_ends_level(tmp_path):
    with closing(Jobs(tmp_path)) as jobs:
        process = jobs.start([sys.executable, jobs.script(PROGRAM)], {"OMP_NUM_THREADS": "1"})
        result = finish(process, patience=150)
    assert len(result.reports) == 6 and not result.err, result
    for staleness, reports in ((0, result.reports[:3]), (2, result.reports[3:])):
        new, *old = sorted(reports, key=lambda report: report["rank"])
        assert new["first"] >= 15 and [each["first"] for each in old] == [0, 0]
        assert all((new["frozen"], new["state"]) == (r["frozen"], r["state"]) for r in old)
        # Every step takes 1 from the weights, whether three ranks average it or two.
        step, weight = new["values"]
        assert weight == pytest.approx(1000 - step, abs=2 * staleness + 1.5)
        assert new["state"][2][0] == pytest.approx(1000 - old[0]["steps"], abs=3 * staleness + 3)
