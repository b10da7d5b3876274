"""Runs a check in a process of its own, where a crash or a hang does no harm."""

from __future__ import annotations

import subprocess

_PATIENCE_SECONDS = 60


def run_program(*command: str, complaint_lines: int = 1) -> tuple[bool, str]:
    """Whether it succeeded, and its output or else the last lines of its complaint."""
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_PATIENCE_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return False, f"no answer in {_PATIENCE_SECONDS} s"
    except OSError as error:
        return False, str(error)
    if done.returncode == 0:
        return True, done.stdout.strip()
    complaint = " ".join(done.stderr.strip().splitlines()[-complaint_lines:])
    return False, complaint or f"exit status {done.returncode}"
