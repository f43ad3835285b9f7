"""Seeded configurations for the lab's kubelet. Each is a command, its files and its links."""

import json
import random

import yaml

from nodetune.files.resources import PACKAGE

FOLDER = "/etc/generated-kubelets"
_HEADER = {"apiVersion": "kubelet.config.k8s.io/v1beta1", "kind": "KubeletConfiguration"}
_BASE = {
    **yaml.safe_load((PACKAGE / "lab/guest/kubelet-config.yaml").read_text()),
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "cpuManagerPolicy": "static",
    "reservedSystemCPUs": "0",
}
_NAMES = [
    "10.conf", "9.conf", "10/a.conf", "10-a.conf", "10.d/b/c.conf", ".a.conf", "Z.conf", "a/.conf",
    "z.conf.bak", "z.yaml", "z.CONF",
]  # fmt: skip
_TABLES = {
    "cpuManagerPolicyOptions": (
        "cpu-manager-policy-options",
        ["full-pcpus-only", "strict-cpu-reservation", "distribute-cpus-across-numa"],
        ["true", "false"],
    ),
    "kubeReserved": ("kube-reserved", ["memory", "ephemeral-storage"], ["10Mi", "20Mi", "30Mi"]),
    "evictionHard": ("eviction-hard", ["memory.available", "nodefs.available"], ["11Mi", "12Mi"]),
    "featureGates": (
        "feature-gates",
        ["CPUManagerPolicyAlphaOptions", "TopologyManagerPolicyAlphaOptions"],
        [True, False],
    ),
}
_SCALARS = {
    "reservedSystemCPUs": ("reserved-cpus", ["1", "0-1", "0,2"]),
    "topologyManagerPolicy": ("topology-manager-policy", ["none", "restricted", "best-effort"]),
    "topologyManagerScope": ("topology-manager-scope", ["pod", "container"]),
    "maxPods": ("max-pods", range(20, 100)),
}


def fixed(name, settings, flags):
    path = f"{FOLDER}/{name}/config.yaml"
    files = {path: yaml.safe_dump(_BASE | settings)}
    return ["/usr/bin/kubelet", f"--config={path}", *flags], files, {}


def generate(seed):
    rng, folder = random.Random(seed), f"{FOLDER}/{seed}"

    def settings():
        found = {key: rng.choice(values) for key, (_, values) in _SCALARS.items()}
        for key, (_, names, values) in _TABLES.items():
            found[key] = {rng.choice(names): rng.choice(values)}
        found["enforceNodeAllocatable"] = [rng.choice(["pods", "none"])]
        return dict(rng.sample(list(found.items()), 4))

    def drop_in():
        odd = [{"maxPods": None}, {"kubeReserved": {"memory": None}}, {"reservedSystemCpus": "3"}]
        table = _HEADER | settings() | rng.choice([*odd, *[{}] * 5])
        return rng.choice([json.dumps, yaml.safe_dump])(table)

    flags = ["--config-dir", f"{folder}/d"]
    for key in rng.choices(rng.sample([*_TABLES, *_SCALARS], 3), k=4):
        if key in _TABLES:
            flag, names, values = _TABLES[key]
            sign, value = "<" if key == "evictionHard" else "=", rng.choice(values)
            value = f"{rng.choice(names)}{sign}{value}"
        else:
            flag, value = _SCALARS[key][0], str(rng.choice(_SCALARS[key][1]))
        flag = rng.choice([flag, flag.replace("-", "_")])
        flags += rng.choice([[f"--{flag}={value}"], [f"--{flag}", value]])
    command, files, _ = fixed(seed, settings(), flags)
    files |= {f"{folder}/d/{name}": drop_in() for name in rng.sample(_NAMES, 6)}
    files |= {f"{folder}/elsewhere/{name}": drop_in() for name in ("a.conf", "b")}
    links = {f"{folder}/d/zz": f"{folder}/elsewhere", f"{folder}/d/5.conf": f"{folder}/elsewhere/b"}
    return command, files, links
