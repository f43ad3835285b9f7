"""The controller's time, memory and open files for a fleet of mock hosts, over SSH on loopback.

    python -m benchmarks.fleet [--hosts 2000] [--timeout 10] [PART ...]

The hosts are the tests' stand-in server, in another process, which sends back stored answers at
once (mock_hosts.py). They are untuned for `apply --dry`, `plan` and `capture`, tuned for `status`,
`verify` and `why`, and in no cluster. Every command runs with 1,024 open files.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from benchmarks.mock_hosts import VARIANTS, add_nodes
from nodetune.fleet import captures
from nodetune.node.recorder.answer import MOST_EPISODES
from tests.stand_ins.fleet import StandInFleet

OPEN_FILES, VERIFIED_HOSTS = 1024, 100
MORE_HOSTS_THAN_FILES = 1100
FREEZES = ["connect", "banner", "auth", "channel", "exec", "output"]


@dataclass
class Run:
    seconds: float
    cpu_s: float
    peak_mb: float
    peak_files: int
    output: Path

    def hosts(self) -> dict:
        return json.loads(self.output.read_text())["hosts"]

    def __str__(self) -> str:
        return (
            f"{self.seconds:.1f} s, {self.cpu_s:.1f} s of CPU, {self.peak_mb:.0f} MB, "
            f"{self.peak_files} open files"
        )


def measure(fleet: StandInFleet, command: list, kind: str, hosts: int, frozen: int = 0) -> Run:
    users = {
        f"gpu-{n:04}": f"untuned{n % VARIANTS}" if kind == "untuned" else kind for n in range(hosts)
    }
    # They are spread evenly from the very last host, which is the worst case.
    for n, stage in enumerate(FREEZES[:frozen]):
        users[f"gpu-{hosts - 1 - n * hosts // frozen:04}"] += f"+frozen-{stage}"
    inventory = fleet.inventory(fleet.folder / "hosts.py", users)
    output, log = fleet.folder / "output", fleet.folder / "log"
    started, peak_files = time.monotonic(), 0
    with output.open("w") as stdout, log.open("w") as stderr:
        child = subprocess.Popen(
            [sys.executable, "-m", "nodetune.cli", *command, inventory],
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            cwd=fleet.folder,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILES,) * 2),
        )
    while not os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        peak_files = max(peak_files, count_files(child.pid))
        time.sleep(0.05)
    seconds = time.monotonic() - started
    _, _, usage = os.wait4(child.pid, 0)
    child.returncode = 0  # it has been waited for
    assert output.stat().st_size, log.read_text()
    cpu_s = usage.ru_utime + usage.ru_stime
    return Run(seconds, cpu_s, usage.ru_maxrss * 1024 / 1e6, peak_files, output)


def count_files(pid: int) -> int:
    try:
        return len(os.listdir(f"/proc/{pid}/fd"))
    except OSError:  # it has just ended
        return 0


def scale(fleet: StandInFleet, command: list, kind: str, state: str, hosts: int, timeout: int):
    name, tenth = " ".join(command), max(1, hosts // 10)

    def run_on(size: int, frozen: int = 0) -> Run:
        options = ["--timeout", str(timeout)] if frozen else []
        run = measure(fleet, [*command, *options], kind, size, frozen)
        said = run.output.read_text()
        counts = {state: size - frozen, "failed": frozen}
        expected = {f"{count:,} {word}" for word, count in counts.items() if count}
        summary = said.partition("\n")[0].partition(": ")[2]
        assert set(summary.split(", ")) == expected, said[:3000] + said[-3000:]
        print(f"{name}, {size} hosts, {frozen} frozen: {run}", flush=True)
        return run

    small, large = run_on(tenth), run_on(hosts)
    print(f"{name}: 10x the hosts takes {large.seconds / small.seconds:.1f}x the time")
    # On the small fleet, since two long runs differ by as much as a timeout.
    extra_s = run_on(tenth, min(tenth, len(FREEZES))).seconds - small.seconds
    print(f"{name}: frozen hosts add {extra_s:.1f} s, {extra_s / timeout:.2f}x --timeout {timeout}")


def apply(fleet: StandInFleet, hosts: int, timeout: int) -> None:
    scale(fleet, ["apply", "--dry"], "untuned", "would change", hosts, timeout)


def status(fleet: StandInFleet, hosts: int, timeout: int) -> None:
    scale(fleet, ["status"], "tuned", "tuned", hosts, timeout)


def plan(fleet: StandInFleet, hosts: int, timeout: int) -> None:
    hosts = min(hosts, MORE_HOSTS_THAN_FILES)
    run = measure(fleet, ["plan", "--json"], "untuned", hosts)
    assert sum("isolated" in host for host in run.hosts().values()) == hosts
    print(f"plan, {hosts} hosts: {run}", flush=True)


def capture(fleet: StandInFleet, hosts: int, timeout: int) -> None:
    hosts = min(hosts, MORE_HOSTS_THAN_FILES)
    run = measure(fleet, ["capture", "--out", "captures"], "untuned", hosts)
    saved = list((fleet.folder / "captures").iterdir())
    assert len(saved) == hosts
    assert captures.manifest(saved[0]).get("traits"), "the hosts' details were not read"
    print(f"capture, {hosts} hosts: {run}", flush=True)


def verify(fleet: StandInFleet, hosts: int, timeout: int) -> None:
    hosts = min(hosts, VERIFIED_HOSTS)
    run = measure(fleet, ["verify", "--quick", "--json"], "tuned", hosts)
    checks = [check for host in run.hosts().values() for check in host["checks"]]
    failed = {check["id"]: check["detail"] for check in checks if check["status"] == "fail"}
    assert checks
    assert not failed, failed
    tally = dict(Counter(check["status"] for check in checks))
    print(f"verify --quick, {hosts} hosts: {run}; checks: {tally}")
    print(f"verify --quick: {run.cpu_s / hosts:.3f} s of CPU a host", flush=True)


def why(fleet: StandInFleet, hosts: int, timeout: int) -> None:
    """With both options it does and keeps all that it does with one, or with neither."""
    run = measure(fleet, ["why", "--json", "--html", "why.html"], "tuned", hosts)
    with run.output.open("rb") as output:  # too large to load
        assert sum(line.count(b'"advice"') for line in output) == hosts * MOST_EPISODES
    assert f"And {(hosts - 1) * MOST_EPISODES} smaller" in (fleet.folder / "why.html").read_text()
    printed_mb = run.output.stat().st_size / 1e6
    print(f"why --json --html, {hosts} hosts: {run}; {printed_mb:.0f} MB printed", flush=True)


PARTS = {part.__name__: part for part in (apply, status, plan, capture, verify, why)}


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", help=", ".join(PARTS))
    parser.add_argument("--hosts", type=int, default=2000)
    parser.add_argument("--timeout", type=int, default=10)
    asked = parser.parse_args()
    if unknown := [name for name in asked.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]}")
    if asked.hosts < 2:
        parser.error("--hosts is at least 2")
    with tempfile.TemporaryDirectory() as scratch, StandInFleet(Path(scratch)) as fleet:
        add_nodes(fleet)
        for name in asked.parts or PARTS:
            PARTS[name](fleet, asked.hosts, asked.timeout)


if __name__ == "__main__":
    main()
