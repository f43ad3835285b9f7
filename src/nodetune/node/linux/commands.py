"""Runs the node's own programs."""

from __future__ import annotations

import os
import subprocess

from nodetune.model.errors import NodetuneError

_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def run(command: list[str], timeout_s: float = 600) -> str:
    environment = {"PATH": f"{os.environ.get('PATH', '/bin')}:{_SYSTEM_PATH}", "LC_ALL": "C"}
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=environment,
            timeout=timeout_s,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise NodetuneError(f"`{' '.join(command)}` did not run: {error}") from None
    if done.returncode:
        stderr = done.stderr.decode(errors="replace").strip()[-1000:]
        raise NodetuneError(f"`{' '.join(command)}` failed: {stderr}")
    return done.stdout.decode(errors="replace")


def unit_property(unit: str, name: str) -> str:
    return run(["systemctl", "show", "--value", f"--property={name}", unit], 30).strip()
