"""Puts the libraries that `[build-system]` pins in the wheel, for `nodetune-node`."""

import sys
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class LibrariesHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        sys.path.insert(0, str(Path(self.root, "src")))
        from nodetune.fleet import packing

        libraries = packing.pack_libraries()
        self._scratch = tempfile.TemporaryDirectory()
        if version == "editable":
            packing.CHECKOUT_LIBRARIES.parent.mkdir(exist_ok=True)
            packing.CHECKOUT_LIBRARIES.write_bytes(libraries)
        else:
            built = Path(self._scratch.name, "node-libraries.zip")
            built.write_bytes(libraries)
            build_data["force_include"][str(built)] = f"nodetune/{packing.LIBRARIES_IN_WHEEL}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
