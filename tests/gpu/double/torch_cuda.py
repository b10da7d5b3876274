"""Gives PyTorch's CPU build CUDA tensors, in the memory of the driver's double.

An operation runs at once, but its memory counts as busy until its stream is synchronized, and the
driver aborts if the engine touches it sooner. As in PyTorch, each stream has a pool that hands a
freed block out again at once. There is no backward pass.
"""

import contextlib
import ctypes
import functools
import threading
import weakref
from collections import defaultdict

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map

from gpu.double import build, runtime
from gpu.double.runtime import driver

_thread = threading.local()
_started = False
_pools = defaultdict(list)  # free blocks, by stream and size
_in_use = {}  # the GPU and the size of each block that the pools have handed out
_plain = torch._C.DisableTorchFunctionSubclass


class Stream:
    def __init__(self, device=None):
        self.index = _index_of(device)

    def synchronize(self):
        driver.double_note_idle(ctypes.c_size_t(id(self)))


_default_stream = functools.cache(Stream)


def current_stream(device=None):
    index = _index_of(device)
    return vars(_thread).get(index) or _default_stream(index)


@contextlib.contextmanager
def stream(chosen):
    outer, vars(_thread)[chosen.index] = current_stream(chosen.index), chosen
    try:
        yield
    finally:
        vars(_thread)[chosen.index] = outer


def init():
    global _started
    _started = True


def current_device():
    init()
    return vars(_thread).get("deferred", driver.double_get_device())


def set_device(index):
    init()
    vars(_thread).pop("deferred", None)
    driver.double_set_device(index)


@contextlib.contextmanager
def device(chosen):
    """PyTorch goes back to a GPU that has no context without making one."""
    outer = current_device()
    set_device(_index_of(chosen))
    try:
        yield
    finally:
        if outer in runtime.gpus_with_a_context():
            set_device(outer)
        else:
            _thread.deferred = outer


def memory_allocated(device=None):
    return sum(size for index, size in _in_use.values() if index == _index_of(device))


def _index_of(device):
    index = device if isinstance(device, int | None) else torch.device(device).index
    return current_device() if index is None else index


def _is_cuda(device):
    return isinstance(device, str | torch.device) and torch.device(device).type == "cuda"


def _gpu_of(tensor):
    """None for a tensor in host memory."""
    with _plain():
        index = driver.double_gpu_of(ctypes.c_void_p(tensor.untyped_storage().data_ptr()))
    return index if index >= 0 else None


def _bytes_at(address, size, keeper):
    memory = (ctypes.c_char * size).from_address(address)
    memory.keeper = keeper
    return torch.frombuffer(memory, dtype=torch.uint8), memory


def _give_back(pool, address):
    del _in_use[address]
    pool.append(address)


def _to_gpu(tensor, index):
    init()
    size = max(tensor.nbytes, 16)
    pool = _pools[current_stream(index), size]
    address = pool.pop() if pool else runtime.allocate(index, size)
    _in_use[address] = index, size
    block, memory = _bytes_at(address, size, None)
    weakref.finalize(memory, _give_back, pool, address)
    strides = torch.empty_like(tensor).stride()
    moved = torch.empty(0, dtype=tensor.dtype)
    moved.set_(block.untyped_storage(), 0, tensor.shape, strides)
    with runtime.working():
        return _note_use(moved.copy_(tensor.detach()).as_subclass(CudaTensor))


def _note_use(tensor):
    with _plain():
        spans = zip(tensor.shape, tensor.stride(), strict=True)
        span = tensor.numel() and 1 + sum((length - 1) * step for length, step in spans)
        words = id(current_stream(_gpu_of(tensor))), tensor.data_ptr(), span * tensor.itemsize
    driver.double_note_busy(*map(ctypes.c_size_t, words))
    return tensor


class CudaTensor(torch.Tensor):
    is_cuda = True

    @property
    def device(self):
        return torch.device("cuda", _gpu_of(self))

    def cpu(self):
        with _plain(), runtime.working():
            copied = self.clone()
        current_stream(self.device).synchronize()
        return copied

    def numpy(self):
        raise TypeError("can't convert a CUDA tensor to numpy")

    def __dlpack__(self, **_):
        raise BufferError("DLPack refuses a tensor that is not on the current device")

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        given = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        gpus = {_gpu_of(x) for x in given if isinstance(x, cls)}
        with _plain(), runtime.working():
            on_host = any(x.dim() for x in given if not isinstance(x, cls))
            if (on_host or len(gpus) > 1) and function.__name__ != "copy_":
                raise RuntimeError("Expected all tensors to be on the same device")
            versions = [x._version for x in given]
            result = function(*args, **kwargs or {})
            made = [x for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
            ran_kernel = versions != [x._version for x in given] or any(
                _gpu_of(x) is None for x in made
            )
            for x in given:
                if ran_kernel and isinstance(x, cls):
                    _note_use(x)

            def place(x):
                if not isinstance(x, torch.Tensor) or any(x is each for each in given):
                    return x
                return _to_gpu(x, min(gpus)) if _gpu_of(x) is None else x.as_subclass(cls)

            return tree_map(place, result) if made else result


def _factory(make):
    def make_anywhere(*args, **kwargs):
        if not _is_cuda(kwargs.get("device")):
            return make(*args, **kwargs)
        index = _index_of(kwargs.pop("device"))
        if not (interface := getattr(args[0], "__cuda_array_interface__", None)):
            return _to_gpu(make(*args, **kwargs), index)
        address, read_only = interface["data"]
        assert np.dtype(interface["typestr"]) == np.uint8 and not read_only
        shared = _bytes_at(address, *interface["shape"], args[0])[0].as_subclass(CudaTensor)
        assert shared.device.index == index
        return shared

    return make_anywhere


def install():
    host_to = torch.Tensor.to

    def to(tensor, *args, **kwargs):
        if args and _is_cuda(args[0]):
            with _plain(), runtime.working():
                return _to_gpu(tensor, _index_of(args[0]))
        return host_to(tensor, *args, **kwargs)

    torch.Tensor.to = to
    for name in ("empty", "zeros", "ones", "full", "as_tensor"):
        setattr(torch, name, _factory(getattr(torch, name)))
    replaced = Stream, current_device, current_stream, device, init, memory_allocated, set_device
    for each in (*replaced, stream):
        setattr(torch.cuda, each.__name__, each)
    torch.cuda.is_initialized = lambda: _started
    torch.version.cuda = f"{build.NVRTC_VERSION}.0"
    runtime.load_nvrtc()
