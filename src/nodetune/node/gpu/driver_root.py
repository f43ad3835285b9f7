"""Reaches the GPU Operator's driver, which is in no folder that the loader searches."""

from __future__ import annotations

import ctypes
import glob
import os

_OPERATOR_ROOT, _LIBRARY_FOLDERS = "/run/nvidia/driver", ("lib/*-linux-gnu", "lib64")


def load(root: str, *libraries: str) -> list[str]:
    """Load its libraries, which are then found by their names. Return why any would not load."""
    causes = []
    for library in libraries:
        for folder in _LIBRARY_FOLDERS:
            for path in glob.glob(f"{root}{_OPERATOR_ROOT}/usr/{folder}/{library}"):
                try:
                    ctypes.CDLL(path)
                except OSError as error:
                    causes.append(str(error))
    return causes


def enter(root: str) -> list[str]:
    """Make its folder the root of the process, if it has the device nodes. Return why that failed.

    They may be only there, and the libraries look for them in /dev.
    """
    if os.path.exists(f"{root}{_OPERATOR_ROOT}/dev/nvidiactl"):
        try:
            os.chroot(root + _OPERATOR_ROOT)
            os.chdir("/")
        except PermissionError:
            return [f"it may not enter {_OPERATOR_ROOT}: run `nodetune apply` with its profile"]
    return []
