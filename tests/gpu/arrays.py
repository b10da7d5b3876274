"""Device arrays for the ranks of a test."""

import functools
import os
import subprocess
from pathlib import Path

CHECK_GUARANTEES = Path(__file__).parents[1] / "support" / "check_guarantees.py"


@functools.cache
def cuda_torch():
    """PyTorch with CUDA tensors, which are doubles if the driver is."""
    import torch

    if "CUDA_DOUBLE" in os.environ:
        from gpu.double import torch_cuda

        torch_cuda.install()
    return torch


class DeviceArrays:
    matches_buffer = False  # not before a name's first contribution

    def __init__(self):
        import cupy

        self._cupy = cupy

    def from_numpy(self, values):
        return self._cupy.asarray(values)

    def to_numpy(self, array):
        assert isinstance(array, self._cupy.ndarray), type(array)
        return array.get()

    def overwrite(self, array, values):
        array[...] = self._cupy.asarray(values) if hasattr(values, "shape") else values


def check_guarantees(ranks, transport, *flags):
    launch = ["ssp-run", "-n", str(ranks), "--transport", transport]
    command = [*launch, CHECK_GUARANTEES, "--arrays", "gpu.arrays:DeviceArrays", *flags]
    return subprocess.run(command, capture_output=True, text=True, timeout=170)


def assert_guarantees(ranks, transport, *flags):
    done = check_guarantees(ranks, transport, *flags)
    assert f"guarantees hold on {ranks} ranks" in done.stdout, done.stdout + done.stderr
