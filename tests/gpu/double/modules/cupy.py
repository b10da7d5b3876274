"""A double of the little of CuPy that ssp-coll uses, over the double of the driver.

As on a GPU, work on arrays is only queued, and runs when its stream is synchronized.
"""

import ctypes
import functools
import threading
from types import SimpleNamespace

import numpy as np

from gpu.double import runtime
from gpu.double.build import host_kernels
from gpu.double.runtime import driver as _driver

_thread = threading.local()


def _working_device():
    """The first call that needs a context makes one on the thread's current device."""
    return Device().use().id


class Stream:
    def __init__(self, device=None):
        self._device = _working_device() if device is None else device
        self._queue = []

    def __enter__(self):
        self._outer, vars(_thread)[self._device] = get_current_stream(), self
        return self

    def __exit__(self, *_):
        vars(_thread)[self._device] = self._outer

    def enqueue(self, work, *arrays):
        devices = {_working_device(), *(array.device.id for array in arrays)}
        assert devices == {self._device}, "an array is not on the current device"
        self._queue.append(work)

    def synchronize(self):
        assert _working_device() == self._device
        with runtime.working():
            while self._queue:
                self._queue.pop(0)()


_default_stream = functools.cache(Stream)


def get_current_stream():
    return vars(_thread).get(Device().id) or _default_stream(Device().id)


class Device:
    def __init__(self, index=None):
        self.id = _driver.double_get_device() if index is None else index

    def use(self):
        _driver.double_set_device(self.id)
        return self

    def __enter__(self):
        self._outer = Device()
        return self.use()

    def __exit__(self, *_):
        self._outer.use()


class UnownedMemory:
    def __init__(self, ptr, size, owner, device_id):
        self.ptr, self.owner, self.device_id = ptr, owner, device_id


class _Memory:
    def __init__(self, size):
        self.device_id = _working_device()
        self.ptr = size and runtime.allocate(self.device_id, size)

    def __del__(self, free=_driver.double_free, pointer=ctypes.c_size_t):
        if self.ptr:
            free(pointer(self.ptr))


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr = mem, mem.ptr + offset


class ndarray:
    """Wraps a NumPy array over device memory, which faults if it is read outside queued work."""

    def __init__(self, shape, dtype=float, memptr=None):
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        self._memory = (memptr or MemoryPointer(_Memory(size), 0)).mem
        memory = (ctypes.c_char * size).from_address(self._memory.ptr) if size else bytearray()
        self._values = np.frombuffer(memory, dtype).reshape(shape)

    def __getattr__(self, name):
        if name in ("shape", "dtype", "ndim", "size", "nbytes", "flags"):
            return getattr(self._values, name)
        raise AttributeError(name)

    @property
    def device(self):
        return Device(self._memory.device_id)

    @property
    def data(self):
        return SimpleNamespace(ptr=self._values.ctypes.data if self.size else 0)

    @property
    def T(self):
        return self._sharing(self._values.T)

    def view(self, dtype):
        return self._sharing(self._values.view(dtype))

    def __getitem__(self, index):
        assert index is ... or isinstance(index, slice), "the double only has views"
        return self._sharing(self._values[index])

    def __setitem__(self, index, value):
        assert isinstance(value, ndarray) or np.isscalar(value), "CuPy takes no host array here"

        def assign():
            self._values[index] = value._values if isinstance(value, ndarray) else value

        get_current_stream().enqueue(assign, self)

    def __iadd__(self, other):
        get_current_stream().enqueue(lambda: np.add(self._values, other._values, out=self._values))
        return self

    def take(self, indices, axis):
        taken = empty((indices.size, *self.shape[1:]), self.dtype)
        get_current_stream().enqueue(
            lambda: self._values.take(indices._values, axis, out=taken._values)
        )
        return taken

    def fill(self, value):
        self[...] = value

    def __dlpack__(self, **_):
        return self

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def copy(self, order="C"):
        copied = empty(self.shape, self.dtype)
        copied[...] = self
        return copied

    def get(self, order="C"):
        host = np.empty(self.shape, self.dtype)
        get_current_stream().enqueue(lambda: np.copyto(host, self._values), self)
        get_current_stream().synchronize()
        return host

    def _sharing(self, values):
        shared = object.__new__(ndarray)
        shared._memory, shared._values = self._memory, values
        return shared


def empty(shape, dtype=float):
    return ndarray(shape, dtype)


def asarray(values):
    values = np.array(values)
    array = empty(values.shape, values.dtype)
    get_current_stream().enqueue(lambda: np.copyto(array._values, values))
    return array


def subtract(left, right, out):
    get_current_stream().enqueue(lambda: np.subtract(left._values, right._values, out=out._values))


def from_dlpack(x):
    """The double's own protocol: the producer hands over an array of this module."""
    with Device(x.__dlpack_device__()[1]):
        return x.__dlpack__(stream=get_current_stream())


class RawKernel:
    """`handle` is the address of a HostKernel, from host_kernels.hpp."""

    def __init__(self, handle):
        self._handle = handle

    def __call__(self, grid, block, arguments):
        run, count, *sizes = (ctypes.c_ulong * 18).from_address(self._handle)
        assert all(isinstance(x, ndarray | np.generic) for x in arguments), "a host array"
        values = [np.array(x.data.ptr if isinstance(x, ndarray) else x) for x in arguments]
        assert [value.nbytes for value in values] == sizes[:count], "arguments of the wrong size"
        launch = ctypes.CFUNCTYPE(None, ctypes.c_uint, ctypes.c_uint, ctypes.c_void_p)(run)

        def work(_kept_alive=arguments):
            launch(*grid, *block, (ctypes.c_void_p * count)(*(x.ctypes.data for x in values)))

        get_current_stream().enqueue(work)


class RawModule:
    def __init__(self, *, code, options=()):
        self._library = ctypes.CDLL(str(host_kernels(code)))

    def get_function(self, name):
        handle = ctypes.addressof(ctypes.c_char.in_dll(self._library, f"{name}_handle"))
        return RawKernel(handle)


def _device_count():
    count = ctypes.c_int()
    _driver.cuDeviceGetCount(ctypes.byref(count))
    return count.value


cuda = SimpleNamespace(
    Device=Device,
    MemoryPointer=MemoryPointer,
    Stream=Stream,
    UnownedMemory=UnownedMemory,
    get_current_stream=get_current_stream,
    nvrtc=SimpleNamespace(getVersion=runtime.load_nvrtc),
    runtime=SimpleNamespace(getDeviceCount=_device_count),
)
