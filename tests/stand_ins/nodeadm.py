"""A stand-in for `nodeadm init` of the EKS images, from its source of July 2026.

It follows cmd/nodeadm/init, cli.ResolveConfig, the config providers, api.Merge, and the writers of
the kubelet's and containerd's files. A file stands for the metadata service's user data, and the
defaults that need AWS come from files too. It runs on a lab node, or on a folder.
"""

import argparse
import email
import json
import subprocess
import tomllib
from pathlib import Path

import yaml

USER_DATA = "/opt/nodeadm/user-data"
KUBELET_DEFAULTS = "/opt/nodeadm/kubelet.yaml"
CONTAINERD_TEMPLATE = "/opt/nodeadm/containerd.toml"
KUBELET_CONFIG = "/etc/kubernetes/kubelet/config.json"
ENVIRONMENT = "/etc/eks/kubelet/environment"
_CACHE = "--config-cache /run/eks/nodeadm/config.json"
# The arguments of nodeadm-config.service and of nodeadm-run.service.
CONFIG_PASS = f"init --skip run --config-source imds://user-data {_CACHE}"
RUN_PASS = (
    "init --skip config --config-source imds://user-data "
    f"--config-source file:///etc/eks/nodeadm.d/ {_CACHE}"
)
# Before October 2025.
OLD_CONFIG_PASS, OLD_RUN_PASS = "init --skip run", "init --skip config"


def node_config(**spec):
    return json.dumps({"apiVersion": "node.eks.aws/v1alpha1", "kind": "NodeConfig", "spec": spec})


def merged(earlier, later):
    if not (isinstance(earlier, dict) and isinstance(later, dict)):
        return later
    return earlier | {key: merged(earlier.get(key), value) for key, value in later.items()}


def as_toml(table, names=()):
    keys = [f"{key} = {json.dumps(v)}\n" for key, v in table.items() if not isinstance(v, dict)]
    header = f"[{'.'.join(map(json.dumps, names))}]\n" if names and keys else ""
    below = [as_toml(v, (*names, key)) for key, v in table.items() if isinstance(v, dict)]
    return "".join([header, *keys, *below])


def merged_toml(earlier, later):
    if not (earlier and later):
        return earlier or later
    return as_toml(merged(tomllib.loads(earlier), tomllib.loads(later)))


def merged_specs(specs):
    """Flags add up. The two inline configurations merge key by key."""
    config, flags, containerd = {}, [], ""
    for spec in specs:
        config = merged(config, spec.get("kubelet", {}).get("config", {}))
        flags += spec.get("kubelet", {}).get("flags", [])
        containerd = merged_toml(containerd, spec.get("containerd", {}).get("config", ""))
    return {"kubelet": {"config": config, "flags": flags}, "containerd": {"config": containerd}}


def specs_in(text):
    message = email.message_from_string(text)
    parts = [p for p in message.walk() if p.get_content_type() == "application/node.eks.aws"]
    documents = [part.get_payload() for part in parts] if message.is_multipart() else [text]
    return [yaml.safe_load(document).get("spec", {}) for document in documents]


class Nodeadm:
    def __init__(self, root, restart):
        self.root, self.restart = Path(root), restart

    def path(self, path):
        return self.root / path.lstrip("/")

    def write(self, path, text):
        self.path(path).parent.mkdir(parents=True, exist_ok=True)
        self.path(path).write_text(text)

    def main(self, arguments):
        parser = argparse.ArgumentParser()
        parser.add_argument("command", choices=["init"])
        parser.add_argument("--skip")
        parser.add_argument("--config-source", action="append")
        parser.add_argument("--config-cache")
        options = parser.parse_args(arguments)
        sources = options.config_source or ["imds://user-data"]
        spec = merged_specs([spec for source in sources for spec in self.provide(source)])
        cache = options.config_cache
        cached = cache and self.path(cache).exists() and json.loads(self.path(cache).read_text())
        # A spec that differs from the cached one repeats the phase that was to be skipped.
        if options.skip != "config" or (cached and cached["spec"] != spec):
            self.configure(spec)
            if cache:
                self.write(cache, json.dumps({"spec": spec}))
        if options.skip != "run":
            self.restart("containerd.service")
            self.restart("kubelet.service")

    def provide(self, source):
        path = self.path(USER_DATA if source.startswith("imds:") else source[len("file://") :])
        if not path.is_dir():
            return specs_in(path.read_text())
        names = (".yaml", ".yml", ".json")
        found = [p for p in sorted(path.iterdir()) if p.is_file() and p.suffix.lower() in names]
        return [spec for file in found for spec in specs_in(file.read_text())]

    def configure(self, spec):
        template = self.path(CONTAINERD_TEMPLATE).read_text()
        config = merged_toml(template, spec["containerd"]["config"])
        self.write("/etc/containerd/config.toml", config)

        defaults = yaml.safe_load(self.path(KUBELET_DEFAULTS).read_text())
        defaults.pop("staticPodPath", None)
        defaults["kubeReserved"] = {"cpu": "80m", "memory": "100Mi"}
        defaults |= {"kubeReservedCgroup": "/runtime", "systemReservedCgroup": "/system"}
        self.write(KUBELET_CONFIG, json.dumps(defaults | {"cgroupRoot": "/"}, indent=4))
        flags = [f"--config={KUBELET_CONFIG}"]
        # An earlier boot's drop-in is never removed.
        if theirs := spec["kubelet"]["config"]:
            header = {key: defaults[key] for key in ("apiVersion", "kind")}
            self.write(f"{KUBELET_CONFIG}.d/40-nodeadm.conf", json.dumps(header | theirs, indent=4))
            flags.append(f"--config-dir={KUBELET_CONFIG}.d")
        flags += spec["kubelet"]["flags"]
        self.write(ENVIRONMENT, f"NODEADM_KUBELET_ARGS={' '.join(flags)}")


if __name__ == "__main__":
    Nodeadm("/", lambda unit: subprocess.run(["systemctl", "restart", unit], check=True)).main(None)
