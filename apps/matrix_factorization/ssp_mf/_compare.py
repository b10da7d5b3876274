"""`mf compare`: training runs as the points of a sweep."""

from __future__ import annotations

import hashlib
import json
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from ssp_coll.experiments import Goal, Outcome, Point, RankTime, Setting, launch_setting, run_sweep
from ssp_coll.experiments._launch import options_for, survival_parameters
from ssp_coll.launch import LaunchOptions
from ssp_mf._dataset import Dataset
from ssp_mf._job import Job
from ssp_mf._model import Epoch
from ssp_mf._run import Result, Run

_METRIC = "test RMSE"
_PROGRESS_LINES = 4


def _outcome(result: Result, setting: Setting) -> Outcome:
    # MPI does not say what it chose, but under a limit it has been kept to TCP.
    mpi_transport = "tcp" if setting.bandwidth_gbit else ""
    transports = {mpi_transport if rank.mpi_library else rank.transport for rank in result.ranks}
    return Outcome(
        status=result.status,
        message=result.message,
        seconds=result.history[-1].seconds if result.history else 0.0,
        curves={_METRIC: [Point(*epoch) for epoch in result.history]},
        ranks=[
            RankTime(rank.compute_seconds, rank.collective_seconds, rank.straggler_seconds)
            for rank in result.ranks
        ],
        staleness_histogram=result.staleness_histogram,
        bounds=[[Point(*change) for change in rank.bounds] for rank in result.ranks if rank.bounds],
        blocked_seconds=[r.blocked_seconds for r in result.ranks if r.blocked_seconds is not None],
        transport="+".join(sorted({part for name in transports for part in name.split("+")})),
        mpi_library=result.ranks[0].mpi_library if result.ranks else "",
        cores=len({(rank.host, core) for rank in result.ranks for core in rank.cores}),
    )


def _varied(job: Job, setting: Setting) -> Job:
    for name, text in setting.variant:
        changes = {name.replace("-", "_"): json.loads(text)}
        job = replace(job, **changes, adaptive=job.adaptive and name != "lr")
    return job


def _parameters(data: Dataset, job: Job, options: LaunchOptions) -> dict[str, object]:
    return {
        "data": data.name,
        "data_fingerprint": data.fingerprint,
        "n_train": len(data.train),
        "n_test": len(data.test),
        "factors": job.factors,
        "epochs": job.epochs,
        "clocks_per_epoch": job.clocks_per_epoch,
        "lr": "adaptive" if job.adaptive else job.lr,
        "reg": job.reg,
        # The default is left out, so that the folder of an earlier comparison keeps its name.
        **({} if job.max_staleness == Job.max_staleness else {"max_staleness": job.max_staleness}),
        "transport": os.environ.get("SSP_TRANSPORT", "auto")
        if options.transport == "auto"
        else options.transport,
        "latency_ms": os.environ.get("SSP_LATENCY_MS", "0"),
        "hosts": options.hosts or (options.hostfile and str(options.hostfile)),
        "topology": options.topology and str(options.topology),
        **survival_parameters(options),
    }


def compare(
    data: Dataset,
    base: Job,
    options: LaunchOptions,
    *,
    settings: Sequence[Setting],
    seeds: Sequence[int],
    target: float | None,
    scratch: Path | None,
    out: Path | None,
) -> int:
    """Runs `base` with each setting and seed. Returns the exit status."""

    def show(epoch: Epoch) -> None:
        if (base.epochs - epoch.epoch) % -(-base.epochs // _PROGRESS_LINES) == 0:
            print(
                f"  epoch {epoch.epoch}/{base.epochs}: test RMSE {epoch.test_rmse:.4f} after "
                f"{epoch.seconds:.2f} s",
                file=sys.stderr,
            )

    def run(setting: Setting, seed: int) -> Outcome:
        job = replace(
            _varied(base, setting),
            ranks=setting.ranks,
            sync=setting.mode,
            algorithm=setting.algorithm,
            staleness=setting.staleness,
            compression=setting.compression,
            straggler=str(setting.straggler) if setting.straggler else None,
            seed=seed,
            lasting=bool(options_for(setting, options).min_size),
        )
        launch = partial(launch_setting, setting)
        return _outcome(Run(data, job, options, scratch, show, launch=launch).execute(), setting)

    if options.dry_run:
        for setting in settings:
            run(setting, seeds[0])
        return 0
    parameters = _parameters(data, base, options)
    digest = hashlib.sha256(json.dumps(parameters).encode()).hexdigest()[:8]
    return run_sweep(
        settings,
        seeds,
        run,
        out=out or Path("ssp-results", f"mf-{digest}"),
        title=f"Matrix factorization on {data.name}",
        parameters=parameters,
        goal=Goal(metric=_METRIC, target=target, step="epoch"),
    )
