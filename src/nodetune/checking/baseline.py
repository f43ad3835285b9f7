"""Takes a latency limit from the saved output of `verify`."""

from pathlib import Path

from nodetune.files.saved_output import saved_json

# Room for the difference between two runs on one healthy node.
_FACTOR, _ALLOWANCE_US = 2, 10


def timer_p99_limit_us(path: Path) -> int:
    """Return a latency limit, from the worst isolated CPU of any host in the baseline."""
    with saved_json(path, "verify", "jitter measurements") as saved:
        probed = [host["measurements"].get("jitter") for host in saved["hosts"].values()]
        runs = [run for jitter in probed if jitter for run in jitter["runs"] if run["timer"]]
        worst = max(run["timer"]["p99_us"] for run in runs if run["role"] == "isolated")
        return int(_FACTOR * worst + _ALLOWANCE_US)
