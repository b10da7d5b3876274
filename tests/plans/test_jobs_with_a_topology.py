"""Real jobs whose ranks a topology file places."""

import os
import socket

import pytest

import ssp_coll
from support import guarantees
from support.ranks import Job
from support.streams import Trial


def write_bigraph(path, switches):
    """This host, with one NIC on each of `switches`."""
    nics = ", ".join(f'nic{index} = "{switch}"' for index, switch in enumerate(switches))
    path.write_text(
        'format_version = 1\nkind = "bigraph"\n'
        '[switches]\nupper = ["u0", "u1"]\nlower = ["l0", "l1"]\n'
        f'[hosts]\n"{socket.gethostname()}" = {{ {nics} }}\n'
    )
    return str(path)


def check_with_hdrm(comm):
    from ssp_coll._plans.placement import hdrm_order

    cases = guarantees.cross(["halving_doubling"], (0, 2))
    guarantees.even_rounds(Trial(comm, calls=4), cases)
    return comm.rank, hdrm_order(comm._session.rank_map)


def test_hdrm_moves_ranks_in_the_plan_and_leaves_their_numbers(tmp_path, monkeypatch):
    switches = ["u0", "u0", "u1", "u1", "l0", "l0", "l1", "l1"]
    monkeypatch.setenv("SSP_TOPOLOGY", write_bigraph(tmp_path / "net.toml", switches))
    with Job(8) as job:
        ranks, orders = zip(*job.run(check_with_hdrm), strict=True)
    assert ranks == tuple(range(8))
    assert sorted(orders[0]) == list(ranks) != list(orders[0])


def join_with(rank, paths):
    os.environ["SSP_TOPOLOGY"] = paths[rank]
    with pytest.raises(ssp_coll.MismatchError, match="different topologies"):
        ssp_coll.init()


def test_ranks_with_different_files_are_refused(tmp_path):
    paths = [write_bigraph(tmp_path / f"{name}.toml", ["u0", name]) for name in ("l0", "l1")]
    with Job(2, join=False) as job:
        job.run(join_with, paths)
