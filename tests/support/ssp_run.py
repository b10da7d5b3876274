"""Runs the installed command, as a user would."""

import subprocess
import sys
from pathlib import Path


def ssp_run(*args, status=0, **options):
    command = [Path(sys.executable).with_name("ssp-run"), *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done
