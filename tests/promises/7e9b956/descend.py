"""The script of the stored sweep and trace. The sweep holds its digest, so it must not change."""

import sys

import ssp_coll

staleness = int(sys.argv[1])
with ssp_coll.init():
    x = 1.0
    for _ in range(12):
        total = ssp_coll.weak_allreduce(x, "x", staleness=staleness, delivery="latest")
        x -= 0.1 * float(total)
        ssp_coll.record(loss=x * x, x=x)
    ssp_coll.flush("x")
