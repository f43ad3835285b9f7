"""An apply with nothing to change, beside an Ansible playbook that manages the same files.

It tunes the lab node in the folder that it is given. Needs ansible-core.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import yaml

from nodetune.fleet import bundle
from nodetune.lab.access import HOST
from nodetune.lab.vm import Lab
from nodetune.model import paths

RUNS = 5


def tasks(lab: Lab, folder: Path) -> list[dict]:
    """One task for each file and link, and none for the live settings that nodetune also checks."""
    entries = json.loads(lab.run(f"cat {paths.LEDGER}"))["entries"]
    files = [path for path, entry in entries.items() if entry["kind"] == "file"]
    contents = {paths.PROGRAM: bundle.zipapp(), **{p: lab.run(f"cat {p}").encode() for p in files}}
    found: list[dict] = []
    for number, (path, content) in enumerate(contents.items()):
        (folder / str(number)).write_bytes(content)
        found.append({"copy": {"src": str(folder / str(number)), "dest": path}})
    for link in lab.run(f"ls {paths.enabling_link('nodetune-*')}").split():
        target = f"{paths.UNIT_FOLDER}/{Path(link).name}"
        found.append({"file": {"src": target, "dest": link, "state": "link"}})
    return found


def seconds(command: list, proof: str, environment: dict[str, str]) -> float:
    started = time.monotonic()
    said = subprocess.check_output(command, text=True, stdin=subprocess.DEVNULL, env=environment)
    assert proof in said, said
    return time.monotonic() - started


def compare(lab: Lab, folder: Path) -> None:
    programs = Path(sys.executable).parent
    ours = [programs / "nodetune", "apply", lab.inventory, "--reboot", "--yes"]
    subprocess.run(ours, check=True)
    play = {"hosts": "all", "gather_facts": False, "become": True, "tasks": tasks(lab, folder)}
    (folder / "play.yaml").write_text(yaml.safe_dump([play]))
    ansible = [programs / "ansible-playbook", "-i", f"{HOST},", "-u", "lab", folder / "play.yaml"]
    environment = {
        **os.environ,
        "ANSIBLE_HOME": str(folder),
        "ANSIBLE_PIPELINING": "1",
        "ANSIBLE_PYTHON_INTERPRETER": bundle.NODE_PYTHON,
        "ANSIBLE_SSH_COMMON_ARGS": f"-F {lab.ssh_config}",
    }
    runs = [
        (seconds(ours, "unchanged", environment), seconds(ansible, "changed=0", environment))
        for _ in range(RUNS)
    ]
    mine, other = zip(*runs, strict=True)
    for name, times in (("nodetune", mine), (f"Ansible, {len(play['tasks'])} tasks", other)):
        print(f"{name}: {statistics.median(times):.1f} s ({min(times):.1f}-{max(times):.1f})")
    print(f"ratio: {statistics.median(other) / statistics.median(mine):.1f}x")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        compare(Lab(Path(sys.argv[1])), Path(scratch))
