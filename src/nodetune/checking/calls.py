"""The suite's calls to a node, whichever connection carries them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, Protocol

from nodetune.fleet import bundle
from nodetune.model.errors import NodetuneError, Unreachable
from nodetune.model.paths import PROBE_UNIT
from nodetune.model.profile import Profile
from nodetune.model.snapshot import Snapshot
from nodetune.node.apply.reads import reads_for
from nodetune.node.function import Call, R
from nodetune.node.snapshots import live

# How long a probe's unit may take to stop.
STOP_S = 60


@dataclass(frozen=True)
class CheckCall(Generic[R]):
    """A call, with what the suite needs around it."""

    call: Call[R]
    activity: str = "reading"  # for progress lines
    wrapper: str = ""  # the command that starts a probe in its unit
    needs_cordon: bool = False  # it starts pods, and the scheduler must first be kept away

    def through_shell(self, shell: Callable[[str], tuple[str, str]]) -> R:
        """Make the call with `shell`, which returns a command's standard output and error."""
        if self.needs_cordon:
            raise NodetuneError("its Node has not been cordoned")
        stdout, stderr = shell(f"{self.wrapper} {bundle.command(self.call)}".lstrip())
        if PROBE_UNIT in stderr and "already" in stderr:
            raise NodetuneError("another verify is measuring on this node")
        return bundle.answer(self.call.function, stdout, stderr)


class HostConnection(Protocol):
    """Makes the suite's calls to one host."""

    def __call__(self, asked: CheckCall[R], /) -> R: ...


def connection_through(host: Any) -> HostConnection:
    """Return the connection to a testinfra host. `nodetune verify` lends its own."""

    def shell(command: str) -> tuple[str, str]:
        try:
            done = host.run(command)
        except Exception as error:  # each backend has its own
            said = getattr(error.args[0], "stderr", error) if error.args else error
            raise Unreachable(f"unreachable: {said}") from None
        stdout, stderr = done.stdout_bytes, done.stderr_bytes
        return stdout.decode(errors="replace"), stderr.decode(errors="replace")

    return getattr(host.backend, "relay", lambda asked: asked.through_shell(shell))


def snapshot_call(profile: Profile | None) -> CheckCall[Snapshot]:
    """The first call to every host."""
    return CheckCall(live.snapshot.bind(reads_for(profile)))
