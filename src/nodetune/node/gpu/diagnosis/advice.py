"""The next step for each finding."""

import re

_TIERS = (
    "Turn tiers on with `nodetune apply --profile`, naming the node's own profile, or "
    "`tiers-only` if it is untuned. `nodetune status` then names whatever still keeps the pod "
    "from being protected."
)
_RECORD_DRAM = "Record DRAM activity with `dcgmi dmon -e 203,1005`, or use a profiler."

IDLE = "Free the GPU, or let `nodetune cluster serve` reclaim it."
IDLE_BRIEFLY = "But first watch it for longer: bursts can be minutes apart."
IDLE_IN_GLIMPSES = (
    "A reading covers a second at most, so shorter bursts may lie between these: "
    "`nvidia-smi dmon -s u` would show them."
)
IDLE_AND_SPINNING = (
    "One thread spins and sends it nothing, as in an idle server that polls for requests. "
    "Preprocessing would look the same only if it had produced no batch in all this time."
)
UNSEEN = "Samples cover {:.0%} of the window, so it may have worked unseen."
LITTLE_WORK = "It has a little work, too brief or too light to show a limit."
TOO_FEW = "Sample for longer, and check the driver."
NONE_KNOWN = (
    "Check the driver. A GPU in MIG mode reports no utilization: record its instances with "
    "`dcgmi dmon -e 1001,1005`, or dcgm-exporter."
)
STOPPED = (
    "Unless it was removed or its recorder was stopped, look for Xid errors in `dmesg`, and run "
    "`nodetune verify`. A lost GPU needs a reset or a reboot."
)

STARVED = f"{_TIERS} More GPUs will not help."
THROTTLED = "Raise or remove the pod's CPU limit, which no tier lifts. More GPUs will not help."
WAITED = f"Its pod was starved of CPU at times, by its own CPU limit or by neighbours. {_TIERS}"
FULL_BUT_WAITING = (
    "It looks full, but its pod's CPU wait is {:.0f}%, and a kernel that waits for a late peer "
    "counts as busy. Remove the wait, then compare the job's throughput."
)
CPU_BOUND = (
    "Spread the pod's preprocessing over more threads, or move it to the GPU. "
    "Neither tiers nor more GPUs will help."
)
SPINS_OR_PREPARES = (
    "The GPU is unused while a thread is busy. If that is an idle server that spins as it polls "
    "for requests, free the GPU. If it is preprocessing, spread it over more threads. "
    "The server's request count tells which, or 5 minutes of samples with PCIe traffic."
)
PCIE_BOUND = (
    "Send fewer bytes: smaller types, decoding on the GPU, data that stays there. "
    "`nodetune verify` checks the link's width. More GPUs will not help."
)
UNMEASURED = (
    "The cause may be in what was not measured: {}. "
    "`nodetune gpu diagnose INVENTORY` records these on the node, while a pod uses the GPU."
)
NOTHING_FULL = (
    "Nothing measured is full. It may have few requests, or wait for storage or the network."
)
VIDEO = "Its work is on the video encoder or decoder, which have room for more streams."
VIDEO_BOUND = "Its video encoder or decoder is full. Use a faster preset, or more GPUs."

WELL_FED = "The GPU is well fed."
GPU_IS_THE_LIMIT = "The GPU itself is the limit."
COMPUTE_BOUND = "Only less work, or more or faster GPUs, will help."
MEMORY_BOUND = "Move fewer bytes for each result: larger batches, quantization, fused kernels."
BY_MEMORY_UTILIZATION = (
    "That rests on memory utilization, which is weaker evidence: it counts the time in which "
    f"memory was in use, and not its bandwidth. {_RECORD_DRAM}"
)
NO_MEMORY_FIGURES = (
    "Telling compute from memory bandwidth takes DRAM activity, or at least nvidia-smi's "
    f"utilization.memory. {_RECORD_DRAM}"
)
CLOCK_LIMITED = "Check its cooling, power limit and application clocks with `nvidia-smi -q`."
SLOWED = f"It was slowed at times. {CLOCK_LIMITED}"
HUNG = (
    "A kernel runs but moves no data, as in a hung collective that waits for another rank. "
    "If the job makes no progress, look for the rank that is not busy, and at NCCL's log."
)


def for_processes(text: str) -> str:
    """Reword advice for a GPU that no pod holds, where there are no tiers."""
    more_cpus = (
        "Give it more CPUs, as with Slurm's --cpus-per-task, or run less beside it: "
        "`top` shows what else uses them."
    )
    return re.sub(r"\bpod\b", "job", text.replace(_TIERS, more_cpus))
