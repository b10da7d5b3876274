"""What the doubles of CuPy and PyTorch need of the driver's, in a process that has loaded it."""

import contextlib
import ctypes
import functools

from gpu.double import build

driver = ctypes.CDLL("libcuda.so.1")
driver.double_allocate.restype = ctypes.c_size_t


def allocate(gpu, size):
    address = driver.double_allocate(gpu, ctypes.c_size_t(size))
    assert address, "out of device memory"
    return address


@contextlib.contextmanager
def working():
    """Device memory can be read and written meanwhile."""
    driver.double_begin_work()
    try:
        yield
    finally:
        driver.double_end_work()


def gpus_with_a_context():
    from ssp_coll._arrays import cuda

    return [gpu["index"] for gpu in cuda.report()["gpus"] if gpu["in_use"]]


@ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_size_t)
def _compile(source, path, room):
    (ctypes.c_char * room).from_address(path).value = bytes(build.host_kernels(source.decode()))


@functools.cache
def load_nvrtc():
    library = ctypes.CDLL(str(build.nvrtc()))
    hook = ctypes.c_void_p.in_dll(library, "double_compile")
    hook.value = ctypes.cast(_compile, ctypes.c_void_p).value
    return build.NVRTC_VERSION, 0
