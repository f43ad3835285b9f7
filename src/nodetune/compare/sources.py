"""Gets nodes' traits from captures, and from live hosts' answers."""

import multiprocessing
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from nodetune.compare.sharing import TABLES, shareable
from nodetune.compare.traits import GPU_TEST, JITTER, MEMORY, UNREAD, Traits, of_kubelet, traits_of
from nodetune.fleet import captures
from nodetune.model.errors import InputError, NodetuneError, failing_as
from nodetune.node.datapath import live_details
from nodetune.node.datapath.details import KUBELET_CONFIG, collect_details

if TYPE_CHECKING:
    from nodetune.fleet.remote import Remote

_ARCHIVES = (".tar", ".tgz", ".tbz2", ".txz", ".tar.gz", ".tar.bz2", ".tar.xz")
_MOST_IN_ONE_PROCESS = 32


def is_capture(path: Path) -> bool:
    return path.is_dir() or path.name.lower().endswith(_ARCHIVES)


def find_captures(given: Sequence[Path]) -> dict[str, Path]:
    """Return the captures by name. A folder that is not itself a machine stands for those in it."""
    found: dict[str, Path] = {}
    for path in given:
        inside = [path]
        if not path.exists():
            raise InputError(f"there is no capture {path}")
        if path.is_dir() and not (path / "sys").is_dir():
            with failing_as(f"cannot read {path}"):
                visible = (p for p in sorted(path.iterdir()) if not p.name.startswith("."))
                inside = [p for p in visible if is_capture(p)]
            if not inside:
                raise InputError(f"{path} holds no capture", hint="see `nodetune capture`")
        for capture in inside:
            other = found.setdefault(captures.machine_name(capture), capture)
            if other.resolve() != capture.resolve():
                raise InputError(f"{other} and {capture} have the same name", hint="rename one")
    return found


def read_captures(paths: dict[str, Path]) -> dict[str, Traits | InputError]:
    found = {name: _attempt(path, stored_only=True) for name, path in paths.items()}
    slow = {name: paths[name] for name, traits in found.items() if not traits}
    if len(slow) <= _MOST_IN_ONE_PROCESS:
        return found | {name: _attempt(path) for name, path in slow.items()}
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("fork")) as pool:
        return found | dict(zip(slow, pool.map(_attempt, slow.values(), chunksize=8), strict=True))


def read_host(remote: "Remote") -> Traits:
    """Return a live host's traits."""
    node = remote.snapshot()
    traits = traits_of(remote.call(live_details.details))
    try:
        if node.kubelet and node.snapshot.facts["root"]:
            version = node.snapshot.facts.get("kubelet_version", "")
            traits |= of_kubelet(version, node.kubelet.settings())
        elif node.kubelet:
            traits[UNREAD] = 'its kubelet\'s settings need root; set "_sudo": True in the inventory'
    except NodetuneError:  # the cause may quote the files, and captures store this
        traits[UNREAD] = "its kubelet's settings cannot be read; `nodetune verify` says why"
    return traits


def _attempt(path: Path, stored_only: bool = False) -> Traits | InputError:
    try:
        return _stored(path) if stored_only else _from_files(path)
    except InputError as error:
        return error


def _stored(path: Path) -> Traits:
    """Return the traits that a capture holds. An old one holds none."""
    traits = captures.manifest(path).get("traits")
    if traits is None:
        return {}
    if not (isinstance(traits, dict) and _is_sound(traits)):
        raise InputError(f"the traits in {path} are damaged", hint="capture the node again")
    for table in TABLES:
        if isinstance(traits.get(table), dict):
            entries = ((name, str(value)) for name, value in traits[table].items())
            traits[table] = shareable(table, entries, stored=True)
    return traits


def _is_sound(traits: dict[str, Any]) -> bool:
    counts = [traits.get(key, -1) for key in ("cpus.online", "gpus.count")]
    numbers = [*counts, traits.get(MEMORY, 0), traits.get(JITTER, 0)]
    if any(key.startswith(GPU_TEST) for key in traits):  # no capture stores these
        return False
    values = [
        v
        for k, t in traits.items()
        for v in (t.values() if k in TABLES and type(t) is dict else [t])
    ]
    return (
        all(type(number) in (int, float) and 0 <= number < 1e12 for number in numbers)
        and bool(counts[0])
        and all(type(value) in (str, int, float) for value in values)
    )


def _from_files(path: Path) -> Traits:
    tree = captures.open_machine(path)
    with failing_as(path):
        traits = traits_of(collect_details(tree))
    try:
        settings = yaml.load(tree.read(KUBELET_CONFIG) or b"", _NoAliases)
        traits |= of_kubelet("", settings) if isinstance(settings, dict) else {}
    except (yaml.YAMLError, RecursionError):
        traits[UNREAD] = f"its {KUBELET_CONFIG} is not plain YAML"
    return traits


class _NoAliases(yaml.SafeLoader):
    """A few lines of aliases can stand for gigabytes."""

    def fetch_alias(self) -> None:
        raise yaml.YAMLError("an alias")
