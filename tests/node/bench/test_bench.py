import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from nodetune.model.errors import NodetuneError
from nodetune.model.tiers import Setting
from nodetune.node.bench.arena import Arena
from nodetune.node.bench.hierarchy import Hierarchy
from nodetune.node.bench.layout import Case, lay_out, protection


def groups(pairing, arm):
    return {group.path: group for group in lay_out(Case("feed", pairing, arm, 16), [2, 3])}


def test_arms_differ_only_as_they_say():
    stock, tiers, limits, pinned = (
        groups("Burstable/Burstable", arm) for arm in ("stock", "tiers", "limits", "pinned")
    )
    critical, batch = "burstable/critical-0", "burstable/batch-0"
    assert (stock[critical].setting, stock[batch].setting) == (Setting(20), Setting(4))
    assert (tiers[critical].setting.weight, tiers[batch].setting.idle) == (10000, True)
    assert tiers["burstable"] == stock["burstable"]
    assert (stock[batch].limit, limits[batch].limit, limits[critical].limit) == (
        None,
        1.5 / 16,
        None,
    )
    assert (pinned[batch].cpus, pinned[critical].cpus) == ((2,), (3,))


def test_guaranteed_pods_keep_their_quota_under_tiers():
    assert groups("Guaranteed/Guaranteed", "tiers")["critical-0"].limit == 1.6


@pytest.mark.parametrize(
    ("pairing", "rating"),
    [
        ("Burstable/Burstable", "protected"),
        ("Burstable/Guaranteed", "partial"),
        ("BestEffort/Burstable", "unprotected"),
    ],
)
def test_the_rating_comes_from_the_policy(pairing, rating):
    assert protection(Case("feed", pairing, "tiers", 16), [0, 1]) == rating


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_its_cgroups_are_removed_however_it_ends(ending):
    try:
        with Arena():
            pass
    except NodetuneError as error:
        pytest.skip(str(error))
    running = subprocess.Popen([sys.executable, "-m", "nodetune.cli", "bench", "--quick"])
    top = Path(Hierarchy().top.replace(str(os.getpid()), str(running.pid)))
    try:
        assert eventually((top / "burstable/batch-15").exists)
    finally:
        running.send_signal(ending)
        running.wait()
    assert eventually(lambda: not top.exists())


def eventually(holds):
    return any(holds() or time.sleep(0.1) for _ in range(300))


@pytest.mark.parametrize("arm", ["lower", "lower-no-idle"])
@pytest.mark.parametrize("tier", ["batch", "normal"])
@pytest.mark.parametrize("pairing", ["Burstable/Burstable", "Guaranteed/Guaranteed"])
def test_the_no_raise_arms_have_no_weight_above_stock(arm, tier, pairing):
    case = Case("feed", pairing, arm, 16, tier)
    both = zip(lay_out(case, [0, 1]), lay_out(case._replace(arm="stock"), [0, 1]), strict=True)
    assert all(ours.setting.weight <= stock.setting.weight for ours, stock in both)
