"""Starts a job on a slower network: a namespace of its own, whose loopback has a limited rate.

As a program, this module is the part that runs inside the namespace.
"""

from __future__ import annotations

import ctypes
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

from ssp_coll._common.programs import run_program
from ssp_coll._common.settings import load_settings
from ssp_coll._errors import SspError, UsageError
from ssp_coll._launchers import choose_launcher
from ssp_coll._launchers.local import Local
from ssp_coll._launchers.output import say
from ssp_coll._launchers.srun import owns_allocation
from ssp_coll.launch import LaunchOptions, launch

# Left to itself, each library would take shared memory or a NIC, and escape the limit.
_ON_LOOPBACK = {
    "SSP_TRANSPORT": "tcp",
    "SSP_SOCKET_IFNAME": "lo",
    "GLOO_SOCKET_IFNAME": "lo",
    # Open MPI
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "tcp,self",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "OMPI_MCA_coll": "^han,hcoll,sm,ucc,xhc",
    # MPICH. Its UCX finds no route where the loopback is the only interface.
    "MPIR_CVAR_NOLOCAL": "1",
    "MPIR_CVAR_CH4_NETMOD": "ofi",
    "FI_PROVIDER": "tcp",
}
_PASSED_ON = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1)
_PR_SET_PDEATHSIG = 1
# What the bucket holds passes at once. It must hold a whole packet of the loopback's 64 KiB.
_LEAST_BURST_BYTES = 72 << 10
_BURST_SECONDS = 100e-6
_QUEUE_BYTES = 64 << 20  # Long enough to drop nothing, so that no timer of TCP's is measured.


def check_network(options: LaunchOptions, *, needs_mpi: bool) -> None:
    """Raises UsageError unless a limit would hold for all traffic of such a job."""
    local = choose_launcher(options, os.environ, needs_mpi=needs_mpi) is Local
    elsewhere = options.hosts or options.hostfile or options.launcher == "srun"
    if elsewhere or (not local and owns_allocation(os.environ)):
        raise _refusal(
            "it limits a network within one host, and this job may span several",
            "Leave out --hosts and --hostfile; under Slurm, give --launcher local.",
        )
    transport = load_settings().transport if options.transport == "auto" else options.transport
    if transport not in ("auto", "tcp"):
        raise _refusal(f"it limits TCP, and the transport is {transport}", "Use --transport tcp.")
    if not options.dry_run:
        _unshare()
        if not local:
            _check_mpi()


def launch_limited(
    gbit: float,
    argv: Sequence[str],
    options: LaunchOptions,
    *,
    needs_mpi: bool,
    env: Mapping[str, str],
    tag_stdout: bool,
) -> int:
    """As `launch`, with `gbit` Gbit/s for all ranks and both directions together."""
    check_network(options, needs_mpi=needs_mpi)
    keywords = {"needs_mpi": needs_mpi, "env": {**env, **_ON_LOOPBACK}, "tag_stdout": tag_stdout}
    if options.dry_run:
        print(f"# in a network namespace of its own, after: {_set_up(gbit)}", flush=True)
        return launch(argv, options, **keywords)  # type: ignore[arg-type]
    # In a session of its own, it gets a Ctrl-C once, from here, and not also from the terminal.
    with (
        subprocess.Popen(_inside(gbit, argv, options, keywords), start_new_session=True) as child,
        _passing_signals(child),
    ):
        status = child.wait()
    return status if status >= 0 else 128 - status


def _inside(
    gbit: float, argv: Sequence[str], options: LaunchOptions, keywords: Mapping[str, Any]
) -> list[str]:
    job = json.dumps([os.getpid(), list(argv), vars(options), keywords], default=str)
    script = f'{_set_up(gbit)} && exec "$@"'
    return [*_unshare(), "sh", "-c", script, "sh", sys.executable, "-m", __name__, job]


def _set_up(gbit: float) -> str:
    """Users often lack sbin on their PATH."""
    burst = max(_LEAST_BURST_BYTES, round(gbit * 1e9 / 8 * _BURST_SECONDS))
    bucket = f"rate {round(gbit * 1e9)}bit burst {burst} limit {_QUEUE_BYTES}"
    commands = f"ip link set lo up && tc qdisc add dev lo root tbf {bucket}"
    return f"(PATH=$PATH:/usr/sbin:/sbin; {commands})"


@cache
def _unshare() -> list[str]:
    """Root needs no user namespace, and would lose its access to other users' files in one."""
    for command in (["unshare", "--net"], ["unshare", "--net", "--user", "--map-root-user"]):
        works, complaint = run_program(*command, "sh", "-c", _set_up(1))
        if works:
            return command
    raise _refusal(
        f"this host cannot make a network namespace with a limit ({complaint})",
        "Install iproute2 and util-linux. Run as root, or allow unprivileged user namespaces. "
        "If tbf is unknown, run `modprobe sch_tbf`.",
    )


@cache
def _check_mpi() -> None:
    keywords = {"needs_mpi": True, "env": _ON_LOOPBACK | {"SSP_TRACE": ""}}
    argv = ["-m", f"{__package__}._mpi_check"]
    works, complaint = run_program(
        *_inside(10, argv, LaunchOptions(2), keywords), complaint_lines=3
    )
    if not works:
        raise _refusal(
            f"this MPI could not be kept to TCP on the loopback ({complaint})",
            "Use MPICH or Open MPI, as from pip install 'ssp-coll[mpich]', or leave MPI out.",
        )


def _refusal(cause: str, fix: str) -> UsageError:
    return UsageError(f"--bandwidth cannot be used: {cause}", code="E107", fix=fix)


@contextmanager
def _passing_signals(child: subprocess.Popen[bytes]) -> Iterator[None]:
    handlers = {}
    if threading.current_thread() is threading.main_thread():
        for number in _PASSED_ON:
            if signal.getsignal(number) != signal.SIG_IGN:
                handlers[number] = signal.signal(number, lambda n, _: child.send_signal(n))
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)


def _main(parent: int, argv: list[str], options: dict[str, Any], keywords: dict[str, Any]) -> int:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)
    if os.getppid() != parent:
        return 1
    try:
        return launch(argv, LaunchOptions(**options), **keywords)
    except SspError as error:
        say(f"error: {error}")
        return 2


if __name__ == "__main__":
    sys.exit(_main(*json.loads(sys.argv[1])))
