"""ssp-run sets what torch.distributed.init_process_group reads."""

import os
import subprocess
import sys

import pytest

from ssp_coll._launchers import run_rank
from support.ssp_run import ssp_run

SHOW = """
import os, socket
names = "RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"
print(*map(os.getenv, names))
"""
SERVE = """
if os.environ["RANK"] == "0":
    socket.create_server(("127.0.0.1", int(os.environ["MASTER_PORT"]))).close()
"""


def places(tmp_path, program, *flags, **variables):
    (tmp_path / "show.py").write_text(program)
    done = ssp_run("-n", 2, *flags, tmp_path / "show.py", env=os.environ | variables)
    return [line.split()[1:] for line in sorted(done.stdout.splitlines())]


@pytest.mark.parametrize("launcher", ["local", "mpiexec"])
def test_ranks_get_one_port_that_rank_0_can_serve_and_not_an_outer_jobs(tmp_path, launcher):
    outer = {"WORLD_SIZE": "5", "MASTER_ADDR": "localhost", "MASTER_PORT": "1"}
    first, second = places(tmp_path, SHOW + SERVE, "--launcher", launcher, **outer)
    assert first[:4] == ["0", "0", "2", "127.0.0.1"]
    assert second == ["1", "1", *first[2:]]
    assert first[4] != "1"


def test_the_users_address_stands(tmp_path):
    first, _ = places(tmp_path, SHOW, MASTER_ADDR="localhost", MASTER_PORT="1")
    assert first[3:] == ["localhost", "1"]


@pytest.mark.parametrize(("nodes", "host"), [("a[08-11,20],b1", "a08"), ("r[1,2]n[3-4]", "r1n3")])
def test_under_srun_rank_0_is_on_the_steps_first_node(nodes, host):
    step = {"SLURM_STEP_NODELIST": nodes, "SLURM_PROCID": "5", "SLURM_LOCALID": "1"}
    command = [sys.executable, run_rank.__file__, "-c", SHOW]
    shown = subprocess.check_output(command, env=step | {"SSP_RUN_TORCH": " 7 8"}, text=True)
    assert shown.split() == ["5", "1", "8", host, "7"]


def test_a_ranks_child_can_still_run_alone(tmp_path):
    child = "import ssp_coll; print(ssp_coll.init().size)"
    program = "import os, subprocess, sys; del os.environ['SSP_RUN_LOG']\n"
    program += f"subprocess.run([sys.executable, '-c', {child!r}], check=True)"
    assert places(tmp_path, program) == [["1"], ["1"]]
