"""What the operator has allowed a rollout to do."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal


@dataclass(frozen=True)
class Options:
    reboot: bool = False
    reboot_timeout: int = 900
    max_unavailable: int = 1
    drain: bool = True
    drain_timeout: int = 600
    gpu_pods: Literal["defer", "wait", "evict"] = "defer"
    gpu_timeout: int = 86400
    evict_unmanaged: bool = False
    delete_emptydir_data: bool = False
    kubeconfig: Path | None = None
    context: str | None = None
    diff: bool = False  # keep each file's diff for the report
