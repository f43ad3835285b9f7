"""Writes the script with which GRUB counts a trial boot, and falls back after it."""

from __future__ import annotations

import re
from collections.abc import Iterator

from nodetune.files.rendering import render
from nodetune.node.boot import grub_files, grub_script
from nodetune.node.boot.grub_menu import Boot
from nodetune.node.knobs.boot.loader import NoTrial, Trial
from nodetune.node.knobs.syntax import Blocks
from nodetune.node.linux import cmdline
from nodetune.node.platform import Platform

_FALLBACK = "nodetune-fallback"
_ENVIRONMENT_BLOCK_BYTES = 1024


def make(boot: Boot, wanted: list[str], tries: int, fallback_commands: str) -> Trial:
    assert boot.custom
    custom, prefix = boot.custom
    script = render(
        "grub-trial.cfg",
        tries=tries,
        wanted=" ".join(wanted),
        counter=grub_files.TRIAL_COUNTER,
        trial_words=cmdline.TRIAL_WORDS,
        trial_commands=_trial_commands(boot),
        commands=fallback_commands,
    )
    counter = f"{prefix}/{grub_files.TRIAL_COUNTER}"
    return Trial(counter, {counter: _counter(tries, tries)}, {custom: script})


def stages(trial: Trial, files: dict[str, str]) -> Iterator[tuple[dict[str, str], str]]:
    """Yield the files before the trial and after it, each with a word that the kernel must get."""
    scripts = {p: Blocks().set(files.get(p, ""), "nodetune", b) for p, b in trial.blocks.items()}
    yield {**scripts, **trial.files}, cmdline.TRIAL_WORDS.split()[-1]
    yield {**scripts, trial.counter: _counter(1, 0)}, cmdline.FALLBACK_MARKER


def is_used(counter: str) -> bool:
    values = grub_files.environment(counter)
    return values.get("nodetune_tries") != values.get("nodetune_given")


def used_up(counter: str) -> str:
    """Return the counter with no try left."""
    return _counter(int(grub_files.environment(counter).get("nodetune_given", "1")), 0)


def present_fallback(boot: Boot) -> str | None:
    """Return the commands of the fallback that an earlier run wrote, if it is still there."""
    bodies = (entry.body for entry in boot.entries if entry.id == _FALLBACK)
    return next((body.lstrip("\n") for body in bodies), None)


def fallback(boot: Boot, node: Platform, running: list[str]) -> str:
    """Return the commands that boot the running kernel with the `running` arguments."""
    images = re.findall(r"BOOT_IMAGE=(?:\(.*?\))?(\S+)", " ".join(node.kernel_args))
    endings = (f"-{node.kernel_release}", *images)
    for entry in boot.entries:
        if entry.is_submenu or entry.id in ("nodetune-trial", _FALLBACK):
            continue
        commands = grub_script.linux_commands(entry.body)
        kernels = [name for c in commands for name in grub_script.expand(c.words[1:2])]
        if entry.version == node.kernel_release or any(k.endswith(endings) for k in kernels):
            return _with_arguments(entry.body, running)
    raise NoTrial("the running kernel has no boot entry")


def _with_arguments(body: str, running: list[str]) -> str:
    # GRUB adds its own double quotes and backslashes, as it did for this boot.
    words = [re.sub(r'\\(.)|"', r"\1", word).replace("'", r"'\''") for word in running]
    line = " ".join(f"'{word}'" for word in words)
    # Ubuntu's try without an initrd is for its own entries.
    body = _without(re.sub(r"\\\r?\n", "", body), "savedefault|initrdfail")
    initrd = "".join(re.findall(r"(?m)^\s*(initrd(?:efi|16)?\s.*)$", body)[:1])
    body = _without(body, r"initrd(efi|16)?\s.*")
    return grub_script.rewrite(
        body, grub_script.linux_commands(body), lambda _: f"{line}\n\t{initrd}"
    )


def takes_trial_words(boot: Boot) -> bool:
    """Return whether a variable can add the trial's words to an entry.

    `blscfg` expands an entry's variables before custom.cfg is read.
    """
    is_bls = bool(boot.entry and boot.entry.is_bls)
    return bool(boot.linux and cmdline.TRIAL_VARIABLE in boot.linux.words) and not is_bls


def _trial_commands(boot: Boot) -> str | None:
    """Return a copy of the default entry with the trial's words, if no variable can add them."""
    if not (boot.entry and boot.linux):
        raise NoTrial("GRUB boots without a menu")
    if takes_trial_words(boot):
        return None
    body = _without(boot.entry.body, "savedefault")
    commands = grub_script.linux_commands(body)
    return grub_script.rewrite(
        body, commands, lambda line: cmdline.appended(line, cmdline.TRIAL_WORDS)
    )


def _without(body: str, commands: str) -> str:
    """Drop lines of an entry. With `savedefault`, our copy would become the default."""
    return re.sub(rf"(?m)^\s*({commands})\n", "", body).lstrip("\n").rstrip() + "\n"


def _counter(given: int, left: int) -> str:
    text = f"{grub_files.ENVIRONMENT_HEADER}nodetune_given={given}\nnodetune_tries={left}\n"
    return text.ljust(_ENVIRONMENT_BLOCK_BYTES, "#")
