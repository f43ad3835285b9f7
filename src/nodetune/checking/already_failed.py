"""The failure of a check that only repeats an earlier one."""

import pytest


class AlreadyFailed(pytest.fail.Exception):  # type: ignore[misc,name-defined]
    """A check cannot be judged, for a cause that has already failed another.

    It is no skip, so pytest shows it as a failure. `nodetune verify` reports only the first.
    """
