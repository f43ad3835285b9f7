"""Finds a systemd unit's file and drop-ins, and reads their lines."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator
from functools import lru_cache

from nodetune.model.snapshot import Snapshot
from nodetune.node.linux.collecting import add_files, add_links
from nodetune.node.linux.tree import Tree

# systemd's search path. The first folder that has a name wins.
FOLDERS = (
    "/etc/systemd/system.control",
    "/run/systemd/system.control",
    "/run/systemd/transient",
    "/run/systemd/generator.early",
    "/etc/systemd/system",
    "/etc/systemd/system.attached",
    "/run/systemd/system",
    "/run/systemd/system.attached",
    "/run/systemd/generator",
    "/usr/local/lib/systemd/system",
    "/usr/lib/systemd/system",
    "/lib/systemd/system",
    "/run/systemd/generator.late",
)
_NEED_NO_FILE = (".slice", ".scope")
_MANAGER_FILES = [f"{base}/systemd/system.conf" for base in ("/etc", "/usr/lib")]
_MANAGER_FOLDERS = [
    f"{base}/systemd/system.conf.d" for base in ("/etc", "/run", "/usr/local/lib", "/usr/lib")
]


def collect(snapshot: Snapshot, tree: Tree, unit: str) -> None:
    """Add the files and links that make up a unit, if it exists."""
    # Most of the folders do not exist, and one listing of each saves many failed reads.
    listed = {folder: set(names) for folder in FOLDERS if (names := tree.names(folder))}

    def add(*patterns: str) -> None:
        add_files(snapshot, tree, *patterns)
        add_links(snapshot, tree, *patterns)

    def places(name: str) -> list[str]:
        return [f"{folder}/{name}" for folder, names in listed.items() if name in names]

    def add_name(name: str) -> None:
        seen = set()
        while name not in seen:
            seen.add(name)
            add(*places(name))
            name = _alias_target(snapshot, name) or name

    add_name(unit)
    if not (_entry(snapshot, unit) or unit.endswith(_NEED_NO_FILE)):
        return
    owners = {name[:-2] for names in listed.values() for name in names if name.endswith(".d")}
    # Another name for the unit matters only if it has drop-ins.
    for name in sorted(owners):
        if any(map(tree.link, places(name))):
            add_name(name)
    present = {path for name in owners for path in places(f"{name}.d")}
    folders = filter(present.__contains__, _drop_in_folders(snapshot, real_name(snapshot, unit)))
    add(*_MANAGER_FILES, *(f"{folder}/*.conf" for folder in (*folders, *_MANAGER_FOLDERS)))


def names(tree: Tree) -> list[str]:
    """Return every name that has a file or a folder of drop-ins in the search path."""
    return sorted({name.removesuffix(".d") for folder in FOLDERS for name in tree.names(folder)})


def own_paths(tree: Tree, unit: str) -> list[str]:
    """Return the paths at which the unit can have a file or a drop-in under its own name."""
    patterns = (f"{folder}/{unit}{ending}" for folder in FOLDERS for ending in ("", ".d/*.conf"))
    return [path for pattern in patterns for path in tree.glob(pattern)]


def drop_in_names(unit: str) -> list[str]:
    """Return the names whose drop-ins reach a unit, apart from its type's and its aliases'."""
    template = re.sub(r"@.+(\.\w+)$", r"@\1", unit)
    return list(dict.fromkeys([unit, *_with_prefixes(template)]))


def real_name(snapshot: Snapshot, unit: str) -> str:
    """Return the unit that an alias stands for."""
    seen = set()
    while unit not in seen:
        seen.add(unit)
        unit = _alias_target(snapshot, unit) or unit
    return unit


def paths_of(snapshot: Snapshot, unit: str) -> list[str]:
    """Return the unit's files in the order that they apply; none if it is absent or masked."""
    name = real_name(snapshot, unit)
    main = _entry(snapshot, name)
    is_present = snapshot.files.get(main) if main else name.endswith(_NEED_NO_FILE)
    if not is_present:
        return []
    drop_ins = _drop_ins(snapshot, _drop_in_folders(snapshot, name))
    return [main, *drop_ins] if main else drop_ins


def manager_paths(snapshot: Snapshot) -> list[str]:
    """Return systemd's own configuration files, in the order that they apply."""
    main = [path for path in _MANAGER_FILES if path in snapshot.files][:1]
    return [*main, *_drop_ins(snapshot, _MANAGER_FOLDERS)]


def read_section(snapshot: Snapshot, paths: list[str], section: str) -> dict[str, list[str]]:
    """Return each key's values. An empty assignment drops those before it."""
    settings: dict[str, list[str]] = {}
    for path in paths:
        for key, value in _assignments(snapshot.files[path], section):
            settings[key] = [*settings.get(key, []), value] if value else []
    return settings


@lru_cache(maxsize=64)  # a run reads each unit many times, and a fleet's hosts have the same ones
def _assignments(text: str, section: str) -> list[tuple[str, str]]:
    found, inside = [], False
    for line in _lines(text):
        key, equals, value = (part.strip(" \t") for part in line.partition("="))
        if line.startswith("["):
            inside = line == f"[{section}]"
        elif inside and equals:
            found.append((key, value))
    return found


def source_of(snapshot: Snapshot, paths: list[str], section: str, key: str) -> str:
    """Return the last file that assigns the key, or "" if none does or that one empties it."""
    values = {path: read_section(snapshot, [path], section).get(key) for path in paths}
    last = next((path for path in reversed(paths) if values[path] is not None), "")
    return last if values.get(last) else ""


def _lines(text: str) -> Iterator[str]:
    """Yield whole lines, without comments, which may also stand inside a continued line."""
    whole = ""
    for line in re.split(r"\r\n|[\r\n]", text.removeprefix("\ufeff") + "\n\n"):
        if line.lstrip(" \t").startswith(("#", ";")):
            continue
        if (len(line) - len(line.rstrip("\\"))) % 2:
            whole += f"{line[:-1]} "
        else:
            yield (whole + line).strip(" \t")
            whole = ""


def _entry(snapshot: Snapshot, name: str) -> str:
    """Return the file or link that decides what a unit's name means."""
    for path in (f"{folder}/{name}" for folder in FOLDERS):
        # systemd ignores a link to the same name in another of its folders.
        exists = path in snapshot.files or path in snapshot.links
        if exists and _linked_unit(snapshot, path) != name:
            return path
    return ""


def _alias_target(snapshot: Snapshot, name: str) -> str | None:
    return _linked_unit(snapshot, _entry(snapshot, name))


def _linked_unit(snapshot: Snapshot, path: str) -> str | None:
    """Return the name that a link leads to, if that is within the search path."""
    if path not in snapshot.links:
        return None
    target = posixpath.normpath(posixpath.join(posixpath.dirname(path), snapshot.links[path]))
    folder, name = posixpath.split(target)
    return name if folder in FOLDERS else None


def _drop_in_folders(snapshot: Snapshot, unit: str) -> list[str]:
    split = (path.rpartition("/") for path in snapshot.links)
    linked = {name for folder, _, name in split if folder in FOLDERS}
    aliases = sorted(name for name in linked - {unit} if real_name(snapshot, name) == unit)
    kind = unit.rpartition(".")[2]
    groups = [_with_prefixes(name) for name in (unit, *aliases)]
    return [
        f"{folder}/{name}.d" for names in (*groups, [kind]) for folder in FOLDERS for name in names
    ]


def _with_prefixes(unit: str) -> list[str]:
    """For `a-b-c.service`, return it, `a-b-.service` and `a-.service`."""
    stem, _, kind = unit.rpartition(".")
    ends = [match.end() for match in re.finditer("-", stem)]
    return [unit, *(f"{stem[:end]}.{kind}" for end in reversed(ends))]


def _drop_ins(snapshot: Snapshot, folders: list[str]) -> list[str]:
    """Return drop-ins sorted by name. Of one name the first folder's counts, even if masked."""
    rank = {folder: index for index, folder in enumerate(dict.fromkeys(folders))}
    split = (path.rpartition("/") for path in (*snapshot.files, *snapshot.links) if ".d/" in path)
    found = sorted(
        (name, rank[folder], f"{folder}/{name}")
        for folder, _, name in split
        if folder in rank and name.endswith(".conf") and not name.startswith(".")
    )
    first = {name: path for name, _, path in reversed(found)}
    return [first[name] for name in sorted(first) if first[name] in snapshot.files]
