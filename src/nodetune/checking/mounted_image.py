"""Verifies an image that is mounted on this machine."""

from pathlib import Path

from nodetune.checking import runner
from nodetune.checking.results import Results
from nodetune.node.apply import mounted_image
from nodetune.node.apply.reads import reads_for
from nodetune.profiles import loading


def verify(root: Path, profile_file: Path | None) -> Results:
    # A folder that is no image is bad input, not a failed check.
    mounted_image.snapshot(reads_for(), root=str(root))
    return {str(root): runner.verify_image(root, loading.load(profile_file))}
