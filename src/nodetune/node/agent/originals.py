"""The kubelet's own setting of each cgroup that the agent has changed. It outlives the agent."""

from __future__ import annotations

import json
from collections.abc import Callable

from nodetune.model import documents
from nodetune.node import files
from nodetune.tiers import Setting

# systemd can rewrite a cgroup with a weight that we have since replaced, so we know a few back.
_WEIGHTS_REMEMBERED = 8
_WEIGHT_AFTER_IDLE = 100


class Originals:
    def __init__(self, path: str) -> None:
        self._path = path
        self._dirty = False
        stored = documents.load(text, path)["cgroups"] if (text := files.read(path)) else {}
        self._settings = {key: Setting(weight, idle) for key, (weight, idle, _) in stored.items()}
        self._ours: dict[str, list[int]] = {key: ours for key, (_, _, ours) in stored.items()}

    def cgroups(self) -> list[str]:
        return list(self._settings)

    def of(self, cgroup: str, live: Setting) -> Setting:
        """A weight that we never wrote is the kubelet's, as after an in-place resize."""
        ours = self._ours.get(cgroup)
        return self._settings[cgroup] if ours and (live.idle or live.weight in ours) else live

    def note(self, cgroup: str, original: Setting, ours: Setting) -> None:
        weight = _WEIGHT_AFTER_IDLE if ours.idle else ours.weight
        earlier = [other for other in self._ours.get(cgroup, []) if other != weight]
        self._settings[cgroup] = original
        self._ours[cgroup] = [*earlier, weight][-_WEIGHTS_REMEMBERED:]
        self._dirty = True

    def forget(self, cgroup: str) -> None:
        if self._settings.pop(cgroup, None):
            del self._ours[cgroup]
            self._dirty = True

    def keep_only(self, wanted: Callable[[str], bool]) -> None:
        for cgroup in self.cgroups():
            if not wanted(cgroup):
                self.forget(cgroup)
        self.save()

    def save(self) -> None:
        if self._dirty and self._settings:
            rows = {key: [*setting, self._ours[key]] for key, setting in self._settings.items()}
            files.write(
                self._path, json.dumps({"version": documents.VERSION, "cgroups": rows}).encode()
            )
        elif self._dirty:
            files.remove(self._path)
        self._dirty = False
