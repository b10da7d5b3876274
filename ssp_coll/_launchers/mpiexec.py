"""Starts ranks with the mpiexec of MPICH (and its relatives) or Open MPI."""

from __future__ import annotations

import importlib.util
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from ssp_coll._errors import UsageError
from ssp_coll._launchers.base import Prefix, Wrapper, place_ranks

_INSTALL = "Load your cluster's MPI and `pip install mpi4py`, or `pip install 'ssp-coll[mpich]'`."
_FORWARDED = ("SSP_", "PYTHON", "OMP_", "PATH", "LD_LIBRARY_PATH")
_VERSION_SECONDS = 30


def find_mpiexec(environ: Mapping[str, str]) -> str | None:
    """Beside the interpreter first: mpi4py, too, prefers the MPI of its environment."""
    path = os.pathsep.join([str(Path(sys.executable).parent), environ.get("PATH", os.defpath)])
    return shutil.which("mpiexec", path=path)


class Mpiexec(Wrapper):
    def prefix(self) -> Prefix:
        options = self.options
        mpiexec = find_mpiexec(self.environ)
        if not mpiexec and not options.dry_run:
            raise UsageError(
                "This job needs mpiexec, which is not on PATH", code="E107", fix=_INSTALL
            )
        if not options.dry_run and not importlib.util.find_spec("mpi4py"):
            raise UsageError("This job needs mpi4py, which is missing", code="E107", fix=_INSTALL)
        version = self._version(mpiexec) if mpiexec else ""
        open_mpi = "Open MPI" in version or "OpenRTE" in version

        command = [mpiexec or "mpiexec", "-n", str(options.ranks)]
        if options.hosts:
            placed = place_ranks(options.hosts, options.ranks)
            hosts = ",".join(f"{host}:{count}" for host, count in placed)
            command += ["--host" if open_mpi else "-hosts", hosts]
        if options.hostfile:
            command += ["--hostfile" if open_mpi else "-f", str(options.hostfile)]
        if open_mpi:
            return Prefix(command + self._open_mpi_options(), rb"\[[^\]\n]*,(\d+)\]<std...>: ?")
        if "HYDRA" in version:
            command += ["-prepend-pattern", "<ssp-rank-%r>"]
        return Prefix(command, rb"<ssp-rank-(\d+)>")

    def first_host(self) -> str | None:
        hosts = self.options.hosts or ""
        if self.options.hostfile and Path(self.options.hostfile).is_file():  # A pipe reads once.
            hosts = Path(self.options.hostfile).read_text(errors="replace")
        if first := re.search(r"(?m)^\s*(?:\w+@)?(\w[\w.-]*)", hosts):
            return first[1]
        return None if "SLURM_JOB_NODELIST" in self.environ else "127.0.0.1"

    def _open_mpi_options(self) -> list[str]:
        # Bound to one core, a rank would share it with its own progress thread.
        options = ["--oversubscribe", "--bind-to", "none", "--tag-output"]
        if os.geteuid() == 0:
            options.append("--allow-run-as-root")
        for name in sorted(self.environ):
            if name in self.added or name.startswith(_FORWARDED):
                options += ["-x", name]  # By name only, so that no secret is on a command line.
        return options

    def _version(self, mpiexec: str) -> str:
        try:
            return subprocess.run(
                [mpiexec, "--version"],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
                timeout=_VERSION_SECONDS,
            ).stdout
        except (OSError, subprocess.TimeoutExpired) as error:
            raise UsageError(
                f"{mpiexec} does not run: {error}", code="E107", fix=_INSTALL
            ) from None
