"""What a command loads before it knows whether it will reach a host."""

import subprocess
import sys

import pytest

from nodetune.cli import late

# `cluster` reaches no host, so it may load its client at once.
LOAD_COMMANDS = """
import socket, sys
from nodetune.cli import group, late
for name in set(group.nodetune.list_commands(None)) - {"cluster"}:
    group.nodetune.get_command(None, name)
print(*sorted({"gevent", "httpx", "numpy", "paramiko", "pyinfra"} & set(sys.modules)))
for name in sys.argv[1:]:
    getattr(late, name)
    print(name, socket.socket.__module__.startswith("gevent"))
"""


@pytest.mark.parametrize(
    ("names", "is_patched"),
    [
        (["mounted_image", "prometheus", "recordings"], False),
        (["cluster_inventory", "gated", "hosts", "live", "verifying"], True),
    ],
)
def test_only_work_on_hosts_patches_the_process_and_nothing_loads_before_it(names, is_patched):
    command = [sys.executable, "-c", LOAD_COMMANDS, *names]
    done = subprocess.run(command, capture_output=True, text=True)
    loaded_early, *lines = done.stdout.splitlines()
    assert (loaded_early, done.stderr) == ("", "")  # gevent warns where it comes too late
    assert lines == [f"{name} {is_patched}" for name in names]


def test_a_module_that_is_not_listed_is_no_attribute():
    assert not hasattr(late, "rollout")
