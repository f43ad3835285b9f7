"""Time and memory of planning 1,000 hosts of 192 CPUs, as a ratio to planning 100."""

import time
import tracemalloc

from nodetune.fleet.plans import PlanReport
from nodetune.model import documents
from nodetune.model.example import example_snapshot
from nodetune.model.profile import Profile
from nodetune.node.platform import Platform
from nodetune.planning.planner import make_plan


def plan_fleet(hosts: int) -> str:
    """What `nodetune plan --json` does once the hosts have answered."""
    reports = {}
    for host in range(hosts):
        node = Platform(example_snapshot())
        reports[f"gpu-{host}"] = PlanReport.of(node, make_plan(node.machine, Profile()), [])
    return documents.dump({"hosts": {name: report.as_json() for name, report in reports.items()}})


def cost(hosts: int) -> tuple[float, float]:
    started = time.process_time()
    plan_fleet(hosts)
    seconds = time.process_time() - started
    tracemalloc.start()
    plan_fleet(hosts)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    print(f"{hosts} hosts: {seconds:.2f} s, {peak / 1e6:.1f} MB")
    return seconds, peak


if __name__ == "__main__":
    small, large = cost(100), cost(1000)
    print(f"ratio: {large[0] / small[0]:.1f}x the time, {large[1] / small[1]:.1f}x the memory")
