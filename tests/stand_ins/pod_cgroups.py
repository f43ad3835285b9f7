"""A stand-in for a node's pods: real processes, in real child cgroups of the machine's own v2 tree.

A folder stands for the node's root, and holds the agent's list of the pods.
"""

import contextlib
import os
import re
import subprocess
import sys
import time
import uuid
from pathlib import Path

from nodetune.model import paths
from nodetune.model.pod import Pod
from nodetune.node.tiers.agent.status_file import AgentStatus
from nodetune.node.tiers.tier_mode import Mode

SPIN = "while True: pass"


def own_cgroup():
    """Returns this process's v2 cgroup if pods can be made below it, or else None."""
    mount = re.search(r"(?m)^\S+ (\S+) cgroup2 rw", Path("/proc/mounts").read_text())
    own = re.search(r"(?m)^0::(.*)$", Path("/proc/self/cgroup").read_text())
    folder = Path(mount[1] + own[1]) if mount and own else None
    return folder if folder and os.geteuid() == 0 and os.access(folder, os.W_OK) else None


class PodCgroups:
    def __init__(self, root):
        self.root, self._pods, self._processes = root, {}, []
        self.top = own_cgroup() / f"nodetune-test-{uuid.uuid4().hex[:8]}"
        self.top.mkdir()
        for folder in ("sys/fs", "run/systemd/units", "run/nodetune-recorder"):
            (root / folder).mkdir(parents=True, exist_ok=True)
        for folder in (paths.AGENT_FOLDER, paths.RECORDER_FOLDER):
            Path(f"{root}{folder}").mkdir(parents=True, exist_ok=True)
        (root / "sys/fs/cgroup").symlink_to(self.top)
        (root / "proc").symlink_to("/proc")
        Path(f"{root}{paths.invocation_link(paths.AGENT_UNIT)}").symlink_to("1")

    def add_pod(self, name, tier="normal", has_gpu=False):
        """Returns the cgroup of its container."""
        uid = str(uuid.uuid4())
        pod = Pod(uid, "jobs", name, f"kubepods/burstable/pod{uid}", {}, gpus=["GPU-a"] * has_gpu)
        self._pods[name] = pod, tier
        (self.top / pod.cgroup / "main").mkdir(parents=True)
        status = AgentStatus(True, list(self._pods.values()), Mode("raise", ""))
        Path(f"{self.root}/status").write_text(status.dump())
        os.replace(f"{self.root}/status", f"{self.root}{paths.AGENT_STATUS}")
        return f"{pod.cgroup}/main"

    def start(self, cgroup, program, cpus=None):
        """Runs Python code, or a command's words."""
        (self.top / cgroup).mkdir(parents=True, exist_ok=True)

        def place():
            (self.top / cgroup / "cgroup.procs").write_text("0")
            os.sched_setaffinity(0, cpus or os.sched_getaffinity(0))

        words = [sys.executable, "-SIc", program] if isinstance(program, str) else program
        process = subprocess.Popen(words, preexec_fn=place, stdout=subprocess.PIPE, text=True)
        self._processes.append(process)
        return process

    def close(self):
        (self.top / "cgroup.kill").write_text("1")
        for process in self._processes:
            process.communicate()
        for _ in range(500):
            for folder, _, _ in os.walk(self.top, topdown=False):
                with contextlib.suppress(OSError):  # an orphan has yet to be reaped
                    os.rmdir(folder)
            if not self.top.exists():
                return
            time.sleep(0.01)
        raise AssertionError(f"{self.top} is still there")
