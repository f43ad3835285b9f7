"""Opens the runtime's NRI, which tells the agent about a pod before it runs.

The knob keeps the name `containerd` under every runtime, since ledgers hold that name.
"""

from __future__ import annotations

from tomlkit.exceptions import TOMLKitError

from nodetune.model import paths
from nodetune.model.changes import Change, Disturbs, Remove, Write
from nodetune.model.errors import NodetuneError
from nodetune.node.knobs import migration, units
from nodetune.node.knobs.claims import Claims
from nodetune.node.knobs.knob import DesiredState, Knob
from nodetune.node.knobs.syntax import Toml
from nodetune.node.platform import Platform
from nodetune.node.runtime.runtime import Runtime
from nodetune.node.runtime.runtimes import RUNTIMES

_TOML = Toml()


def changes(node: Platform, desired: DesiredState) -> list[Change]:
    unit, runtime = node.runtime_daemon, node.runtime
    claims = Claims(node, KNOB.name, read_by=[unit], syntax=_TOML)
    try:
        if desired.tiers and runtime:
            _claim(node, runtime, claims)
        found = claims.changes()
    except TOMLKitError as error:
        raise NodetuneError(f"the runtime's configuration is not valid TOML: {error}") from None
    # The agent reads the socket's name each time that it connects, so that restarts nothing.
    for_agent: list[Change] = []
    for change in found:
        if isinstance(change, (Write, Remove)) and change.path == paths.NRI_SOCKET_FILE:
            change.read_by = []
            for_agent.append(change)
    for_runtime = [change for change in found if change not in for_agent]
    return [*for_agent, *units.then_restart(node, unit, for_runtime, Disturbs.SERVICE)]


def _claim(node: Platform, runtime: Runtime, claims: Claims) -> None:
    files = node.snapshot.files
    # Our earlier keys stay as they are, even where a later release would do without them.
    wanted = {
        path: {key: _TOML.get(files[path], key) for key in entry.keys}
        for path, entry in claims.held.items()
        if entry.keys and path in files
    }
    for config in runtime.nri_configs:
        for obstacle in config.obstacles:
            if obstacle.path:
                wanted.setdefault(obstacle.path, {}).update(obstacle.keys)
    for path, keys in wanted.items():
        claims.keys(path, keys, runtime.check_command(path))
    migration.leave_retired_files(claims)
    if runtime.nri_socket != paths.NRI_SOCKET:
        claims.file(paths.NRI_SOCKET_FILE, f"{runtime.nri_socket}\n")


def problems(node: Platform, desired: DesiredState) -> list[str]:
    if desired.tiers is None:
        # Nobody has seen an image's runtime start. This raises where it would not.
        if node.is_image and node.runtime and node.runtime.has_own_unit:
            _ = node.runtime.nri_configs
        return []
    runtime, strict = node.runtime, desired.tiers.profile.tiers.gate == "strict"
    if runtime is None:
        known = " or ".join(sorted({kind.daemon for kind in RUNTIMES}))
        where = f" at {node.runtime_endpoint}" if node.runtime_endpoint else ""
        return [
            f"the runtime{where} is unsupported: tiers need {known}; or set tiers.enabled = false"
        ]
    if strict and not runtime.has_own_unit:
        return [f'tiers.gate = "strict" cannot hold the kubelet inside {node.flavour.name}']
    if not runtime.has_nri:
        lacking = f'tiers.gate = "strict" needs NRI, which this release of {runtime.name} lacks'
        return [lacking] if strict else []
    edited = node.after(changes(node, desired)).runtime or runtime
    if not (verdict := edited.nri_verdict()).accepts:
        return [f"NRI would not accept the agent: {verdict.reason}; or set tiers.enabled = false"]
    return []


KNOB = Knob("containerd", "NRI in containerd or CRI-O", changes, problems, at_boot=True)
