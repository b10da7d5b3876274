"""A sample of what scripts/random-programs runs."""

import pytest

from support.programs import write_program
from support.ranks import Job
from support.run_programs import run_program


def run_seeds(rank, seeds, transport):
    for seed in seeds:
        run_program(seed, transport=transport, timeout=60)


@pytest.mark.parametrize(
    ("size", "transport", "seeds"),
    [
        (3, "shm", range(40)),
        (4, "tcp", range(60, 80)),
        (2, "shm", range(90, 110)),
        (12, "shm", range(120, 128)),
    ],
)
def test_random_programs_keep_the_guarantees(size, transport, seeds):
    with Job(size, join=False) as job:
        job.run(run_seeds, seeds, transport)


def test_the_programs_mix_every_action_with_early_ends():
    programs = [write_program(seed, 3).steps for seed in range(60)]
    actions = {step.action for ranks in programs for steps in ranks for step in steps}
    expected = "call start threads flush flush_all release barrier broadcast table abandon"
    assert actions == set(expected.split())
    assert any(min(map(len, ranks)) < max(map(len, ranks)) / 3 for ranks in programs)
