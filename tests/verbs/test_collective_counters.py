"""What a collective call costs on verbs."""

import os

import numpy as np
import pytest

from fabric_ranks import run
from ssp_coll import WeakAllreduce, init
from support.manual_job import rank_environments

CALLS = 100
PLAN_PEERS = 2  # of a hypercube of 4 ranks


def cost_of_calls(comm, staleness):
    """The growth of each counter."""
    x, out = np.ones(2), np.empty(2)
    collective = WeakAllreduce(
        f"s{staleness}", 2, x.dtype, staleness=staleness, delivery="latest", algorithm="hypercube"
    )
    collective(x, out)
    before = comm._counters()
    for _ in range(CALLS):
        assert collective(x, out).tolist() == [comm.size] * 2
    after = comm._counters()
    collective.flush()
    return {name.partition(".")[2]: after[name] - before[name] for name in after if "verbs" in name}


@pytest.mark.verbs
def test_a_small_call_costs_one_inline_post_for_each_peer_of_its_plan():
    environments = rank_environments(4)

    def body(me):  # forked, since an interpreter is slow to start in the guest
        os.environ.update(environments[me.rank])
        with init(transport="verbs") as comm:
            costs = [cost_of_calls(comm, staleness) for staleness in (0, 4)]
            return costs, comm._counters()

    results = run(4, body)
    for costs, totals in results:
        assert (totals["verbs.peers"], totals["verbs.queue_pairs"]) == (PLAN_PEERS, 2 * PLAN_PEERS)
        for cost in costs:
            assert 0 < cost["posts"] <= 1.1 * PLAN_PEERS * CALLS
            assert cost["inline_posts"] == cost["work_requests"] - cost["credit_messages"]
            assert cost["signaled"] <= cost["work_requests"] / 16
            assert cost["registrations"] == 0
    assert sum(totals["verbs.multi_completion_polls"] for _, totals in results) > 0
