"""Unpacks Debian's packages into the project's cache, without installing them."""

import os
import shutil
from pathlib import Path

from nodetune.lab.tools import DEBIAN_KEYRING, run


def unpacked(suite, *packages):
    """Return a folder with the files of these packages, and not of those that they depend on."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "nodetune"
    root = cache / f"{packages[0]}-{suite}"
    if root.exists():
        return root
    work = cache / f"{root.name}.partial"
    shutil.rmtree(work, ignore_errors=True)
    work.mkdir(parents=True)
    fetch = (
        'export APT_CONFIG="$MMDEBSTRAP_APT_CONFIG" && apt-get update --error-on=any && '
        f'mkdir "$1/debs" && cd "$1/debs" && apt-get download {" ".join(packages)}'
    )
    expiry = run("apt-config", "dump", "Acquire::Check-Valid-Until").splitlines()
    run(
        *("mmdebstrap", "--variant=extract", "--skip=update", f"--keyring={DEBIAN_KEYRING}"),
        *(f"--aptopt={line}" for line in expiry),
        *(f"--setup-hook={fetch}", "--setup-hook=sync-out /debs .", suite, "/dev/null"),
        cwd=work,
    )
    for package in work.glob("*.deb"):
        run("dpkg-deb", "--extract", package, work / "root")
    (work / "root").rename(root)
    shutil.rmtree(work)
    return root
