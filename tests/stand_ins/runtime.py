"""A stand-in for containerd's side of NRI, over a real socket, with plain files for cgroups.

Its messages go through the protobuf library, so that the agent's own codec is held against it.
"""

import contextlib
import json
import os
import shutil
import socket
import struct
import subprocess
import sys
import time
import uuid

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from nodetune.fleet import bundle
from nodetune.model import paths
from tests.stand_ins import checkpoints
from tests.stand_ins.kubelet import StandInKubelet

# Field numbers and types; `*` repeats. A map travels as its repeated entries.
_SCHEMA = {
    "Entry": "key=1:string value=2:string",
    "Named": "name=1:string",
    "LinuxPod": "cgroup_parent=3:string",
    "Pod": "id=1:string name=2:string uid=3:string namespace=4:string labels=5:*Entry "
    "annotations=6:*Entry linux=8:LinuxPod pid=9:uint32",
    "LinuxContainer": "devices=2:*Named",
    "Container": "id=1:string pod_sandbox_id=2:string env=8:*string linux=11:LinuxContainer "
    "created_at=14:int64 CDI_devices=20:*Named",
    "Register": "plugin_name=1:string plugin_idx=2:string",
    "Configured": "events=2:int32",
    "Synchronize": "pods=1:*Pod containers=2:*Container more=3:bool",
    "Synchronized": "more=2:bool",
    "PodCall": "pod=1:Pod container=2:Container",
    "StateChange": "event=1:int32 pod=2:Pod container=3:Container",
    "Status": "code=1:int32 message=2:string",
    "Request": "service=1:string method=2:string payload=3:bytes timeout_nano=4:int64",
    "Response": "status=1:Status payload=2:bytes",
}
_AGENT = """
import json, sys
sys.path.insert(0, sys.argv[1] + "/nodetune-node")
from nodetune.model.cpuset import CpuSet
from nodetune.model.profile import Metrics, Profile, Tiers
from nodetune.node.tiers.agent import service
for name, seconds in json.loads(sys.argv[4]).items():
    setattr(service, f"_{name.upper()}", seconds)
tiers = Tiers(placement="gpu-local" if sys.argv[3] else "none")
profile = Profile(tiers=tiers, metrics=Metrics(port=int(sys.argv[2])))
service.Agent(profile, sys.argv[1], reserved=CpuSet.parse(sys.argv[3])).run()
"""


def _message_classes():
    field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="stand_in.proto", syntax="proto3")
    for name, fields in _SCHEMA.items():
        message = file.message_type.add(name=name)
        for described in fields.split():
            label, number, kind = described.replace("=", ":").split(":")
            added = message.field.add(name=label, number=int(number))
            added.label = field.LABEL_REPEATED if kind[0] == "*" else field.LABEL_OPTIONAL
            if (kind := kind.lstrip("*")) in _SCHEMA:
                added.type, added.type_name = field.TYPE_MESSAGE, f".{kind}"
            else:
                added.type = getattr(field, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {
        name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name)) for name in _SCHEMA
    }


MESSAGES = _message_classes()


class StandInRuntime:
    def __init__(self, root, kubelet="v1.34.3", kernel="6.12.0"):
        self.kubelet = StandInKubelet(root, kernel)
        if kubelet:
            self.kubelet.install(kubelet)
            self.kubelet.start()
        self.root, self.agent, self.connection, self._stream = root, None, None, 1
        self.reserved = ""  # with any such CPUs, the agent places pods
        for folder in ("/run/nri", paths.AGENT_FOLDER):
            os.makedirs(f"{root}{folder}")
        (root / "nodetune-node").write_bytes(bundle.zipapp())
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(f"{root}{paths.NRI_SOCKET}")
        self._listener.listen()
        self._listener.settimeout(30)
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.metrics_port = probe.getsockname()[1]

    def place_pods(self, nodes, reserved):
        """Gives the node these NUMA nodes' CPUs, a static CPU manager and placement."""
        self.reserved, every = reserved, ",".join(nodes)
        for name in ("online", "possible"):
            self.kubelet.write(f"/sys/devices/system/cpu/{name}", every)
        for number, cpus in enumerate(nodes):
            self.kubelet.write(f"/sys/devices/system/node/node{number}/cpulist", cpus)
        self.kubelet.write(checkpoints.CPUS, checkpoints.cpus(every))

    def start_agent(self, **periods):
        """`periods` replace the agent's own, such as `reconcile_s`."""
        self.kill_agent()
        command = [sys.executable, "-IS", "-c", _AGENT, self.root, str(self.metrics_port)]
        command += [self.reserved, json.dumps(periods)]
        # These keep the agent from asking the containerd and systemd of the machine.
        for name in ("ctr", "systemctl"):
            self.kubelet.write(f"/bin/{name}", "#!/bin/sh\nexit 1\n").chmod(0o755)
        self.agent = subprocess.Popen(command, env={"PATH": f"{self.root}/bin"})

    def kill_agent(self):
        if self.agent:
            self.agent.kill()
            self.agent.wait()

    def close(self):
        self.kill_agent()
        for opened in filter(None, (self.connection, self._listener)):
            opened.close()

    def accept_silently(self):
        connection, _ = self._listener.accept()
        connection.settimeout(30)
        return connection

    def accept(self, pods=(), containers=()):
        """Takes the agent through registration, and returns the events that it asks for."""
        if self.connection:
            self.connection.close()
        self.connection = self.accept_silently()
        connection, stream, body = self._receive()
        request = MESSAGES["Request"].FromString(body)
        assert (connection, request.method) == (2, "RegisterPlugin")
        assert MESSAGES["Register"].FromString(request.payload).plugin_name == "nodetune"
        self.connection.sendall(frame(2, stream, 2, b""))
        events = MESSAGES["Configured"].FromString(self.call("Configure")).events
        assert (
            MESSAGES["Synchronized"]
            .FromString(self.call("Synchronize", "Synchronize", pods=pods, more=True))
            .more
        )
        self.call("Synchronize", "Synchronize", containers=containers)
        return events

    def call(self, method, kind="Named", **fields):
        payload = MESSAGES[kind](**fields).SerializeToString()
        request = MESSAGES["Request"](
            service="Plugin", method=method, payload=payload, timeout_nano=2 * 10**9
        )
        self._stream += 2
        packed, started = (
            frame(1, self._stream, 1, request.SerializeToString()),
            time.perf_counter(),
        )
        self.connection.sendall(packed)
        connection, stream, body = self._receive()
        self.reply_s = time.perf_counter() - started
        response = MESSAGES["Response"].FromString(body)
        assert (connection, stream, response.status.code) == (1, self._stream, 0)
        return response.payload

    def make_pod(self, weight, tier=None, namespace="default", qos="burstable"):
        uid = str(uuid.uuid4())
        pod = {
            "id": uid[:13], "uid": uid, "name": f"pod-{uid[:8]}", "namespace": namespace,
            "labels": [{"key": "nodetune.io/tier", "value": tier}] if tier else [],
            "linux": {"cgroup_parent": f"/kubepods/{qos}/pod{uid}".replace("/guaranteed", "")},
        }  # fmt: skip
        self.cgroup(pod).mkdir(parents=True)
        for name, value in {"cpu.weight": weight, "cpu.idle": 0, "cpuset.cpus": ""}.items():
            (self.cgroup(pod) / name).write_text(f"{value}\n")
        return pod

    def run_pod(self, weight, **traits):
        pod = self.make_pod(weight, **traits)
        self.call("StateChange", "StateChange", event=1, pod=pod)
        return pod

    def remove_pod(self, pod):
        shutil.rmtree(self.cgroup(pod))
        self.call("StateChange", "StateChange", event=3, pod=pod)

    def cgroup(self, pod):
        return self.root / f"sys/fs/cgroup{pod['linux']['cgroup_parent']}"

    def setting(self, pod):
        if (self.cgroup(pod) / "cpu.idle").read_text() == "1\n":
            return "idle"
        return int((self.cgroup(pod) / "cpu.weight").read_text())

    def cpus(self, pod):
        return (self.cgroup(pod) / "cpuset.cpus").read_text().strip()

    def settle(self):
        """The agent brings the other pods into line between one call and the next."""
        self.call("Unknown")

    def status(self):
        with (
            contextlib.suppress(FileNotFoundError, ValueError),
            open(f"{self.root}{paths.AGENT_STATUS}") as file,
        ):
            return json.load(file)
        return {"pods": [], "warnings": [], "mode": [None, None]}

    def wait_until_reported(self, pods):
        wait_until(lambda: len(self.status()["pods"]) == pods)

    def write_sandbox(self, pod, shares):
        """Leave what containerd keeps on disk of a pod that was created with these CPU shares."""
        notes = {"container-type": "sandbox", "sandbox-cpu-shares": str(shares)}
        notes |= {"sandbox-namespace": pod["namespace"], "sandbox-name": pod["name"]}
        spec = {
            "annotations": {f"io.kubernetes.cri.{key}": text for key, text in notes.items()},
            "linux": {"cgroupsPath": f"{pod['linux']['cgroup_parent']}/{pod['id']}"},
        }
        folder = self.root / "run/containerd/io.containerd.runtime.v2.task/k8s.io" / pod["id"]
        folder.mkdir(parents=True)
        (folder / "config.json").write_text(json.dumps(spec))

    def _receive(self):
        header = self.connection.recv(18, socket.MSG_WAITALL)
        connection, _, size, stream, _, _ = struct.unpack(">IIIIBB", header)
        return connection, stream, self.connection.recv(size, socket.MSG_WAITALL)


def wait_until(holds, seconds=40):
    deadline = time.monotonic() + seconds
    while not holds():
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.05)


def frame(connection, stream, kind, body):
    return struct.pack(">IIIIBB", connection, len(body) + 10, len(body), stream, kind, 0) + body
