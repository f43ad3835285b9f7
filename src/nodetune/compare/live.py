"""Compares and captures live hosts. Only the jitter probe does more than read."""

from collections.abc import Callable, Sequence

from nodetune.checking import runner
from nodetune.checking.context import VerifyContext
from nodetune.compare import findings, sources
from nodetune.compare.saved_results import SavedResults
from nodetune.compare.traits import UNREAD, Traits, of_jitter
from nodetune.fleet import captures
from nodetune.fleet.hosts import Fleet
from nodetune.fleet.remote import Remote
from nodetune.model.errors import NodetuneError
from nodetune.node.snapshots import live


def compare(fleet: Fleet, saved: Sequence[SavedResults], *, jitter: bool) -> findings.FleetFindings:
    saved = [results.about(set(fleet.names)) for results in saved]

    def read(remote: Remote) -> Traits:
        traits = sources.read_host(remote)
        if jitter:
            traits |= of_jitter(VerifyContext(runner.connection_to(remote), None).measure_jitter())
        return traits

    nodes = fleet.each(read, at_once=runner.MOST_FORKS if jitter else None)
    return findings.of_nodes(nodes, saved)


def capture(fleet: Fleet, save: Callable[[str, bytes], None]) -> dict[str, NodetuneError]:
    """Give `save` each host's capture, with a name for its file. Return the hosts' errors.

    A host that can be read only in part is saved, and has an error too.
    """

    def capture_host(remote: Remote) -> None:
        hardware = remote.call(live.hardware)
        try:
            traits = sources.read_host(remote)
        except NodetuneError as error:
            traits = {}
            lacks = f"only its layout is saved: {error}"
        else:
            lacks = traits.get(UNREAD, "")
        save(f"{captures.file_name(remote.name)}.tar.gz", captures.pack(hardware, traits))
        if lacks:
            raise NodetuneError(lacks)

    return {name: error for name, error in fleet.each(capture_host, quiet=True).items() if error}
