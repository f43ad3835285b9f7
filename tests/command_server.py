"""Runs `nodetune` in forks of a process that has already imported it.

The imports are most of a short command's time, and the tests run hundreds. Each fork is a whole
process that exits as usual. tests/cli/test_late.py holds the order of imports in a fresh one.
"""

import gc
import importlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from _socket import socket as plain_socket
from os import fork, waitpid

_LONGEST_REQUEST = 1 << 20
_COMMANDS = ("plan", "apply", "status", "verify", "bake", "why", "compare", "gpu", "bench")


class CommandServer:
    def __init__(self, reaches_hosts):
        """With `reaches_hosts`, gevent has patched the process, as it does for an inventory."""
        self._requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            command = [sys.executable, "-P", __file__, *["hosts"] * reaches_hosts]
            self._process = subprocess.Popen(command, stdin=theirs)

    def run(self, arguments, cwd=None):
        with tempfile.TemporaryDirectory() as folder:
            request = [arguments, os.path.abspath(cwd or "."), dict(os.environ), folder]
            self._requests.send(json.dumps(request).encode())
            status = int(self._requests.recv(16))
            with open(f"{folder}/1") as stdout, open(f"{folder}/2") as stderr:
                return subprocess.CompletedProcess(arguments, status, stdout.read(), stderr.read())

    def close(self):
        self._requests.close()
        self._process.wait()


def _load(reaches_hosts):
    from nodetune.cli import group, late

    for name in _COMMANDS:
        group.nodetune.get_command(None, name)
    if reaches_hosts:
        _ = late.hosts, late.gated, late.verifying, late.live
    importlib.import_module("nodetune.fleet.bundle").zipapp()
    gc.freeze()
    return group.main


def _become_command(arguments, cwd, environment, folder):
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for descriptor in (1, 2):
        os.dup2(os.open(f"{folder}/{descriptor}", os.O_WRONLY | os.O_CREAT), descriptor)
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure()  # it is another file now
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    sys.argv[1:] = arguments
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if gevent := sys.modules.get("gevent"):
        gevent.reinit()


def _serve():
    # `plain_socket`, `fork` and `waitpid` were taken before gevent could replace them.
    main, requests = _load("hosts" in sys.argv), plain_socket(fileno=os.dup(0))
    while request := requests.recv(_LONGEST_REQUEST):
        if not (child := fork()):
            requests.close()
            _become_command(*json.loads(request))
            main()
        requests.send(b"%d" % os.waitstatus_to_exitcode(waitpid(child, 0)[1]))


if __name__ == "__main__":
    _serve()
