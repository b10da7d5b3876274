import subprocess
import sys

HEAVY = {
    "click",
    "mpi4py",
    "torch",
    "cupy",
    "matplotlib",
    "jinja2",
    "scipy",
    "pyarrow",
    "ml_dtypes",
}

# Records attempts too, so that it does not matter which of them are installed.
PROGRAM = """
import sys
class Witness:
    def find_spec(name, *_):
        print(name.partition(".")[0])
sys.meta_path.insert(0, Witness)
import ssp_coll
"""


def test_importing_the_library_loads_nothing_heavy():
    imported = set(subprocess.check_output([sys.executable, "-c", PROGRAM], text=True).split())
    assert "numpy" in imported
    assert not imported & HEAVY
