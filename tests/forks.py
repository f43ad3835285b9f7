"""Runs Python commands in forks of a process that has already imported nodetune and pyinfra.

The imports are most of a short command's time, and the tests run hundreds. Each fork is a whole
process that exits as usual. tests/cli/test_late.py holds the order of imports in a fresh one.
"""

import atexit
import functools
import gc
import json
import os
import runpy
import socket
import subprocess
import sys
import tempfile
from _socket import socket as plain_socket
from os import fork, waitpid
from pathlib import Path

_LONGEST_REQUEST = 1 << 20
_COMMANDS = ("plan", "apply", "status", "verify", "bake", "why", "compare", "gpu", "bench")
_ENVIRONMENT_AT_IMPORT = dict(os.environ)  # and not that of whichever test comes first


def python(*arguments, cwd=".", input="", patched=True):
    """Runs `python -m MODULE ...` or `python -c CODE ...`, and captures its output as text.

    With `patched`, gevent has patched the process, as it does for pyinfra and for an inventory.
    """
    arguments, server = list(map(str, arguments)), _server(patched)
    with tempfile.TemporaryDirectory() as folder:
        stdin, stdout, stderr = (Path(folder, name) for name in "012")
        stdin.write_text(input)
        server.send(json.dumps([arguments, os.path.abspath(cwd), {**os.environ}, folder]).encode())
        try:
            status = int(server.recv(16))
        except BaseException:  # or the next command would get this one's status
            _server.cache_clear()
            raise
        return subprocess.CompletedProcess(
            arguments, status, stdout.read_text(), stderr.read_text()
        )


def output_of(*arguments, **options):
    """As `python`, for a command that must succeed."""
    done = python(*arguments, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@functools.cache
def _server(patched):
    requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        command = [sys.executable, "-P", __file__, *["patched"] * patched]
        process = subprocess.Popen(command, stdin=theirs, env=_ENVIRONMENT_AT_IMPORT)
    atexit.register(lambda: (requests.close(), process.wait()))
    return requests


def _load(patched):
    from nodetune.cli import group, late
    from nodetune.fleet import bundle

    for name in _COMMANDS:
        group.nodetune.get_command(None, name)
    if patched:
        _ = late.hosts, late.gated, late.verifying, late.live
        import pyinfra_cli.main  # noqa: F401

        import nodetune.facts
        import nodetune.operations  # noqa: F401
    bundle.zipapp()
    gc.freeze()


def _become(arguments, cwd, environment, folder):
    for descriptor in (0, 1, 2):
        os.dup2(os.open(f"{folder}/{descriptor}", os.O_RDWR | os.O_CREAT), descriptor)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    if gevent := sys.modules.get("gevent"):
        gevent.reinit()
    option, program, *rest = arguments
    sys.argv[:] = [option, *rest]
    if option == "-m":
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        exec(program, {"__name__": "__main__"})
    sys.exit()


def _serve():
    _load("patched" in sys.argv)
    # `plain_socket`, `fork` and `waitpid` were taken before gevent could replace them.
    requests = plain_socket(fileno=os.dup(0))
    while request := requests.recv(_LONGEST_REQUEST):
        if not (child := fork()):
            requests.close()
            _become(*json.loads(request))
        requests.send(b"%d" % os.waitstatus_to_exitcode(waitpid(child, 0)[1]))


if __name__ == "__main__":
    _serve()
