"""A CUDA context on one GPU, with nodetune's kernels. All work goes to its default stream."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from ctypes import c_float, c_int, c_size_t, c_uint64, c_void_p
from functools import partial
from typing import Any, NamedTuple

from nodetune.node.gpu.selftest.cuda import Attribute, CudaError, EventFlag, result_of
from nodetune.node.gpu.selftest.results import FAIL, UNKNOWN, NotPassed

WORD = 4  # bytes
BLOCK_THREADS = 256
_BLOCKS_ON_AN_SM = 8
_OLDEST_CAPABILITY = (7, 5)  # the target of kernels.ptx


class Buffer(NamedTuple):
    """Memory on the GPU."""

    address: int
    size: int  # in bytes


class Session:
    def __init__(self, cuda: Any, ordinal: int, ptx: str) -> None:
        self.cuda = cuda
        self.device: int = result_of(cuda.cuDeviceGet, c_int, ordinal)
        self._require_supported()
        try:
            self.context = result_of(cuda.cuDevicePrimaryCtxRetain, c_void_p, self.device)
        except CudaError as error:
            raise error.in_mode(self.attribute(Attribute.COMPUTE_MODE)) from None
        self.make_current()
        self.blocks = _BLOCKS_ON_AN_SM * self.attribute(Attribute.MULTIPROCESSOR_COUNT)
        self._module = result_of(cuda.cuModuleLoadData, c_void_p, ptx.encode())
        # Other waits spin. In a burn-in of eight GPUs, that could fill the housekeeping CPUs.
        sleeps = EventFlag.BLOCKING_SYNC
        self._events = [result_of(cuda.cuEventCreate, c_void_p, sleeps) for _ in range(2)]
        self._counter = self.allocate(ctypes.sizeof(c_uint64))
        self.counter = c_uint64(self._counter.address)  # as an argument of a kernel
        self.clear(self._counter)

    def make_current(self) -> None:
        self.cuda.cuCtxSetCurrent(self.context)

    def release(self) -> None:
        self.cuda.cuDevicePrimaryCtxRelease_v2(self.device)

    def attribute(self, attribute: Attribute) -> int:
        return int(result_of(self.cuda.cuDeviceGetAttribute, c_int, attribute, self.device))

    def size_within(self, most: int, parts: int) -> int:
        """Return a size for a buffer: `most`, or less where that many parts would not fit."""
        free = c_size_t()
        self.cuda.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(c_size_t()))
        return min(most, free.value // parts // WORD * WORD)

    def allocate(self, size: int) -> Buffer:
        return Buffer(result_of(self.cuda.cuMemAlloc_v2, c_uint64, size), size)

    @contextlib.contextmanager
    def buffer(self, size: int) -> Iterator[Buffer]:
        """Lend a buffer. After an error it is left to the end of the process."""
        buffer = self.allocate(size)
        yield buffer
        self.cuda.cuMemFree_v2(buffer.address)

    def clear(self, buffer: Buffer) -> None:
        self.cuda.cuMemsetD32_v2(buffer.address, 0, buffer.size // WORD)

    def read(self, buffer: Buffer) -> bytes:
        """Wait for the work so far, and return what the buffer then holds."""
        copy = ctypes.create_string_buffer(buffer.size)
        self.cuda.cuMemcpyDtoH_v2(copy, buffer.address, buffer.size)
        return copy.raw

    def take_count(self) -> int:
        """Return what kernels have added to `counter` since the last call."""
        count = int.from_bytes(self.read(self._counter), "little")
        self.clear(self._counter)
        return count

    def kernel(self, name: str, *arguments: Any, one_thread: bool = False) -> Callable[[], object]:
        """Return a function that launches a kernel with these ctypes values, and does not wait."""
        function = result_of(self.cuda.cuModuleGetFunction, c_void_p, self._module, name.encode())
        pointers = (c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        vars(pointers)["pointed_to"] = arguments  # they must live as long as it does
        blocks, threads = (1, 1) if one_thread else (self.blocks, BLOCK_THREADS)
        shape = (blocks, 1, 1, threads, 1, 1)
        return partial(self.cuda.cuLaunchKernel, function, *shape, 0, None, pointers, None)

    def wait(self) -> None:
        self.cuda.cuStreamSynchronize(None)

    def start_timed(self, work: Callable[[], object]) -> None:
        """Queue some work. `elapsed_s` then says how long it took, by the GPU's own clock."""
        self.cuda.cuEventRecord(self._events[0], None)
        work()
        self.cuda.cuEventRecord(self._events[1], None)

    def elapsed_s(self) -> float:
        self.cuda.cuEventSynchronize(self._events[1])
        milliseconds: float = result_of(self.cuda.cuEventElapsedTime, c_float, *self._events)
        if not milliseconds > 0:
            raise NotPassed(FAIL, "the driver reports success, but its work took no time")
        return milliseconds / 1000

    def _require_supported(self) -> None:
        major = self.attribute(Attribute.COMPUTE_CAPABILITY_MAJOR)
        minor = self.attribute(Attribute.COMPUTE_CAPABILITY_MINOR)
        if not major:
            raise NotPassed(FAIL, "the driver reports success, but says nothing of the GPU")
        if (major, minor) < _OLDEST_CAPABILITY:
            cause = f"its compute capability is {major}.{minor}, and the kernels need 7.5 (a T4)"
            raise NotPassed(UNKNOWN, cause)
