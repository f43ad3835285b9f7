"""The calls of CUDA's driver API that the test makes, and what their errors mean.

Each symbol is one that driver 535 has. The names and numbers are those of cuda.h.
"""

from __future__ import annotations

import ctypes
import os
from ctypes import POINTER, c_char_p, c_float, c_int, c_size_t, c_uint, c_uint64, c_void_p
from enum import IntEnum
from typing import Any

from nodetune.node.gpu.selftest.results import BUSY, FAIL, UNKNOWN, NotPassed

LIBRARY = "libcuda.so.1"
COMPILER = "libnvidia-ptxjitcompiler.so.1"
MISMATCH = "reboot, so that the kernel module is of the libraries' version"

_Handle, _Address = c_void_p, c_uint64
PROTOTYPES: dict[str, tuple[Any, ...]] = {
    "cuInit": (c_uint,),
    "cuGetErrorName": (c_int, POINTER(c_char_p)),
    "cuDeviceGetCount": (POINTER(c_int),),
    "cuDeviceGet": (POINTER(c_int), c_int),
    "cuDeviceGetAttribute": (POINTER(c_int), c_int, c_int),
    "cuDeviceCanAccessPeer": (POINTER(c_int), c_int, c_int),
    "cuDevicePrimaryCtxRetain": (POINTER(_Handle), c_int),
    "cuDevicePrimaryCtxRelease_v2": (c_int,),
    "cuCtxSetCurrent": (_Handle,),
    "cuCtxEnablePeerAccess": (_Handle, c_uint),
    "cuCtxDisablePeerAccess": (_Handle,),
    "cuModuleLoadData": (POINTER(_Handle), c_char_p),
    "cuModuleGetFunction": (POINTER(_Handle), _Handle, c_char_p),
    "cuLaunchKernel": (_Handle, *[c_uint] * 7, _Handle, POINTER(c_void_p), POINTER(c_void_p)),
    "cuStreamSynchronize": (_Handle,),
    "cuEventCreate": (POINTER(_Handle), c_uint),
    "cuEventRecord": (_Handle, _Handle),
    "cuEventSynchronize": (_Handle,),
    "cuEventElapsedTime": (POINTER(c_float), _Handle, _Handle),
    "cuMemGetInfo_v2": (POINTER(c_size_t), POINTER(c_size_t)),
    "cuMemAlloc_v2": (POINTER(_Address), c_size_t),
    "cuMemFree_v2": (_Address,),
    "cuMemHostAlloc": (POINTER(c_void_p), c_size_t, c_uint),
    "cuMemFreeHost": (c_void_p,),
    "cuMemsetD32_v2": (_Address, c_uint, c_size_t),
    "cuMemcpyDtoH_v2": (c_void_p, _Address, c_size_t),
    "cuMemcpyHtoDAsync_v2": (_Address, c_void_p, c_size_t, _Handle),
    "cuMemcpyDtoHAsync_v2": (c_void_p, _Address, c_size_t, _Handle),
    "cuMemcpyDtoDAsync_v2": (_Address, _Address, c_size_t, _Handle),
    "cuMemcpyPeerAsync": (_Address, _Handle, _Address, _Handle, c_size_t, _Handle),
}


class Attribute(IntEnum):
    """Each follows CU_DEVICE_ATTRIBUTE_."""

    MULTIPROCESSOR_COUNT = 16
    COMPUTE_MODE = 20
    MEMORY_CLOCK_RATE = 36
    GLOBAL_MEMORY_BUS_WIDTH = 37
    COMPUTE_CAPABILITY_MAJOR = 75
    COMPUTE_CAPABILITY_MINOR = 76


class Error(IntEnum):
    """Each follows CUDA_ERROR_."""

    OUT_OF_MEMORY = 2
    DEVICE_UNAVAILABLE = 46
    NO_DEVICE = 100
    NO_BINARY_FOR_GPU = 209
    ECC_UNCORRECTABLE = 214
    INVALID_PTX = 218
    NVLINK_UNCORRECTABLE = 220
    JIT_COMPILER_NOT_FOUND = 221
    UNSUPPORTED_PTX_VERSION = 222
    SYSTEM_NOT_READY = 802
    SYSTEM_DRIVER_MISMATCH = 803
    COMPAT_NOT_SUPPORTED_ON_DEVICE = 804
    UNKNOWN = 999


class EventFlag(IntEnum):
    """Each follows CU_EVENT_."""

    BLOCKING_SYNC = 1


class ComputeMode(IntEnum):
    """Each follows CU_COMPUTEMODE_."""

    PROHIBITED = 2
    EXCLUSIVE_PROCESS = 3


_PTX_IS_REFUSED = (Error.NO_BINARY_FOR_GPU, Error.INVALID_PTX, Error.UNSUPPORTED_PTX_VERSION)
_REPAIR = "look for Xid errors in `dmesg`, then drain the node and reset the GPU"
_CAUSES_AND_FIXES: dict[int, tuple[str, str]] = {
    Error.OUT_OF_MEMORY: ("its memory, or the host's, is used up", "see what holds it"),
    Error.DEVICE_UNAVAILABLE: ("it takes no context", _REPAIR),
    Error.NO_DEVICE: ("CUDA cannot open it", "check the permissions of /dev/nvidia*"),
    Error.ECC_UNCORRECTABLE: ("its memory had an uncorrectable error", _REPAIR),
    Error.NVLINK_UNCORRECTABLE: ("an NVLink had an uncorrectable error", _REPAIR),
    Error.JIT_COMPILER_NOT_FOUND: ("the driver's compiler is missing", f"install {COMPILER}"),
    Error.SYSTEM_NOT_READY: (
        "the fabric manager is stopped, or has not set up the NVSwitches",
        "start nvidia-fabricmanager.service, which must have the driver's version",
    ),
    Error.SYSTEM_DRIVER_MISMATCH: (
        f"{LIBRARY} and the kernel module are of different versions",
        f"take any cuda-compat folder out of the library path, or {MISMATCH}",
    ),
    Error.COMPAT_NOT_SUPPORTED_ON_DEVICE: (
        f"{LIBRARY} is from cuda-compat, which this GPU does not support",
        "take that folder out of the library path",
    ),
    Error.UNKNOWN: (
        "the driver gives no cause",
        f"check that nvidia_uvm is loaded and /dev/nvidia-uvm exists; else {_REPAIR}",
    ),
}


class CudaError(NotPassed):
    def __init__(self, call: str, code: int, name: str) -> None:
        self.code = code
        failed = f"{call} failed with error {code} ({name})"
        if code in _PTX_IS_REFUSED:
            super().__init__(UNKNOWN, f"{failed}: the driver does not take nodetune's kernels")
        elif code in _CAUSES_AND_FIXES:
            cause, fix = _CAUSES_AND_FIXES[code]
            super().__init__(FAIL, f"{failed}: {cause}", fix)
        else:
            super().__init__(FAIL, failed, _REPAIR)

    def in_mode(self, mode: int) -> NotPassed:
        """Return the more exact error, if the GPU's compute mode is why it took no context."""
        if self.code == Error.DEVICE_UNAVAILABLE and mode == ComputeMode.EXCLUSIVE_PROCESS:
            return NotPassed(BUSY, "it is in exclusive mode, and another process has it (error 46)")
        if self.code == Error.DEVICE_UNAVAILABLE and mode == ComputeMode.PROHIBITED:
            cause = "its compute mode prohibits all work (error 46)"
            return NotPassed(FAIL, cause, "run `nvidia-smi --compute-mode=DEFAULT`")
        return self


def start(uuids: list[str]) -> Any:
    """Start CUDA for only these GPUs, which get their ordinals in this order.

    Return the library, whose calls raise CudaError. A process can do this once.
    """
    for name in [name for name in os.environ if name.startswith("CUDA_")]:
        del os.environ[name]  # such as one that makes launches wait, or forbids the compiler
    os.environ.update(CUDA_VISIBLE_DEVICES=",".join(uuids), CUDA_CACHE_DISABLE="1")
    try:
        cuda = ctypes.CDLL(LIBRARY)
        calls = [getattr(cuda, name) for name in PROTOTYPES]
    except (OSError, AttributeError) as error:
        hint = "install the driver's compute libraries; a container needs the `compute` capability"
        raise NotPassed(FAIL, f"CUDA does not load ({error})", hint) from None

    def raise_errors(code: int, call: Any, arguments: object) -> int:
        if code and call is not cuda.cuGetErrorName:
            name = result_of(cuda.cuGetErrorName, c_char_p, before=(code,)) or b"unnamed"
            raise CudaError(call.__name__, code, name.decode())
        return code

    for call in calls:
        call.argtypes, call.errcheck = PROTOTYPES[call.__name__], raise_errors
    cuda.cuInit(0)
    if (count := result_of(cuda.cuDeviceGetCount, c_int)) != len(uuids):
        raise NotPassed(FAIL, f"CUDA reports success, but sees {count} of {len(uuids)} GPUs")
    return cuda


def result_of(call: Any, kind: Any, *after: object, before: tuple[object, ...] = ()) -> Any:
    """Make a call that has one output of this kind among its arguments, and return that."""
    result = kind()
    call(*before, ctypes.byref(result), *after)
    return result.value
