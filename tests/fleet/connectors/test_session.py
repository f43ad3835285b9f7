"""A session with its real relay and server, as plain processes in place of a pod and a unit."""

import json
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import pytest
import tenacity

from nodetune.fleet import bundle
from nodetune.fleet.connectors import session as client
from nodetune.fleet.connectors.own_node import ProcessStream
from nodetune.kube import retry
from nodetune.model.errors import NodetuneError, Unreachable
from nodetune.node import session as node_side
from nodetune.node.apply import lock
from tests.stand_ins.pauses import skip_pauses

SOURCE = Path(node_side.__file__).read_text().replace("_CHECK_S = 1", "_CHECK_S = 0.05")


class StandInRoute:
    """Starts the server itself, where a node has systemd do that."""

    def __init__(self, root, source=SOURCE):
        self.root, self.source, self.servers, self.streams = root, source, [], []
        self.pod_uids = ["uid-1"]
        self.start_server()

    def start_server(self):
        (self.root / "run").mkdir(exist_ok=True)
        self.folder = tempfile.mkdtemp(prefix=node_side.UNIT_PREFIX, dir=self.root / "run")
        self.servers.append(subprocess.Popen(node_side.server_command(self.source, self.folder)))

    def open(self, session):
        program = f"import sys; sys.stdin.buffer.readline(); exec({SOURCE!r})"
        command = [sys.executable, "-c", f"{program}; relay_to({self.folder!r})"]
        self.streams.append(ProcessStream(command))
        return self.streams[-1]

    def cut(self):
        self.streams[-1]._process.kill()

    def close(self):
        pass


@pytest.fixture
def start(monkeypatch):
    monkeypatch.setattr(retry, "BACKOFF", tenacity.wait_fixed(0.02))
    started = []
    # A socket's path must be short.
    with tempfile.TemporaryDirectory() as root:

        def start_one(**options):
            route = StandInRoute(Path(root), **options)
            started.append((client.Session(route), route))
            started[-1][0].open()
            return started[-1]

        yield start_one
        for session, route in started:
            session.close()
            for server in route.servers:
                server.kill()
                server.wait()


def once_it_exists(path, then):
    def wait():
        while not path.exists():
            time.sleep(0.01)
        then()

    threading.Thread(target=wait, daemon=True).start()


def until_it_exists(path):
    # pytest may remove the folder before the loop has seen the file.
    return f"until [ -e {path} -o ! -d {path.parent} ]; do sleep 0.02; done"


def take_lock(session, root):
    command = bundle.command(lock.acquire.bind(str(root)))
    done = session.run(command.replace(bundle.NODE_PYTHON, sys.executable, 1))
    return bundle.answer(lock.acquire, done.stdout.decode(), done.stderr.decode())


def test_any_bytes_and_the_exit_status_come_through(start):
    content = bytes(range(256)) * 8192
    done = start()[0].run("cat; echo '$HOME %n' >&2; exit 7", content)
    assert done == (7, content, b"$HOME %n\n")


def test_a_command_whose_stream_is_cut_runs_once_and_gives_its_result(start, tmp_path):
    session, route = start()
    once_it_exists(tmp_path / "runs", lambda: (route.cut(), (tmp_path / "cut").touch()))
    command = f"echo ran >> {tmp_path}/runs; {until_it_exists(tmp_path / 'cut')}; echo done"
    assert session.run(command).stdout == b"done\n"
    assert ((tmp_path / "runs").read_text(), len(route.streams)) == ("ran\n", 2)


def test_a_command_is_not_run_again_on_a_node_that_restarted(start, tmp_path):
    session, route = start()

    def restart():
        route.start_server()
        route.servers[0].kill()

    once_it_exists(tmp_path / "runs", restart)
    with pytest.raises(Unreachable, match="restarted"):
        session.run(f"echo ran >> {tmp_path}/runs; sleep 3")
    assert session.run(f"cat {tmp_path}/runs").stdout == b"ran\n"


def test_a_restart_between_commands_loses_none(start):
    session, route = start()
    route.start_server()
    route.servers[0].kill()
    route.servers[0].wait()
    assert session.run("echo back").stdout == b"back\n"


def test_the_node_knows_each_pod_of_the_run_before_a_command_runs(start):
    session, route = start()

    def known():
        return session.run(f"cat {route.folder}/pod-uid").stdout

    assert known() == b"uid-1\n"
    session.drop()
    assert known() == b"uid-1\n"
    route.pod_uids = ["uid-2"]
    session.drop()
    assert known() == b"uid-1\nuid-2\n"
    route.start_server()
    route.servers[0].kill()
    route.servers[0].wait()
    assert known() == b"uid-2\n"


def test_a_daemon_does_not_hold_up_its_command(start, tmp_path):
    done = start()[0].run(f"({until_it_exists(tmp_path / 'end')}) & echo started")
    (tmp_path / "end").touch()
    assert done.stdout == b"started\n"


def test_a_command_past_its_timeout_or_the_output_limit_is_ended(start):
    session, _ = start(source=SOURCE.replace("MOST_MIB = 64", "MOST_MIB = 1"))
    with pytest.raises(TimeoutError):
        session.run("sleep 600", timeout_s=0.1)
    with pytest.raises(NodetuneError, match="over the limit of 1 MiB"):
        session.run("head -c 2000000 /dev/zero; sleep 600")


def test_the_lock_outlasts_a_stream_and_ends_with_the_session(start):
    (first, route), (second, _) = start(), start()
    take_lock(first, route.root)
    route.cut()
    first.run("sleep 0.2")
    with pytest.raises(NodetuneError, match="another run is changing this node"):
        take_lock(second, route.root)
    first.close()
    take_lock(second, route.root)
    assert route.servers[0].wait() == 0


def test_the_next_run_waits_for_the_last_command_of_a_controller_that_died(start, tmp_path):
    dying, route = start(source=SOURCE.replace("GRACE_S = 120", "GRACE_S = 2"))
    following, _ = start()
    take_lock(dying, route.root)
    dying._closed.set()
    job = {"job": 9, "command": f"touch {tmp_path}/began; sleep 2; touch {tmp_path}/finished"}
    route.streams[-1].send(json.dumps({**job, "stdin": "", "timeout_s": 0}).encode() + b"\n")
    once_it_exists(tmp_path / "began", dying.drop)
    while not list(Path(route.folder).glob("silent-*")) or not (tmp_path / "began").exists():
        time.sleep(0.05)
    take_lock(following, route.root)
    assert (tmp_path / "finished").exists()


class StandInCuttingProxy:
    """A route whose streams open and greet, and are cut at each command but those in `answers`."""

    def __init__(self, answers):
        self.pod_uids, self.opened, self._answers = [], 0, answers

    def open(self, session):
        self.opened += 1
        assert self.opened < 1000, "it reconnects without end"
        return self

    def send(self, content):
        self._is_command = b'{"job"' in content[:6]

    def receive(self, timeout_s):
        answer = next(self._answers, None) if self._is_command else {"instance": "one"}
        if answer is None:
            raise ConnectionError("the stream was cut")
        return json.dumps(answer).encode() + b"\n"

    def close(self):
        pass


@pytest.fixture
def slept(monkeypatch):
    return skip_pauses(monkeypatch)


def test_a_stream_that_is_cut_at_each_command_is_opened_ever_more_slowly_and_given_up(slept):
    route = StandInCuttingProxy(iter([]))
    with pytest.raises(Unreachable, match="the stream was cut"):
        client.Session(route).run("true")
    assert (len(slept), 600 <= sum(slept) <= 610) == (route.opened - 1, True)
    assert (route.opened < 100, len(set(slept))) == (True, len(slept))


def test_an_answer_to_the_command_starts_the_pauses_and_the_deadline_again(slept):
    cuts, done = [None] * 50, {"status": 0, "stdout": "", "stderr": ""}
    route = StandInCuttingProxy(iter([*cuts, {"running": True}, *cuts, done]))
    assert client.Session(route).run("true").status == 0
    assert (sum(slept) > 600, slept[50] < 1 < slept[49]) == (True, True)


def test_a_suspended_session_keeps_its_server_and_no_stream(start, monkeypatch):
    monkeypatch.setattr(client, "POLL_S", 0.01)
    monkeypatch.setattr(client, "_SUSPENDED_S", 0.2)
    session, route = start()
    session.suspend()
    suspended_at = time.monotonic()
    while len(route.streams) < 2 or route.streams[1]._process.returncode is None:
        assert time.monotonic() < suspended_at + 60
        time.sleep(0.01)
    assert time.monotonic() > suspended_at + 0.15
    assert session.run("echo back").stdout == b"back\n"
