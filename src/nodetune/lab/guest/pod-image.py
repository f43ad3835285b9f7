"""Writes a one-layer busybox image to standard output. It serves as sandbox and as workload."""

import hashlib
import io
import json
import subprocess
import sys
import tarfile
from pathlib import Path


def archive(files: dict[str, bytes], links: dict[str, str]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(content), 0o755
            tar.addfile(entry, io.BytesIO(content))
        for name, target in links.items():
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname = tarfile.SYMTYPE, target
            tar.addfile(entry)
    return buffer.getvalue()


applets = subprocess.check_output(["busybox", "--list"], text=True).split()
layer = archive(
    {"bin/busybox": Path("/usr/bin/busybox").read_bytes()},
    {f"bin/{applet}": "busybox" for applet in applets if applet != "busybox"},
)
config = {
    "architecture": "amd64",
    "os": "linux",
    "config": {"Env": ["PATH=/bin"], "Cmd": ["sh", "-c", "trap exit TERM; sleep 9999999 & wait"]},
    "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
}
manifest = [{"Config": "config.json", "RepoTags": ["localhost/busybox:lab"], "Layers": ["layer"]}]
documents = {"config.json": json.dumps(config), "manifest.json": json.dumps(manifest)}
contents = {name: text.encode() for name, text in documents.items()}
sys.stdout.buffer.write(archive({"layer": layer, **contents}, {}))
