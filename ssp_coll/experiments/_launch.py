"""Starts the job of one setting, on the network that the setting describes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from ssp_coll._common.settings import load_settings
from ssp_coll._errors import UsageError
from ssp_coll.experiments._model import Setting
from ssp_coll.experiments._straggler import kills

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
        setting: Its other fields are for the program to apply. With a straggler that kills a rank,
            `min_size` is by default one less than the ranks.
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
    options = options_for(setting, options)
    env = dict(env or {})
    if setting.latency_ms:
        env["SSP_LATENCY_MS"] = str(setting.latency_ms)
    if (gbit := setting.bandwidth_gbit) is None:
        return launch(argv, options, needs_mpi=needs_mpi, env=env, tag_stdout=tag_stdout)
    return launch_limited(gbit, argv, options, needs_mpi=needs_mpi, env=env, tag_stdout=tag_stdout)


def options_for(setting: Setting, options: LaunchOptions) -> LaunchOptions:
    """A job in which a rank is to be killed goes on without it, unless told otherwise."""
    least = options.min_size or load_settings().min_size
    if kills(setting.straggler):
        least = least or setting.ranks - 1
    restarts = options.restarts if least else 0  # They may be meant for another setting's kill.
    return replace(options, ranks=setting.ranks, min_size=least, restarts=restarts)


def check_restarts(settings: Sequence[Setting], options: LaunchOptions) -> None:
    from ssp_coll._launchers import needless_restarts

    if options.restarts and not any(options_for(each, options).min_size for each in settings):
        raise needless_restarts()


def survival_parameters(options: LaunchOptions) -> dict[str, int]:
    """Those that are given, so that a sweep from before they existed can be resumed."""
    given = {"min_size": options.min_size, "restarts": options.restarts}
    return {name: value for name, value in given.items() if value}


def kill_refusal(peer: str) -> UsageError:
    return UsageError(
        f"kill:RANK:STEP would end {peer}, which cannot go on without a rank",
        code="E107",
        fix=f"Leave out {peer}, or the kill.",
    )


def latency_refusal(peer: str) -> UsageError:
    return UsageError(
        f"--latency delays only ssp-coll's deliveries, so {peer} would have an unfair lead",
        code="E107",
        fix=f"Leave out {peer}, or use --bandwidth, which slows every library alike.",
    )
