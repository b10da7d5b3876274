"""A table stays on the host, and takes and returns device arrays."""

import numpy as np

import ssp_coll
from support.ranks import Job


def use_device_arrays(comm):
    import cupy

    values = np.arange(30, dtype=np.float32).reshape(10, 3)
    table = ssp_coll.Table("t", 10, 3, init=lambda ids: cupy.asarray(values[ids]))
    ids = np.array([9, 2, 2, 5], np.int32)
    with cupy.cuda.Stream():
        table.inc(cupy.asarray(ids), cupy.asarray(np.ones((3, 4), np.float32)).T)
    table.clock()
    expected = values[ids] + comm.size * np.array([[1], [2], [2], [1]])

    rows = table.get(cupy.asarray(ids))
    assert isinstance(rows, cupy.ndarray)
    assert np.array_equal(rows.get(), expected)
    out = cupy.empty((3, 4), np.float32).T
    assert table.get(ids, out=out) is out
    assert np.array_equal(out.get(), expected)


def test_device_arrays_go_in_and_come_out(any_gpu):
    with Job(2) as job:
        job.run(use_device_arrays)
