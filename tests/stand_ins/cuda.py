"""A stand-in for all of NVIDIA's driver: libcuda, beside the stand-in for NVML."""

import importlib.metadata
import struct
from pathlib import Path

from tests.stand_ins.nvml import StandInGpus, compiled

# Where `wrong`, `hangs` and `crashes` strike, and what `does_nothing` leaves out.
IN_COMPUTE, IN_MEMORY, IN_HOST_COPY, IN_PEER_COPY, IN_INIT = range(1, 6)
KERNELS, COPIES, EVERYTHING = range(1, 4)
# In the order of cuda.c.
_HEALTHY = {
    "present": 1, "init_error": 0, "context_error": 0, "module_error": 0, "launch_error": 0,
    "capability": 80, "compute_mode": 0, "link_gb_s": 25, "far_cpu": -1, "memory_gb_s": 1300,
    "peer_gb_s": 270, "compute_ms": 40, "wrong": 0, "hangs": 0, "crashes": 0, "does_nothing": 0,
}  # fmt: skip


def of_nvidia(package, name):
    """Return a file of one of NVIDIA's wheels, which the `dev` extra installs."""
    return next(Path(f.locate()) for f in importlib.metadata.files(package) if f.name == name)


def header():
    return of_nvidia("nvidia-cuda-runtime-cu12", "cuda.h")


class StandInDriver(StandInGpus):
    def __init__(self, root):
        super().__init__(root)
        self.cuda = self.library.with_name("libcuda.so.1")
        self.cuda_state = self.library.with_name("cuda-state")
        self.cuda.write_bytes(compiled("cuda.c", self.cuda.name, "-O1", "-I", header().parent))

    def load_driver(self, *gpus):
        """Each GPU is how it differs from a healthy, idle one, in the fields of either library."""
        of_nvml = [{k: v for k, v in gpu.items() if k not in _HEALTHY} for gpu in gpus]
        super().load_driver(*({"busy": 0, **gpu} for gpu in of_nvml))
        values = [gpu.get(name, usual) for gpu in gpus for name, usual in _HEALTHY.items()]
        self.cuda_state.touch()
        with self.cuda_state.open("r+b") as file:
            file.write(struct.pack(f"{len(values)}q", *values))
