"""Solvers that stop with `converged`: once, together, and near their tolerance."""

import itertools
import re
from pathlib import Path

import numpy as np
import pytest

import ssp_coll
from support.ranks import Job
from support.ssp_run import ssp_run

EXAMPLES = Path(__file__).parents[2] / "examples"


def block_jacobi(comm, staleness):
    """A rank solves its block exactly, so its residual is 0 whenever it reads a halo twice."""
    n, name = 40, f"at {staleness}"
    a, b = 2 * np.eye(n) - np.eye(n, k=1) - np.eye(n, k=-1), np.ones(n)
    rows = np.array_split(np.arange(n), comm.size)[comm.rank]
    inverse, x = np.linalg.inv(a[np.ix_(rows, rows)]), np.zeros(n)
    for step in itertools.count():
        residual = b[rows] - a[rows] @ x
        x = ssp_coll.weak_allgather(x[rows] + inverse @ residual, name, staleness=staleness).ravel()
        norm = np.linalg.norm(residual)
        if ssp_coll.converged(norm, f"stop {name}", tolerance=1e-8, staleness=staleness):
            return step, np.linalg.norm(b - a @ ssp_coll.flush(name).ravel())


@pytest.mark.parametrize("latency_ms", ["0", "0.3"])
def test_block_jacobi_stops_once_near_the_tolerance(monkeypatch, latency_ms):
    monkeypatch.setenv("SSP_LATENCY_MS", latency_ms)
    with Job(2) as job:
        for staleness in 2, 8:
            first, second = job.run(block_jacobi, staleness)
            print(staleness, first)
            assert first == second
            assert first[1] < 1e-7


def figures(output):
    return {name: float(value) for name, value in re.findall(r"([a-z]+) (\S+)", output)}


def test_poisson_on_a_grid_of_uneven_tiles():
    found = figures(
        ssp_run("-n", 4, EXAMPLES / "poisson.py", "--points", 15, "--staleness", 8).stdout
    )
    assert found["residual"] < 2e-4
    assert found["error"] < 4e-3  # The mesh's own is (πh)² / 12.


@pytest.mark.cluster
def test_poisson_takes_the_same_steps_on_mpi():
    program = "-n", 2, "--launcher", "mpiexec", EXAMPLES / "poisson.py", "--points", 15
    ours, theirs = (figures(ssp_run(*program, flag).stdout) for flag in ("--staleness=0", "--mpi"))
    assert ours | {"seconds": 0} == theirs | {"seconds": 0}


def test_pagerank_finds_a_distribution():
    found = figures(ssp_run("-n", 2, EXAMPLES / "pagerank.py", "--pages", 500).stdout)
    assert found["residual"] < 1e-9
    assert found["total"] == pytest.approx(1)
