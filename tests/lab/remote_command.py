"""Runs a command through nodetune's own connection, in a process that gevent may patch."""

import json
import subprocess
import sys

# Runs a command on the inventory's host, with `input` on its standard input.
RUN = """
import json, sys
from nodetune.fleet import pyinfra_inventory, parallel
remotes = pyinfra_inventory.load(sys.argv[1])
[found] = parallel.each(remotes, lambda r: r.run(sys.argv[2], "input")).values()
print(json.dumps(found, default=str))
"""


def run_on(hosts, command, **options):
    printed = subprocess.check_output([sys.executable, "-c", RUN, hosts, command], **options)
    return json.loads(printed)
