"""Starts the job of one setting, on the network that the setting describes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from ssp_coll._errors import UsageError
from ssp_coll.experiments._model import Setting

if TYPE_CHECKING:
    from ssp_coll.launch import LaunchOptions


def launch_setting(
    setting: Setting,
    argv: Sequence[str],
    options: LaunchOptions,
    *,
    needs_mpi: bool = False,
    env: Mapping[str, str] | None = None,
    tag_stdout: bool = True,
) -> int:
    """Runs a job as `ssp_coll.launch.launch` does, with a setting's ranks, latency and bandwidth.

    Args:
        setting: Its other fields are for the program to apply.
        argv: The interpreter's arguments.
        options: How to start the ranks.
        needs_mpi: Whether the ranks communicate through MPI.
        env: Variables to add for the ranks.
        tag_stdout: Whether lines on standard output begin with their rank.

    Returns:
        The job's exit status.

    Raises:
        UsageError: The latency or bandwidth would not hold for all of the job's traffic, or the job
            cannot be started.
    """
    # Imported late, since ranks import this package for its stragglers.
    from ssp_coll.experiments._network import launch_limited
    from ssp_coll.launch import launch

    if setting.latency_ms and needs_mpi:
        raise latency_refusal("MPI")
    options = replace(options, ranks=setting.ranks)
    env = dict(env or {})
    if setting.latency_ms:
        env["SSP_LATENCY_MS"] = str(setting.latency_ms)
    if (gbit := setting.bandwidth_gbit) is None:
        return launch(argv, options, needs_mpi=needs_mpi, env=env, tag_stdout=tag_stdout)
    return launch_limited(gbit, argv, options, needs_mpi=needs_mpi, env=env, tag_stdout=tag_stdout)


def latency_refusal(peer: str) -> UsageError:
    return UsageError(
        f"--latency delays only ssp-coll's deliveries, so {peer} would have an unfair lead",
        code="E107",
        fix=f"Leave out {peer}, or use --bandwidth, which slows every library alike.",
    )
