"""Seeded systemd units, for holding our reader against systemd."""

import random
from pathlib import PurePosixPath

FOLDERS = [
    "/etc/systemd/system.control",
    "/etc/systemd/system",
    "/usr/local/lib/systemd/system",
    "/usr/lib/systemd/system",
]
_WORDS = [
    "--a=1", "'--b=x y'", '--c="p q"', r"d\x20e", r"'f\'g'", r'"h\"i"', r"j\sk", "''", "%N", "%n",
    "%j", "100%%", "%t/x", "#l", "\\\n  m", "\\\n# no\n ; no\n\tn", r"o\\", r"\;", r"\101",
]  # fmt: skip
_USES = ["$V_A", "${V_A}", "$V_B", "x${V_B}y", "x$V_B", "$$V_A", "$V_C", '"$V_C"', "$V_D", "$V_A/x"]
_INLINE = [
    "V_A=1", '"V_A=1 2"', "V_B='3 4'", r'"V_B=\"5 6\" 7"', "V_C=", "V_C=%N", "V_D", r"V_D=a\tb",
]  # fmt: skip
_VALUES = [
    "1", "a b  ", '"a b"', "'a b'", '"a \\\n  b"', "a \\\n b",
    "'a\nV_D=b'", 'a "b c"', '"a" \'b\' c',
    r'"a\"b\\ \n"', r"a\ ", "a\r", "", "a # b", "\"'a b' c\"", r"'a\ b'", '"a" ', "a\\\n",
]  # fmt: skip


def environment_file(rng):
    starts = ["V_A=", "V_B = ", " V_C=", "V_D=", "export V_A=", "1V="]
    lines = [rng.choice(starts) + rng.choice(_VALUES) for _ in range(rng.randint(1, 4))]
    lines += rng.sample(["# V_A='no", "; V_B=no", "", "V_C"], 2)
    rng.shuffle(lines)
    return "\n".join(lines) + rng.choice(["", "\n"])


def generate(seed, program, *, type_wide=False, variables=True):
    """Return a unit's name, its files and its links. No two seeds share a name but `service.d`."""
    rng = random.Random(seed)
    unit, alias, etc = f"gen{seed}-a-b.service", f"alias{seed}.service", f"/etc/generated/{seed}"

    def command():
        words = rng.choices(_WORDS + _USES * 2 * variables, k=rng.randint(1, 6))
        prefix = rng.choice(["", "", "-", "+", ":", "-:"])
        return f"ExecStart=\nExecStart={prefix}{program} {' '.join(words)}"

    def text(*first):
        choices = [
            command(),
            *(f"Environment = {' '.join(rng.sample(_INLINE, 2))}" for _ in range(2)),
            "Environment=",
            "EnvironmentFile=",
            *(f"EnvironmentFile=-{etc}/{name}" for name in ("a.env", "%N", "*.env", "absent")),
            "EnvironmentFile=relative",
            "UnsetEnvironment=V_A V_C=",
            "# Environment=V_A=no \\",
            "[Unit]\nEnvironment=V_A=no\n[Service]",
        ]
        lines = "\n".join(["[Service]", *first, *rng.sample(choices, 4), ""])
        return lines.replace("\n", rng.choice(["\n", "\n", "\r\n"]))

    homes = rng.sample(FOLDERS[1:], 2)
    files = {f"{folder}/{unit}": text("Type=oneshot", command()) for folder in homes}
    names = ("a.env", "b.env", ".c.env", PurePosixPath(unit).stem)
    files |= {f"{etc}/{name}": environment_file(rng) for name in names}
    links = {f"{FOLDERS[1]}/{alias}": f"{homes[0]}/{unit}"}
    owners = [unit, unit, alias, f"gen{seed}-.service", f"gen{seed}-a-.service"]
    for _ in range(8):
        owner = rng.choice(owners + ["service"] * type_wide)
        name = rng.choice(["10.conf", "20.conf", "9.conf", "a.conf", ".h.conf", "z.conf.bak"])
        path = f"{rng.choice(FOLDERS)}/{owner}.d/{name}"
        if path not in files and rng.random() < 0.15:
            links[path] = "/dev/null"
        elif path not in links:
            files[path] = text()
    return unit, files, links


def write(root, files, links):
    for path, content in {**files, **links}.items():
        file = root / path.lstrip("/")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(content) if path in files else file.symlink_to(content)
