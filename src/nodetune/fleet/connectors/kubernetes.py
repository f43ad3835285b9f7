"""pyinfra's connector for `@kubernetes/NODE` and `@kubernetes/LABEL=VALUE`."""

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, TypedDict
from urllib.parse import unquote

from pyinfra.api import Host, QuoteString, State, StringCommand
from pyinfra.api.exceptions import ConnectError, InventoryError
from pyinfra.api.output import echo
from pyinfra.api.util import get_file_io
from pyinfra.connectors import util
from pyinfra.connectors.base import BaseConnector, DataMeta

from nodetune.fleet.connectors import entries, host_list
from nodetune.fleet.connectors.addressing import PREFIX
from nodetune.model.errors import InputError, NodetuneError

if TYPE_CHECKING:
    from nodetune.fleet.connectors.session import Completed, Route, Session


class Data(TypedDict):
    kubernetes_node: str
    kubernetes_image: str
    kubernetes_namespace: str


class Connector(BaseConnector):
    """Runs commands as root on a node, through a short-lived privileged pod."""

    handles_execution = True
    hides_passwords = True  # it sends none
    data_cls = Data
    data_meta = {  # noqa: RUF012
        "kubernetes_node": DataMeta("The Node's name"),
        "kubernetes_image": DataMeta("An image with sh, sleep and chroot"),
        "kubernetes_namespace": DataMeta("Where the pod runs"),
    }

    def __init__(self, state: State, host: Host) -> None:
        try:
            host.inventory.host_data[host.name].update(entries.merged_data(host.name, host.groups))
        except NodetuneError as error:
            raise InventoryError(str(error)) from None
        super().__init__(state, host)
        self.route: Route | None = None  # in place of a pod
        self.session: Session | None = None

    @staticmethod
    def make_names_data(name: str | None) -> Iterator[tuple[str, dict[str, str], list[str]]]:
        from nodetune.fleet.connectors.node_pod import node_names

        selector = unquote(name or "")  # `deploy.fleet` hides its commas from pyinfra
        text, by_name = f"{PREFIX}{selector}", not host_list.is_selector(selector)
        try:
            _require_whole(text)
            names = node_names(selector)
            # It is the whole inventory, and pyinfra would succeed with no host.
            if not names and text in sys.argv[1:]:
                raise InputError(host_list.describe_unmatched())
        except NodetuneError as error:
            raise InventoryError(str(error)) from error
        for node in names:
            data = {"kubernetes_node": node}
            yield f"{PREFIX}{node}", data, [entries.InventoryEntry.of(text, data, by_name=by_name)]

    def connect(self) -> None:
        from nodetune.fleet.connectors.node_pod import NodePod
        from nodetune.fleet.connectors.session import Session

        is_new = self.session is None
        try:
            where = (self.data[f"kubernetes_{key}"] for key in ("node", "image", "namespace"))
            self.session = self.session or Session(self.route or NodePod(*where))
            self.session.open()
        except NodetuneError as error:
            said = str(error)
            try:
                if is_new:
                    self.disconnect()
            except NodetuneError as removal:
                said += f"; {removal}"
            raise ConnectError(said) from None

    def disconnect(self) -> None:
        """End the session. Raises NodetuneError where its pod may remain."""
        session, self.session = self.session, None
        if session:
            session.close()

    def run_shell_command(
        self,
        command: StringCommand,
        print_output: bool = False,
        print_input: bool = False,
        **arguments: Any,
    ) -> tuple[bool, util.CommandOutput]:
        stdin = arguments.get("_stdin") or []
        lines = [stdin] if isinstance(stdin, str) else stdin
        content = "".join(line.removesuffix("\n") + "\n" for line in lines).encode()
        done = self._run(command, content, print_input, arguments)
        output = [
            util.OutputLine(name, line)
            for name, text in (("stdout", done.stdout), ("stderr", done.stderr))
            if text
            for line in text.decode(errors="replace").removesuffix("\n").split("\n")
        ]
        for line in output if print_output else []:
            echo(f"{self.host.print_prefix}{line.line}", err=True)
        succeeded = done.status in (arguments.get("_success_exit_codes") or [0])
        return succeeded, util.CommandOutput(output)

    def put_file(
        self,
        filename_or_io: Any,
        remote_filename: str,
        remote_temp_filename: str | None = None,
        print_output: bool = False,
        print_input: bool = False,
        **arguments: Any,
    ) -> bool:
        with get_file_io(filename_or_io) as file:
            content = file.read()
        content = content.encode() if isinstance(content, str) else content
        self._copy("cat >", remote_filename, content, print_input, arguments)
        return True

    def get_file(
        self,
        remote_filename: str,
        filename_or_io: Any,
        remote_temp_filename: str | None = None,
        print_output: bool = False,
        print_input: bool = False,
        **arguments: Any,
    ) -> bool:
        content = self._copy("cat <", remote_filename, b"", print_input, arguments)
        with get_file_io(filename_or_io, "wb") as file:
            file.write(content)
        return True

    def _copy(
        self, cat: str, path: str, stdin: bytes, print_input: bool, arguments: dict[str, Any]
    ) -> bytes:
        done = self._run(StringCommand(cat, QuoteString(path)), stdin, print_input, arguments)
        if done.status:
            raise OSError(done.stderr.decode(errors="replace").strip())
        return done.stdout

    def _run(
        self, command: StringCommand, stdin: bytes, print_input: bool, arguments: dict[str, Any]
    ) -> "Completed":
        settings: Any = dict(arguments)
        timeout_s = util.extract_control_arguments(settings).get("_timeout")
        # It is root already, and many cloud images have no sudo.
        settings["_sudo"] = bool(settings.get("_sudo") and settings.get("_sudo_user"))
        settings["_sudo_password"] = settings["_su_password"] = None
        line = util.make_unix_command_for_host(self.state, self.host, command, **settings)
        if print_input:
            echo(f"{self.host.print_prefix}>>> {line}", err=True)
        if self.session is None:
            raise ConnectionError("it is not connected")
        try:
            return self.session.run(line.get_raw_value(), stdin, timeout_s)
        except NodetuneError as error:
            # pyinfra fails one host for this, and every host for an error that it does not know.
            raise ConnectionError(str(error)) from None


def _require_whole(entry: str) -> None:
    """Refuse the first part of a selector, which would reach more nodes than the whole."""
    for argument in sys.argv[1:]:
        if entry in argument.split(",") and entry not in host_list.split(argument):
            raise InputError(
                f"pyinfra has split the selector in {argument} at its commas",
                hint="put it in an inventory file",
            )
