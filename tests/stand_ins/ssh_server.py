"""A stand-in for many hosts' sshd, on loopback. It never executes what it is sent.

It finds the function that a command names, and sends back a stored answer. The user name is
`NODE` or `NODE+FAULT`: whose answers to give, and how to misbehave. tests/stand_ins/fleet.py
starts it.
"""

# ruff: noqa: E402
from gevent import monkey

monkey.patch_all()

import base64
import contextlib
import json
import logging
import re
import resource
import socket
import sys
import zlib
from functools import cache
from pathlib import Path

import gevent
import paramiko
from gevent.event import Event
from gevent.server import StreamServer

FOLDER = Path(sys.argv[1])
HOST_KEY = paramiko.Ed25519Key(filename=str(FOLDER / "key"))
NOISE = {
    "title": b"\x1b]0;ops@gpu-1\x07",
    "latin-1": "Willkommen, gr\xfc\xdf Gott\n".encode("latin-1"),
}


def freeze():
    Event().wait()


@cache
def target_of(command):
    """The packed call is the longest word of the command."""
    words = re.findall(r"[A-Za-z0-9+/=]{200,}", command)
    if not words:
        return None
    _, module, function, _ = json.loads(zlib.decompress(base64.b64decode(max(words, key=len))))
    return f"{module}:{function}"


@cache
def answer_line(node, target):
    answers = json.loads((FOLDER / f"{node}.json").read_text())
    answer = answers.get(target, {"error": f"the stand-in has no answer to {target}"})
    packed = base64.b64encode(zlib.compress(json.dumps(answer).encode()))
    return b"nodetune-answer:" + packed + b"\n"


class Host(paramiko.ServerInterface):
    def __init__(self, transport):
        self.transport = transport
        self.node = self.fault = ""

    def get_allowed_auths(self, username):
        return "publickey"

    def check_auth_publickey(self, username, key):
        self.node, _, self.fault = username.partition("+")
        self.freeze_at("auth")
        self.record(login=username)
        return paramiko.AUTH_SUCCESSFUL

    def check_channel_request(self, kind, chanid):
        self.freeze_at("channel")
        return paramiko.OPEN_SUCCEEDED

    def check_channel_direct_tcpip_request(self, chanid, origin, destination):
        """As a jump host, it leads only back to itself."""
        gevent.spawn(lambda: serve_ssh(self.transport.accept(), None))
        return paramiko.OPEN_SUCCEEDED

    def check_global_request(self, kind, msg):
        self.freeze_at("output")
        return False

    def check_channel_exec_request(self, channel, command):
        self.freeze_at("exec")
        gevent.spawn(self.respond, channel, command.decode())
        return True

    def record(self, **event):
        if self.fault == "recorded":
            with (FOLDER / "record").open("a") as file:
                print(json.dumps(event), file=file)

    def freeze_at(self, stage):
        if self.fault == f"frozen-{stage}":
            freeze()

    def respond(self, channel, command):
        with contextlib.suppress(OSError, EOFError):
            self.freeze_at("stdin")
            stdin = b"".join(iter(lambda: channel.recv(1 << 20), b""))
            self.record(command=command, stdin=stdin.decode())
            self.freeze_at("output")
            target = target_of(command)
            if target and self.fault == f"frozen-{target.partition(':')[2]}":
                (FOLDER / "frozen").touch()
                freeze()
            self.misbehave(channel)
            if echoed := re.search(r"(?:sh -c '|&& )echo (\S+) &&", command[:400]):
                channel.sendall(f"{echoed[1]}\n".encode())
            channel.sendall(self.output(command, target))
            channel.shutdown_write()
            self.freeze_at("exit")
            channel.send_exit_status(0)
            channel.close()

    def misbehave(self, channel):
        channel.sendall(NOISE.get(self.fault, b""))
        channel.sendall_stderr(NOISE.get(self.fault, b""))
        if self.fault == "slow":
            gevent.sleep(2)
        while self.fault == "trickle":
            channel.sendall(b".")
            gevent.sleep(0.1)
        while self.fault in ("flood", "flood-stderr"):
            (channel.sendall if self.fault == "flood" else channel.sendall_stderr)(b"y" * 32000)
        if self.fault == "cut-off":
            channel.sendall(b"nodetune-answer:eJy")
            self.transport.close()

    def output(self, command, target):
        if target is None:
            return b""
        privileged = "sudo -H" in command[:400]
        node = f"{self.node}-as-root" if self.fault == "needs-sudo" and privileged else self.node
        line = answer_line(node, target)
        return line[: len(line) // 8 * 4] + b"\n" if self.fault == "truncated" else line


def serve_ssh(connection, address):
    with contextlib.suppress(OSError, EOFError, paramiko.SSHException):
        transport = paramiko.Transport(connection)
        transport.add_server_key(HOST_KEY)
        transport.start_server(server=Host(transport))
        transport.join()


def serve_silence(connection, address):
    with contextlib.suppress(OSError):
        while connection.recv(4096):
            pass


def serve_endless_banner(connection, address):
    with contextlib.suppress(OSError):
        while True:
            connection.sendall(b"S")
            gevent.sleep(0.1)


def main():
    logging.getLogger("paramiko").addHandler(logging.NullHandler())
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    handlers = {
        "": serve_ssh,
        "frozen-banner": serve_silence,
        "trickle-banner": serve_endless_banner,
    }
    servers = {fault: StreamServer(("127.0.0.1", 0), serve) for fault, serve in handlers.items()}
    for server in servers.values():
        server.start()
    ports = {fault: server.server_port for fault, server in servers.items()}
    # With its backlog full, a listener drops further connections' first packets.
    full = socket.create_server(("127.0.0.1", 0), backlog=0)
    with socket.create_connection(full.getsockname()):
        print(json.dumps({**ports, "frozen-connect": full.getsockname()[1]}), flush=True)
        gevent.socket.wait_read(sys.stdin.fileno())


if __name__ == "__main__":
    main()
