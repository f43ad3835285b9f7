"""Runs GRUB's configuration as an unattended boot would, to find the kernel that it starts."""

from __future__ import annotations

import contextlib
import operator
import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol

from nodetune.model.errors import InputError
from nodetune.node.boot import bls, grub_files, grub_script
from nodetune.node.boot.grub_script import GrubCommand
from nodetune.node.linux import cmdline

# Stands in a value that GRUB would get from the hardware.
UNKNOWN = "\0"
# A device of our own, on which paths are those of the running system.
_MOUNTED = "(mounted)"
_MAX_STEPS, _MAX_DEPTH, _MAX_RUNS, _MAX_VALUE = 50_000, 100, 32, 1 << 16
_FEATURES = (
    "menuentry_id menuentry_options all_video_module default_font_path platform_search_hint "
    "timeout_style chainloader_bpb ntldr 200_final nativedisk_cmd"
)
_SUCCEED = (
    "true insmod echo loadfont save_env sleep serial terminal_input terminal_output fwsetup "
    "background_image background_color initrd initrdefi initrd16"
)
_STATUS: dict[str, bool] = dict.fromkeys(_SUCCEED.split(), True)
_STATUS.update(false=False, keystatus=False, cmostest=False)
_COMPARISONS = {"=": "eq", "==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}
_NUMERIC = ("-eq", "-ne", "-lt", "-le", "-gt", "-ge")


class Files(Protocol):
    def read(self, path: str) -> str | None: ...

    def exists(self, path: str) -> bool: ...

    def matching(self, pattern: str) -> list[str]: ...


@dataclass(frozen=True)
class Start:
    """The file that GRUB reads first."""

    config: str
    platform: str  # "pc", "efi" or UNKNOWN
    esp: str = ""

    @property
    def environment(self) -> str:
        return posixpath.join(posixpath.dirname(self.config), "grubenv")


@dataclass
class MenuEntry:
    title: str
    id: str
    file: str
    body: str
    commands: list[GrubCommand]
    is_submenu: bool = False
    is_bls: bool = False
    version: str = ""


@dataclass
class Boot:
    """What one run found."""

    entry: MenuEntry | None = None
    file: str = ""  # that has the `linux` command
    linux: GrubCommand | None = None
    kernel: str = ""  # its file, as GRUB names it
    arguments: list[str] = field(default_factory=list)  # as the kernel gets them, with init's
    entries: list[MenuEntry] = field(default_factory=list)  # of every menu that was shown
    # Each variable's last value, and the file that set it.
    variables: dict[str, tuple[str, str]] = field(default_factory=dict)
    scripts: list[str] = field(default_factory=list)  # the files that were run
    # Where GRUB looks for custom.cfg, and the folder that $prefix then names.
    custom: tuple[str, str] | None = None


def follow(files: Files, start: Start, *, one_shot: bool = True) -> list[Boot]:
    """Return a boot for each entry that GRUB can start, or raise InputError if they are unknown.

    `one_shot` says whether a pending `next_entry` counts. A condition that only the hardware
    decides is tried both ways. It may choose between entries that GRUB generates for this system's
    kernels, which all get our arguments, and must not matter otherwise.
    """
    boots: dict[object, Boot] = {}
    pending: list[dict[str, bool]] = [{}]
    runs = 0
    while pending:
        given = pending.pop()
        run = _Interpreter(files, start, dict(given), one_shot)
        boot = run.boot()
        runs += 1
        # A run takes each condition that is new to it as true. Try each as false, too.
        guesses = list(run.guesses.items())
        for index in range(len(given), len(guesses)):
            condition, _ = guesses[index]
            pending.append({**dict(guesses[:index]), condition: False})
        earlier = boots.setdefault((boot.file, boot.linux and boot.linux.entry), boot)
        same_cpus = cmdline.owned(earlier.arguments) == cmdline.owned(boot.arguments)
        all_edited = len(boots) == 1 or all(_is_generated(files, each) for each in boots.values())
        if not (same_cpus and all_edited) or runs > _MAX_RUNS:
            raise InputError(f"the entry that starts depends on `{list(given)[-1]}`")
    return list(boots.values())


def _is_generated(files: Files, boot: Boot) -> bool:
    if boot.entry and boot.entry.is_bls:
        return True
    return bool(boot.linux and grub_files.is_own(files.read(boot.file) or "", boot.linux))


class _Booted(Exception):
    """The kernel has started."""


class _Return(Exception):
    """A function has returned."""


@dataclass
class _Scope:
    variables: dict[str, str]
    exported: set[str]
    menu: list[MenuEntry] = field(default_factory=list)

    def child(self) -> _Scope:
        kept = {name: value for name, value in self.variables.items() if name in self.exported}
        return _Scope(kept, set(self.exported))


class _Interpreter:
    """One pass through the configuration. The method `_do_NAME` acts out the command NAME."""

    def __init__(
        self, files: Files, start: Start, guesses: dict[str, bool], one_shot: bool
    ) -> None:
        self._files, self._start, self.guesses = files, start, guesses
        self._one_shot = one_shot
        prefix = _MOUNTED + posixpath.dirname(start.config)
        given = {f"feature_{name}": "y" for name in _FEATURES.split()}
        given.update(prefix=prefix, cmdpath=prefix, fw_path=prefix, root="first")
        given.update(grub_platform=start.platform, grub_cpu=UNKNOWN)
        self._context = _Scope(given, {*given, "config_directory", "config_file"})
        self._functions: dict[str, tuple[str, list[GrubCommand]]] = {}
        self._parameters: list[str] = []
        self._status: bool | str = True  # or the text of a command whose result is unknown
        self._file, self._missing = start.config, ""
        self._steps = self._depth = 0
        self._found = Boot()

    def boot(self) -> Boot:
        try:
            self._do_source([_MOUNTED + self._start.config])
            self._show_menu()
        except _Booted:
            return self._found
        except _Return:
            pass
        if entry := self._found.entry:
            raise InputError(f"the default entry '{entry.title}' of {entry.file} loads no Linux")
        missing = f": it reads {self._missing}, which is not there" if self._missing else ""
        raise InputError(f"{self._start.config} leads to no boot entry{missing}")

    def _show_menu(self) -> None:
        menu, variables = self._context.menu, self._context.variables
        if not menu:
            return
        self._found.entries += menu
        for submenu in menu:
            if submenu.is_submenu:
                self._found.entries += _entries_in(submenu)
        default = variables.get("default", "")
        if UNKNOWN in default:
            raise InputError(f"{self._file} takes its default entry from the hardware")
        first, *rest = re.split(r"(?<!>)>(?!>)", default, maxsplit=1)
        entry = self._found.entry = _chosen(menu, first.replace(">>", ">"))
        if entry.is_submenu:
            self._context = self._context.child()
        self._context.variables["default"] = "".join(rest)
        self._run_in(entry.file, entry.commands, [entry.title])
        self._do_boot([])
        if entry.is_submenu:
            self._show_menu()
        raise _Return

    def _run_in(self, file: str, commands: list[GrubCommand], parameters: list[str]) -> None:
        outer = self._file, self._parameters
        self._file, self._parameters = file, parameters
        try:
            self._run(commands)
        finally:
            self._file, self._parameters = outer

    def _run(self, commands: list[GrubCommand]) -> None:
        self._depth += 1
        try:
            self._steps += 1 + len(commands)
            if self._steps > _MAX_STEPS or self._depth > _MAX_DEPTH:
                raise InputError(f"{self._file} runs in a loop")
            for command in commands:
                self._execute(command)
        finally:
            self._depth -= 1

    def _execute(self, command: GrubCommand) -> None:
        words, blocks = grub_script.expand(command.words, self._value), command.blocks
        name, *arguments = words or ["true"]
        if name == "if" and blocks:
            self._run(self._branch(blocks))
        elif name in ("while", "until") and blocks:
            while self._holds(blocks[0]) == (name == "while"):
                self._run(blocks[1])
        elif name == "for" and blocks:
            for value in arguments[2:]:
                self._set(arguments[0], UNKNOWN if "*" in value else value)
                self._run(blocks[1])
        elif name == "function" and blocks:
            self._functions["".join(arguments)] = self._file, blocks[0]
        elif name in ("menuentry", "submenu") and blocks:
            entry = _entry(command, command.words[1:], self._file)
            entry.title, entry.id = grub_script.title_and_id(arguments)
            self._context.menu.append(entry)
        elif name in grub_script.LINUX_COMMANDS and arguments:
            self._found.file, self._found.linux = self._file, command
            self._found.kernel = arguments[0]
            self._found.arguments = [_for_the_kernel(word) for word in arguments[1:]]
            self._status = True
        elif name == "!":
            self._status = not self._holds([replace(command, words=command.words[1:])])
        else:
            self._status = self._call(name, arguments)

    def _call(self, name: str, arguments: list[str]) -> bool | str:
        if name in self._functions:
            with contextlib.suppress(_Return):
                self._run_in(*self._functions[name], arguments)
            return self._status
        if name == "return":
            self._status = arguments[0] == "0" if arguments else self._status
            raise _Return
        if re.match(r"\w+=", name):
            return self._do_set([name])
        if name in ("chainloader", "uki", "multiboot", "multiboot2", "xen_hypervisor"):
            what = "a unified kernel image or another program"
            raise InputError(f"{self._file} starts {what}, by `{' '.join([name, *arguments])}`")
        if name.startswith("search"):
            options = [word for word in arguments if word.startswith("--set=")]
            named = arguments[1:2] if "." in name else [word[6:] for word in options]
            return self._set((named or ["root"])[0], "found")
        name = {"[": "test", ".": "source", "bls_import": "blscfg"}.get(name, name)
        if method := getattr(self, f"_do_{name}", None):
            return bool(method(arguments))
        for variable in re.findall(r"(?:--set[= ]|-s )(?:\d+:)?(\w+)", " ".join(arguments)):
            self._set(variable, UNKNOWN)
        return _STATUS.get(name, " ".join([name, *arguments]))

    def _branch(self, blocks: list[list[GrubCommand]]) -> list[GrubCommand]:
        """Return the branch that an `if` takes. Its blocks are conditions and branches in turn."""
        for condition, branch in zip(blocks[::2], blocks[1::2]):
            if self._holds(condition):
                return branch
        has_else = len(blocks) % 2 == 1
        return blocks[-1] if has_else else []

    def _holds(self, condition: list[GrubCommand]) -> bool:
        self._run(condition)
        return self._decide(self._status)

    def _decide(self, status: bool | str) -> bool:
        if isinstance(status, bool):
            return status
        return self.guesses.setdefault(status.replace(UNKNOWN, "?"), True)

    def _value(self, name: str) -> str:
        if name.isdigit():
            return "".join(self._parameters[int(name) - 1 : int(name)])
        if name == "?":
            return "0" if self._decide(self._status) else "1"
        if name == "#":
            return str(len(self._parameters))
        if name in ("@", "*"):
            return " ".join(self._parameters)
        return self._context.variables.get(name, "")

    def _set(self, name: str, value: str, file: str = "") -> bool:
        if len(value) > _MAX_VALUE:
            raise InputError(f"{self._file} gives {name} over {_MAX_VALUE} characters")
        self._context.variables[name] = value
        self._found.variables[name] = value, file or self._file
        return True

    def _locate(self, path: str) -> str:
        """Return where a path of GRUB's is mounted. Its device is one of the few that can be."""
        device = "".join(re.findall(r"^\([^)]*\)", path))
        rest = path[len(device) :]
        if device == _MOUNTED:
            return posixpath.normpath(rest)
        if not rest.startswith("/"):
            return posixpath.join(posixpath.dirname(self._file), rest)
        # What comes before /boot in a path is a subvolume of btrfs.
        places = ["".join(rest.partition("/boot/")[1:]), "/boot" + rest, rest]
        if esp := self._start.esp:
            on_first = (device.strip("()") or self._value("root")) == "first"
            if on_first and self._start.config.startswith(esp):
                places.insert(0, esp + rest)
            else:
                places.append(esp + rest)
        places = [posixpath.normpath(place) for place in places if place]
        for place in places:
            if self._files.exists(place):
                return place
        for place in places:
            if self._files.exists(posixpath.dirname(place)):
                return place
        return rest

    def _note_custom(self, path: str) -> None:
        if path.endswith("/custom.cfg"):
            self._found.custom = path, posixpath.dirname(self._locate(self._value("prefix") + "/x"))

    def _do_set(self, arguments: list[str]) -> bool:
        name, _, value = "".join(arguments[:1]).partition("=")
        return self._set(name, value)

    def _do_unset(self, arguments: list[str]) -> bool:
        for name in arguments:
            self._context.variables.pop(name, None)
        return True

    def _do_export(self, arguments: list[str]) -> bool:
        self._context.exported.update(arguments)
        return True

    def _do_boot(self, arguments: list[str]) -> bool:
        if self._found.linux:
            raise _Booted
        return False

    def _do_source(self, arguments: list[str]) -> bool:
        named = "".join(arguments[:1])
        path = self._locate(named)
        self._note_custom(path)
        if (text := self._files.read(path)) is None:
            self._missing = self._missing or path
            return False
        self._found.scripts.append(path)
        outer = self._value("config_directory")
        self._context.variables["config_directory"] = _MOUNTED + posixpath.dirname(path)
        self._run_in(path, _parse(text, path), self._parameters)
        self._context.variables["config_directory"] = outer
        return True

    def _do_configfile(self, arguments: list[str]) -> bool:
        outer, self._context = self._context, self._context.child()
        found = self._do_source(arguments)
        self._show_menu()
        self._context = outer
        return found

    _do_normal = _do_configfile

    def _do_load_env(self, arguments: list[str]) -> bool:
        named, wanted, words = self._value("prefix") + "/grubenv", [], iter(arguments)
        for word in words:
            if word in ("-f", "--file") or word.startswith("--file="):
                named = word.partition("=")[2] or next(words, "")
            elif not word.startswith("-"):
                wanted.append(word)
        path = self._locate(named)
        text = self._files.read(path)
        if text is None and self._start.platform != "pc" and self._files.exists(path):
            raise InputError(f"{path} is a link to nothing; mount the EFI partition")
        for name, value in grub_files.environment(text or "").items():
            if (name in wanted or not wanted) and (self._one_shot or name != "next_entry"):
                self._set(name, value, path)
        return text is not None

    def _do_blscfg(self, arguments: list[str]) -> bool:
        options = re.search(r"(?:-p|--path)[= ](\S+)|(\(\S+)", " ".join(arguments))
        named = (options and (options[1] or options[2])) or self._value("blsdir")
        folder = self._locate(named or "/loader/entries")
        paths = self._files.matching(f"{folder}/*.conf")
        for path in sorted(paths, key=lambda path: bls.version_key(path[:-5]), reverse=True):
            keys = bls.as_grub_reads(self._files.read(path) or "")
            if "linux" in keys and all(entry.file != path for entry in self._context.menu):
                self._context.menu.append(self._bls_entry(path, keys))
        return True

    def _bls_entry(self, path: str, keys: Mapping[str, list[str]]) -> MenuEntry:
        # Variables are expanded as the entry is read, not as it starts.
        options = keys.get("options", [self._value("default_kernelopts")])[0]
        options = re.sub(r"\$(\w*) ?", lambda match: f"{self._value(match[1])} ", options)
        body = f"\tlinux ($root){keys['linux'][0]} {options}\n"
        for key in ("initrd", "devicetree"):
            if found := [word for word in " ".join(keys.get(key, [])).split() if word[0] == "/"]:
                body += f"\t{key} {' '.join(f'($root){word}' for word in found)}\n"
        title, version = keys.get("title", keys["linux"])[0], keys.get("version", [""])[0]
        name = posixpath.basename(path).removesuffix(".conf")
        return MenuEntry(title, name, path, body, _parse(body, path), is_bls=True, version=version)

    def _do_test(self, arguments: list[str]) -> bool:
        words = arguments[:-1] if arguments[-1:] == ["]"] else arguments
        if any(UNKNOWN in word for word in words):
            return self._decide(f"[ {' '.join(words)} ]")
        return self._expression(words[:_MAX_DEPTH])

    def _expression(self, words: list[str]) -> bool:
        """Evaluate `test`'s words, using them up. With no words, it is true."""
        earlier = False  # whether an alternative before the last `-o` holds
        group = True  # whether every term since then holds
        negate = False
        while words:
            word = words.pop(0)
            if len(words) > 1 and (words[0] in _COMPARISONS or words[0] in _NUMERIC):
                value = _compare(word, words.pop(0), words.pop(0))
            elif words and word in ("-n", "-z"):
                value = bool(words.pop(0)) == (word == "-n")
            elif words and word in ("-e", "-f", "-s", "-d"):
                self._note_custom(path := self._locate(words.pop(0)))
                value = self._files.exists(path)
            elif word == ")":
                break
            elif word == "!":
                negate = not negate
                continue
            elif word == "-o":
                earlier, group = earlier or group, True
                continue
            elif word == "-a":
                continue
            else:
                value = self._expression(words) if word == "(" else bool(word)
            group, negate = group and value != negate, False
        return earlier or group


def _parse(text: str, path: str) -> list[GrubCommand]:
    try:
        return grub_script.parse(text)
    except InputError as error:
        raise InputError(f"{path}, {error}") from None


def _entry(command: GrubCommand, words: list[str], file: str) -> MenuEntry:
    title, name = grub_script.title_and_id(grub_script.expand(words))
    return MenuEntry(
        title, name, file, command.body, command.blocks[0], command.words[0] == "submenu"
    )


def _entries_in(submenu: MenuEntry) -> list[MenuEntry]:
    found = []
    for command in grub_script.walk(submenu.commands):
        if command.words[0] == "menuentry" and command.blocks:
            found.append(_entry(command, command.words[1:], submenu.file))
    return found


def _chosen(menu: list[MenuEntry], default: str) -> MenuEntry:
    named = [entry for entry in menu if default in (entry.title, entry.id)]
    # Whatever begins with a digit is a number, except that Red Hat's GRUB tries names first.
    if (number := re.match(r"\s*([0-9]{1,30})", default)) and not (named and named[0].is_bls):
        named = menu[int(number[1]) :]
    return (named or menu)[0]


def _compare(left: str, comparison: str, right: str) -> bool:
    if comparison in _COMPARISONS:
        return bool(getattr(operator, _COMPARISONS[comparison])(left, right))
    numbers = (int("".join(re.findall(r"^-?[0-9]{1,30}", side)) or 0) for side in (left, right))
    return bool(getattr(operator, comparison[1:])(*numbers))


def _for_the_kernel(word: str) -> str:
    escaped = re.sub(r"""([\\'"])""", r"\\\1", word).replace(UNKNOWN, "?")
    return f'"{escaped}"' if " " in word else escaped
