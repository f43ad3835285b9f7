"""A call of one of nodetune's functions on a node, whichever connection carries it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from nodetune.fleet import bundle
from nodetune.model.errors import NodetuneError, Unreachable
from nodetune.model.paths import PROBE_UNIT
from nodetune.model.profile import Profile
from nodetune.node.apply.reads import snapshot_arguments


@dataclass(frozen=True)
class Call:
    target: str  # module:function
    arguments: dict[str, Any]
    wrapper: str = ""  # a command that the call runs under
    takes_s: float = 0  # how long it may take by design, beyond the timeout
    activity: str = "reading"  # for progress lines
    needs_cordon: bool = False  # it starts pods, and the scheduler must first be kept away

    def through_shell(self, shell: Callable[[str], tuple[str, str]]) -> Any:
        """Make the call with `shell`, which returns a command's standard output and error."""
        if self.needs_cordon:
            raise NodetuneError("its Node has not been cordoned")
        command = f"{self.wrapper} {bundle.command(self.target, self.arguments)}".lstrip()
        stdout, stderr = shell(command)
        if PROBE_UNIT in stderr and "already" in stderr:
            raise NodetuneError("another verify is measuring on this node")
        return bundle.answer(stdout, stderr)


Connection = Callable[[Call], Any]


def connection_through(host: Any) -> Connection:
    """Return the connection to a testinfra host. `nodetune verify` lends its own."""

    def shell(command: str) -> tuple[str, str]:
        try:
            done = host.run(command)
        except Exception as error:  # each backend has its own
            said = getattr(error.args[0], "stderr", error) if error.args else error
            raise Unreachable(f"unreachable: {said}") from None
        stdout, stderr = done.stdout_bytes, done.stderr_bytes
        return stdout.decode(errors="replace"), stderr.decode(errors="replace")

    return getattr(host.backend, "relay", lambda call: call.through_shell(shell))


def snapshot_call(profile: Profile | None) -> Call:
    """The first call to every host."""
    return Call("nodetune.node.snapshots.live:snapshot", snapshot_arguments(profile))
