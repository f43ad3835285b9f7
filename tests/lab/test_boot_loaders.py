"""Our readers against GRUB and systemd themselves, on generated configurations. It needs no VM.

The programs are Debian 13's, whose GRUB has no blscfg. They are unpacked, and never installed.
"""

import json
import os
import random
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from nodetune.lab.tools import DEBIAN_KEYRING, run
from nodetune.model.errors import InputError
from nodetune.model.snapshot import Snapshot
from nodetune.node.boot import grub_files
from nodetune.node.boot.firmware import collect_boot
from nodetune.node.knobs.boot.loaders import boot_loader
from nodetune.node.knobs.boot.syntax import IN_GRUBENV, KernelArguments
from nodetune.node.linux.tree import Folder
from nodetune.node.platform import Platform
from tests.stand_ins import boot_layouts

SEEDS = range(int(os.environ.get("NODETUNE_TEST_SEEDS", "100")))
# The emulator has no such commands, so these functions get the words that a kernel would.
REPORT = """
function report { shift; for word in "$@"; do echo "<$word>"; done; halt; }
function linux16 { report "$@"; }
function linuxefi { report "$@"; }
"""
WORDS = [
    *("ro", "a=1,2", '"b c"', "'$d'", "$spaced", '"$spaced"', "${one}x", "e=$unset", "$unset"),
    *("$local", "$from_env", "f\\ g", "\\\n  h", "i#j", "--", '"k\\$"', "l${spaced}m", "$1"),
]
CONDITIONS = [
    *('[ "$one" = 1 ]', "[ x$unset != x ]", '[ -z "$unset" -a -n "$one" ]', "true", "false"),
    *("[ $one -gt 3 -o $one -le 1 ]", "[ ! -f $prefix/none ]", "[ -s $prefix/grubenv ]"),
    *('[ "$from_env" ]', "[ $unset ]", "[ 1 = 1 -o 1 = 2 -a 1 = 2 ]", "[ -d $prefix ]"),
    *("[ 1 = 2 -a 1 = 2 -o 1 = 1 ]", 'test "$spaced" == "p q"', "[ ( a = b -o a ) -a b ]"),
]


@pytest.fixture(scope="module")
def program():
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nodetune"
    root, partial = cache / "boot-loaders", cache / "boot-loaders.partial"
    if not root.exists():
        shutil.rmtree(partial, ignore_errors=True)
        cache.mkdir(parents=True, exist_ok=True)
        run(
            *("mmdebstrap", "--variant=extract", f"--keyring={DEBIAN_KEYRING}"),
            *("--include=grub-emu,systemd-boot-tools", "trixie", partial),
        )
        partial.rename(root)
    libraries = root / "usr/lib/x86_64-linux-gnu"
    search = ":".join(str(libraries / name) for name in ("", "systemd", "pulseaudio"))
    loader = [libraries / "ld-linux-x86-64.so.2", "--library-path", search]

    def call(name, *arguments, within=(), **environment):
        return subprocess.run(
            [*within, *loader, root / "usr/bin" / name, *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=20,
            env={"PATH": os.defpath, "TERM": "dumb", **environment},
        )

    return call


def write(root, files):
    for path, text in files.items():
        (root / path[1:]).parent.mkdir(parents=True, exist_ok=True)
        (root / path[1:]).write_text(text)


def our_reader(root):
    snapshot = Snapshot()
    collect_boot(snapshot, Folder(str(root)))
    return boot_loader(Platform(snapshot))


def emulate(program, root):
    """Returns the words that were reported, as GRUB would quote them for the kernel."""
    write(root, {"/device.map": ""})
    output = program("grub-emu", "-r", "host", "-d", root / "boot/grub", "-m", root / "device.map")
    words = re.findall(r"<([^<>\n]*)>", output.stdout)
    return [f'"{word}"' if " " in word else word for word in words]


def generate_menu(rng, defaults, above=(), depth=0):
    lines = []
    for index in range(rng.randint(1, 4)):
        name = f"{'abc'[depth]}{rng.randrange(1000)}"
        title = rng.choice([f"Linux {name}", f"{name} > old", f"9 {name}"])
        option = rng.choice(["--id ", "--id=", "--class os $id_option "])
        path = (*above, rng.choice([str(index), name, title.replace(">", ">>")]))
        defaults.append(">".join(path))
        if depth < 2 and rng.random() < 0.3:
            inner = generate_menu(rng, defaults, path, depth + 1)
            lines.append(f"submenu '{title}' {option}{name} {{\n{inner}}}\n")
            continue
        words = " ".join(rng.choices(WORDS[:-1], k=rng.randint(0, 5)))
        command = f"{rng.choice(['linux16', 'linuxefi'])} /vmlinuz {name} {words}"
        if rng.random() < 0.3:
            command = f"if {rng.choice(CONDITIONS)}; then {command} yes\nelse\n{command} no; fi"
        lines.append(f'menuentry "{title}" {option}{name} {{ # it\'s\n\t{command}\n}}\n')
    return "".join(lines)


def generate_grub(rng):
    defaults = ["", "7", "none"]
    menu, custom = generate_menu(rng, defaults), generate_menu(rng, defaults)
    environment = {"saved_entry": rng.choice(defaults), "from_env": rng.choice(["", "n=1 o"])}
    if rng.random() < 0.2:
        environment["next_entry"] = rng.choice(defaults)
    text = boot_layouts.header(rng.choice([*defaults, "${saved_entry}", "${saved_entry}"]))
    text += f"if {rng.choice(CONDITIONS)}; then default='{rng.choice(defaults)}'; fi\n"
    text += menu + boot_layouts.SOURCES_CUSTOM
    if rng.random() < 0.3:
        custom += f"set default='{rng.choice(defaults)}'\n"
    start = f"{REPORT}one=1; set spaced='p q'\nid_option=--id; local=here\n"
    start += "set timeout=0\nexport one spaced id_option timeout\n"
    if rng.random() < 0.3:
        start += f"set default='{rng.choice(defaults)}'\n"
    start += f"{rng.choice(['source', 'configfile', '.'])} $prefix/menu.cfg\n"
    files = {"grub.cfg": start, "menu.cfg": text, "custom.cfg": custom}
    files["grubenv"] = boot_layouts.grubenv(**environment)
    ending = rng.choice(["\n", "\n", "\r\n"])
    return {
        f"/boot/grub/{name}": text.replace("\n", ending) if name != "grubenv" else text
        for name, text in files.items()
    }


@pytest.mark.parametrize("seed", SEEDS)
def test_the_same_entry_starts_with_the_same_words_as_in_grub(program, tmp_path, seed):
    write(tmp_path, generate_grub(random.Random(seed)))
    ours = our_reader(tmp_path).next_arguments()
    theirs = [*emulate(program, tmp_path), "--"]
    assert ours == theirs[: theirs.index("--")]


def versions(rng):
    endings = rng.choice([["-1-amd64", "-10-amd64", "-9-amd64"], ["-70.el9", "-427.el9"]])
    found = (f"6.{rng.choice([1, 9, 12])}.{rng.choice([0, 8, 30])}" for _ in range(4))
    return sorted({version + rng.choice(endings) for version in found})


@pytest.mark.parametrize("seed", SEEDS)
def test_systemd_picks_the_same_entry_and_options(program, tmp_path, seed):
    rng = random.Random(seed)
    files, names = {}, []
    for version in versions(rng):
        names.append(name := f"{rng.choice(['debian', 'arch'])}-{version}")
        partition = rng.choice(["/efi", "/boot"])
        lines = [f"linux /{name}", f"version {version}", f"options {name}", "# options no", ""]
        lines += rng.sample([f"sort-key {rng.choice('ab')}", "options\tb=1  c", "machine-id 1"], 2)
        rng.shuffle(lines)
        count = rng.choice(["", "", "+2", "+0-3", "+1-1"])
        files[f"{partition}/loader/entries/{name}{count}.conf"] = "\n".join(lines)
        files[f"{partition}/{name}"] = ""
    default = rng.choice(["", "none", "debian-*", "*-6.9.*", f"{rng.choice(names)}.conf"])
    write(tmp_path, {**files, "/efi/loader/loader.conf": f"default {default}\n" * bool(default)})
    (tmp_path / "boot").mkdir(exist_ok=True)
    assert our_reader(tmp_path).next_arguments() == systemd_default(program, tmp_path)


def systemd_default(program, root):
    # It wants each partition to be a mount point, which they are in a namespace of its own.
    script = 'for name in efi boot; do mount --bind "$0/$name" "$0/$name"; done; exec "$@"'
    listed = program(
        *("bootctl", f"--root={root}", "--esp-path=/efi", "--boot-path=/boot", "--json=short"),
        "list",
        within=["unshare", "--map-root-user", "--mount", "sh", "-ec", script, root],
        SYSTEMD_RELAX_ESP_CHECKS="1",
        SYSTEMD_RELAX_XBOOTLDR_CHECKS="1",
    )
    assert listed.returncode == 0, listed.stderr
    return next(entry for entry in json.loads(listed.stdout) if entry["isDefault"])[
        "options"
    ].split()


def test_systemd_takes_the_trial_and_then_the_fallback(program, node):
    boot_layouts.systemd_boot(node)
    node.apply()
    assert "nodetune.trial" in systemd_default(program, node.root)
    boot_layouts.count_down(node)
    assert systemd_default(program, node.root) == ["nodetune.fallback", "root=UUID=1", "ro"]


@pytest.mark.parametrize("layout", boot_layouts.WITH_GRUB, ids=lambda layout: layout.__name__)
def test_grub_accepts_every_script_that_we_leave(program, node, layout):
    layout(node)
    node.apply()
    scripts = list(node.path("/boot").rglob("*.cfg"))
    assert scripts
    for script in scripts:
        assert program("grub-script-check", script).returncode == 0, script


@pytest.mark.parametrize("script", ["if true; then", "menuentry a {", "echo 'a", "fi", "true\n}"])
def test_what_grub_rejects_is_refused(program, tmp_path, script):
    write(tmp_path, {"/boot/grub/grub.cfg": f"menuentry a {{ linux /a b; }}\n{script}\n"})
    assert program("grub-script-check", tmp_path / "boot/grub/grub.cfg").returncode
    with pytest.raises(InputError, match=r"grub\.cfg, line"):
        our_reader(tmp_path).next_arguments()


def test_grub_reads_and_writes_an_environment_block_that_we_edited(program, tmp_path):
    path = tmp_path / "grubenv"
    program("grub-editenv", path, "set", "kernelopts=ro isolcpus=5 a=b\\c", "lines=d\ne")
    edited = KernelArguments().set(path.read_text(), f"{IN_GRUBENV}kernelopts", "isolcpus=1-3")
    path.write_text(edited)
    program("grub-editenv", path, "set", "boot_success=1")
    expected = {"kernelopts": "ro a=b\\c isolcpus=1-3", "lines": "d\ne", "boot_success": "1"}
    assert (len(edited), grub_files.environment(path.read_text())) == (1024, expected)
    listed = program("grub-editenv", path, "list").stdout
    assert listed == "".join(f"{name}={value}\n" for name, value in expected.items())
