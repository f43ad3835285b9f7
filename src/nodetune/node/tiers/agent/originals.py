"""The kubelet's own setting of each cgroup that the agent has changed. It outlives the agent."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Callable

from nodetune.model import documents
from nodetune.model.errors import InputError
from nodetune.model.tiers import MAX_WEIGHT, MIN_WEIGHT, Setting
from nodetune.node.kubelet.cpu_weights import weight_of_shares
from nodetune.node.linux import files
from nodetune.node.linux.tree import Folder
from nodetune.node.pods.cgroups import ROOT, Cgroups
from nodetune.node.pods.container import containers

# systemd can rewrite a cgroup with a weight that we have since replaced, so we know a few back.
_WEIGHTS_REMEMBERED = 8
_WEIGHT_AFTER_IDLE = 100


class Originals:
    """The stored settings. A damaged file is rebuilt from the pods' initial CPU shares."""

    def __init__(self, path: str, root: str = "") -> None:
        self._path = path
        self._dirty = False
        self._settings: dict[str, Setting] = {}
        self._ours: dict[str, list[int]] = {}
        self._recovered: set[str] = set()
        self._save_error: OSError | None = None
        try:
            self._load()
        except (InputError, AttributeError, KeyError, TypeError, ValueError):
            self._recover(root)

    @property
    def warnings(self) -> list[str]:
        found = []
        if self._recovered:
            found.append(
                f"{self._path} was damaged: {len(self._recovered)} pods count as having the CPU "
                "request that they were created with, so a later resize is lost from their weight"
            )
        if self._save_error:
            found.append(f"cannot write {self._path}: {self._save_error.strerror}")
        return found

    def cgroups(self) -> list[str]:
        return list(self._settings)

    def of(self, cgroup: str, live: Setting) -> Setting:
        """Return the kubelet's setting: the live one if we never wrote it, as after a resize."""
        ours = self._ours.get(cgroup)
        return self._settings[cgroup] if ours and (live.idle or live.weight in ours) else live

    def note(self, cgroup: str, original: Setting, ours: Setting) -> None:
        weight = _WEIGHT_AFTER_IDLE if ours.idle else ours.weight
        earlier = [other for other in self._ours.get(cgroup, []) if other != weight]
        self._settings[cgroup] = original
        self._ours[cgroup] = [*earlier, weight][-_WEIGHTS_REMEMBERED:]
        self._dirty = True

    def forget_earlier_weights(self, cgroup: str, live: Setting) -> None:
        """Keep only our latest weight. Once systemd has it, any other comes from a resize."""
        latest = [_WEIGHT_AFTER_IDLE if live.idle else live.weight]
        if self.of(cgroup, live) == live:
            self.forget(cgroup)
        elif self._ours[cgroup] != latest:
            self._ours[cgroup], self._dirty = latest, True

    def forget(self, cgroup: str) -> None:
        self._recovered.discard(cgroup)
        if self._settings.pop(cgroup, None):
            del self._ours[cgroup]
            self._dirty = True

    def keep_only(self, wanted: Callable[[str], bool]) -> None:
        """Forget the other cgroups, and rewrite the file if it differs from what is known."""
        for cgroup in self.cgroups():
            if not wanted(cgroup):
                self.forget(cgroup)
        self._dirty |= files.read(self._path) != self._text()
        self.save()

    def save(self) -> None:
        """Write the file if it changed. A failure shows in `warnings`, and is retried."""
        if not self._dirty:
            return
        try:
            if self._settings:
                files.write(self._path, self._text().encode())
            else:
                files.remove(self._path)
            self._dirty, self._save_error = False, None
        except OSError as error:
            self._save_error = error
            # An empty file needs no space, and keeps readers from trusting an outdated one.
            with contextlib.suppress(OSError):
                open(self._path, "wb").close()

    def _text(self) -> str:
        rows = {key: [*setting, self._ours[key]] for key, setting in self._settings.items()}
        return json.dumps({"version": documents.VERSION, "cgroups": rows}) if rows else ""

    def _load(self) -> None:
        text = files.read(self._path)
        if not text and not os.path.exists(self._path):
            return
        for cgroup, (weight, idle, ours) in documents.load(text, self._path)["cgroups"].items():
            if not (ours and all(MIN_WEIGHT <= each <= MAX_WEIGHT for each in (weight, *ours))):
                raise ValueError(cgroup)
            self._settings[cgroup], self._ours[cgroup] = Setting(weight, idle), ours

    def _recover(self, root: str) -> None:
        self._settings, self._ours, self._dirty = {}, {}, True
        created_with = {
            container.pod_cgroup: weight_of_shares(int(shares))
            for container in containers(Folder(root or "/"))
            if (shares := container.annotation("sandbox-cpu-shares")).isdecimal()
        }
        cgroups = Cgroups(root + ROOT)
        for cgroup in cgroups.of_pods():
            live = cgroups.read(cgroup)
            if live and live != (original := Setting(created_with.get(cgroup, live.weight))):
                self.note(cgroup, original, live)
                self._recovered.add(cgroup)
