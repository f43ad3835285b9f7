"""Finds other people's data, which the project does not hold, through NODETUNE_TEST_DATA."""

import os
from pathlib import Path

import pytest

VARIABLE = "NODETUNE_TEST_DATA"
# With the variable unset, nothing exists below this.
_FOLDER = Path(os.environ.get(VARIABLE) or os.devnull).absolute()
MACHINES = _FOLDER / "machines"
RECORDINGS = _FOLDER / "recordings"
REQUESTS = _FOLDER / "traces/azure_llm_2023_code_requests.csv"


def needs(path):
    """Marks a test that reads the path, to skip without it."""
    reason = f"{VARIABLE} names no folder that has {path.relative_to(_FOLDER)}"
    return pytest.mark.skipif(not path.exists(), reason=reason)
