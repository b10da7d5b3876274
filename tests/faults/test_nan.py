"""NaN and infinity are values like any other."""

import numpy as np
import pytest

import ssp_coll
from ssp_coll import weak_allreduce
from support.guarantees import ALGORITHMS
from support.ranks import on_ranks


@on_ranks(4, transports=("shm", "tcp"))
@pytest.mark.parametrize("poison", [np.nan, np.inf])
@pytest.mark.parametrize("staleness", [0, 2])
def test_nan_or_infinity_spreads_and_is_gone_once_replaced(comm, name, poison, staleness):
    for algorithm in ALGORITHMS:
        for op, clean in (("sum", 4), ("prod", 1), ("max", 1)):
            options = {
                "algorithm": algorithm,
                "staleness": staleness,
                "delivery": "latest",
                "op": op,
            }
            x = np.ones(20, "f4")
            x[::3] = poison if comm.rank == 2 else 1
            expected = np.where(np.arange(20) % 3, clean, poison)
            for _ in range(3):
                result = weak_allreduce(x, name, **options)
                comm.barrier()  # or a peer's next, clean contribution might be seen
                np.testing.assert_array_equal(result, expected)
            for _ in range(staleness + 1):
                result = weak_allreduce(np.ones_like(x), name, **options)
            np.testing.assert_array_equal(result, clean)
            ssp_coll.release(name)
