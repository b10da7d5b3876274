"""Fresh environments outside the checkout, and builds into them as a user's pip makes them."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
VERBS_HEADERS = Path("/usr/include/infiniband")


def run(*command, status=0, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == status, (done.stdout + done.stderr)[-8000:]
    return done


def find_python(version):
    pyenv = Path(os.getenv("PYENV_ROOT", Path.home() / ".pyenv"))
    candidates = [*pyenv.glob(f"versions/{version}.*/bin/python"), shutil.which(f"python{version}")]
    for python in filter(None, candidates):
        if subprocess.run([python, "-V"], capture_output=True).returncode == 0:
            return python
    pytest.skip(f"Python {version} is neither on PATH nor in pyenv")


def conda_python(folder):
    """conda-forge's build of this interpreter's version, which is made for an old C library."""
    if not shutil.which("micromamba"):
        pytest.skip("micromamba is not on PATH")
    python = "python={}.{}".format(*sys.version_info)
    run(
        "micromamba",
        "create",
        "-yq",
        "-p",
        folder,
        "--override-channels",
        "-c",
        "conda-forge",
        python,
    )
    return folder / "bin/python"


def without_verbs_headers():
    """A command prefix under which the compiler cannot find them."""
    if not VERBS_HEADERS.exists():
        return []
    hide = f'mount -t tmpfs none {VERBS_HEADERS} && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", hide, "sh"]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("hiding the headers of libibverbs needs a mount namespace")
    return prefix


class Install:
    def __init__(self, folder, python=sys.executable):
        self.folder = folder
        self.bin = folder / "venv/bin"
        self.environment = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
        self.environment["PATH"] = f"{self.bin}{os.pathsep}{os.environ['PATH']}"
        run(python, "-m", "venv", "--without-pip", self.bin.parent)

    def run(self, program, *arguments, status=0):
        command = self.bin / program, *arguments
        return run(*command, status=status, cwd=self.folder, env=self.environment)

    def pip(self, *arguments, prefix=()):
        # As deep in the source as the checkout's own build folder, so that ccache sees equal paths.
        settings = {"TMPDIR": str(self.folder), "SKBUILD_BUILD_DIR": "build/release"}
        if shutil.which("ccache"):
            # Its direct mode would not notice that a header has appeared or gone.
            settings |= {"CCACHE_BASEDIR": str(self.folder), "CCACHE_NODIRECT": "1"}
            settings["CMAKE_CXX_COMPILER_LAUNCHER"] = "ccache"
        pip = sys.executable, "-m", "pip", "--python", self.bin / "python"
        environment = self.environment | settings | {"PIP_COMPILE": "0"}
        run(*prefix, *pip, *arguments, cwd=self.folder, env=environment)
