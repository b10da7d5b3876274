from launch.jobs import finish


def test_64_ranks_start_reduce_and_exit(jobs):
    body = """
        import numpy as np
        comm = ssp_coll.init()
        total = ssp_coll.weak_allreduce(np.arange(100) * (comm.rank + 1), "total")
        report(rank=comm.rank, right=bool((total == np.arange(100) * 64 * 65 // 2).all()))
    """
    result = finish(jobs.launch(64, body), patience=170)
    assert result.status == 0, result.err
    assert sorted(report["rank"] for report in result.reports if report["right"]) == list(range(64))
