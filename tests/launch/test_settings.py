import re
from pathlib import Path

import pytest

from rdma.verbs_options import VerbsOptions
from ssp_coll import UsageError
from ssp_coll._bootstrap import origin
from ssp_coll._common.settings import VARIABLES, Settings, load_settings


def test_unset_and_empty_variables_give_the_defaults():
    assert load_settings(dict.fromkeys(VARIABLES, "")) == Settings()


def test_every_variable_is_read():
    text = """TRANSPORT=tcp TIMEOUT=1.5 SOCKET_IFNAME=ib0 TOPOLOGY=/t.toml TRACE=out LATENCY_MS=2
        GPUDIRECT=off IB_DEVICE=a,b IB_PORT=2 IB_GID_INDEX=0 IB_SL=3 IB_TRAFFIC_CLASS=106 IB_QPS=4
        IB_INLINE=0 IB_SIGNAL_EVERY=5 IB_POLL_BATCH=6 NUMA_BIND=0 LOG=INFO
        IB_HCA=^c:1 IB_PKEY=0x8001 IB_RELAXED_ORDERING=0 MIN_SIZE=3"""
    environ = dict(f"SSP_{pair}".split("=") for pair in text.split())
    assert set(environ) == set(VARIABLES)
    verbs = VerbsOptions(("a", "b"), 2, 0, 3, 106, 4, False, 5, 6, False, "^c:1", 0x8001, False)
    assert load_settings(environ) == Settings(
        "tcp", 1.5, 3, "ib0", Path("/t.toml"), Path.cwd() / "out", 2.0, "off", verbs, "info"
    )


@pytest.mark.parametrize(
    "setting",
    """TRANSPORT=udp TIMEOUT=0 TIMEOUT=nan TIMEOUT=5s LATENCY_MS=-1 GPUDIRECT=1 IB_DEVICE=a,,b
    IB_PORT=x IB_SL=16 IB_INLINE=yes MIN_SIZE=0""".split(),  # noqa: SIM905
)
def test_a_bad_value_is_refused_by_name(setting):
    name, value = f"SSP_{setting}".split("=")
    with pytest.raises(UsageError, match=re.escape(f"[E107] {name}={value!r}")):
        load_settings({name: value})


PLACE = {"SSP_RANK": "1", "SSP_WORLD_SIZE": "2"}
STEP = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_PROCID": "1", "SLURM_NTASKS": "4"}
TORCH = {"RANK": "5", "WORLD_SIZE": "8", "MASTER_ADDR": "localhost", "MASTER_PORT": "29500"}


@pytest.mark.parametrize(
    ("environ", "complaint"),
    [
        ({"SSP_RANK": "0"}, "SSP_WORLD_SIZE must be a whole number"),
        (PLACE | {"SSP_RANK": "-1"}, "SSP_RANK must be a whole number"),
        (PLACE | {"SSP_RANK": "2"}, "is not below"),
        (PLACE, "nothing says where the ranks meet"),
        (PLACE | {"SSP_RENDEZVOUS": "localhost"}, "is not an address"),
        (PLACE | {"SSP_RENDEZVOUS": "::1:80"}, "is not an address"),
        (PLACE | {"SSP_RENDEZVOUS": "localhost:70000"}, "is not an address"),
        (PLACE | {"SSP_RENDEZVOUS": "localhost:1", "SSP_SECRET": "short"}, "at least 16"),
        ({"RANK": "1", "WORLD_SIZE": "4", "MASTER_ADDR": "localhost"}, "WORLD_SIZE is 4, but"),
        (STEP | {"RANK": "1", "WORLD_SIZE": "8"}, "WORLD_SIZE is 8, but"),
    ],
)
def test_an_incomplete_job_never_runs_as_lone_ranks(environ, complaint):
    with pytest.raises(UsageError, match=complaint):
        origin.find(environ).rendezvous(0, 1.0)


@pytest.mark.parametrize(
    ("environ", "place"),
    [
        (STEP | TORCH, (5, 8)),
        (STEP | TORCH | {"RANK": "0", "WORLD_SIZE": "4"}, (1, 4)),
        (STEP | TORCH | {"RANK": "0", "WORLD_SIZE": "1"}, (1, 4)),
        (STEP | TORCH | PLACE | {"SSP_RENDEZVOUS": "localhost:1", "SSP_SECRET": "x" * 16}, (1, 2)),
        ({"RANK": "1", "WORLD_SIZE": "4"}, (0, 1)),
        ({"RANK": "1", "WORLD_SIZE": "4", "SLURM_JOB_ID": "7", "MASTER_PORT": "29500"}, (1, 4)),
    ],
)
def test_rank_and_world_size_count_where_they_outnumber_the_launchers_ranks(environ, place):
    rendezvous = origin.find(environ).rendezvous(0, 1.0)
    assert (rendezvous.rank, rendezvous.size) == place


def test_every_variable_is_documented():
    page = (Path(__file__).parents[2] / "docs" / "command-line.md").read_text()
    assert [name for name in VARIABLES if f"`{name}`" not in page] == []
