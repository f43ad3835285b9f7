"""Finds the shipped folders: inside the package once installed, beside it in a checkout."""

from __future__ import annotations

import pkgutil
from pathlib import Path

PACKAGE = Path(__file__).parents[1]


def shipped(folder: str) -> Path:
    installed = PACKAGE / "_data"
    return (installed if installed.is_dir() else PACKAGE.parents[1]) / folder


def template_source(name: str) -> str:
    if PACKAGE.is_dir():
        return (shipped("templates") / name).read_text(encoding="utf-8")
    from_zipapp = pkgutil.get_data("nodetune", f"_data/templates/{name}")
    assert from_zipapp is not None
    return from_zipapp.decode()
