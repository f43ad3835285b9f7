import pytest

from nodetune.cluster import informer
from nodetune.cluster.claims import Claim
from nodetune.cluster.reclaim import reclaimer
from nodetune.model.errors import NodetuneError


@pytest.fixture
def short_watches(monkeypatch):
    for name in ("WATCH_S", "_FIRST_WATCH_S"):
        monkeypatch.setattr(informer, name, 0.05)
    monkeypatch.setattr(informer, "GRACE_S", 0.3)


def test_nothing_is_evicted_until_a_dead_watch_works_again(small, short_watches):
    small.api.silent = True
    process = small.start()

    def lists():
        return sum(
            r.url.path.endswith("/pods") and "limit" in r.url.params for r in small.api.requests
        )

    small.wait_until(lambda: lists() > 1)
    assert "the cache is stale" in process.cycle()["waiting"]["jobs/waiting"]
    assert small.api.evicted == []
    small.api.silent = False
    small.wait_until(lambda: process.cycle() and small.api.evicted)
    assert small.api.evicted == ["idle"]


BUDGET = {"metadata": {"namespace": "jobs", "name": "b"}, "spec": {"selector": {}}}


@pytest.mark.parametrize(
    "change",
    [
        lambda objects: objects["pods"].pop(),
        lambda objects: objects["pods"][1]["status"].update(nominatedNodeName="b"),
        lambda objects: objects["priorityclasses"][0]["metadata"].pop("annotations"),
        lambda objects: objects.update(poddisruptionbudgets=[BUDGET]),
        lambda objects: objects["nodes"][0].update(spec={"unschedulable": True}),
    ],
)
def test_a_change_that_no_watch_has_reported_yet_stops_an_eviction(small, change):
    process = small.start()
    change(small.api.objects)
    assert "things changed" in process.cycle()["waiting"]["jobs/waiting"]
    assert small.api.evicted == []


def test_nothing_is_evicted_for_a_pod_whose_ephemeral_volume_is_unbound(small):
    small.api.objects["pods"][1]["spec"]["volumes"] = [{"name": "scratch", "ephemeral": {}}]
    small.api.refusals["/persistentvolumeclaims/waiting-scratch"] = [404]
    assert "not bound" in small.start().cycle()["waiting"]["jobs/waiting"]
    assert small.api.evicted == []


def test_a_choice_that_took_too_long_to_confirm_is_dropped(small, monkeypatch):
    monkeypatch.setattr(reclaimer, "_CONFIRMED_S", 0)
    small.start().cycle()
    assert small.api.evicted == []


def test_an_expired_watch_is_followed_by_a_list(small, short_watches):
    process = small.start()
    small.api.objects["pods"].pop()
    small.api.events["pods"] = [("ERROR", {"code": 410, "message": "too old resource version"})]
    small.wait_until(lambda: list(process.cache.pods.items) == ["idle"] and not process.cache.stale)


def test_an_event_may_hold_any_line_separator_but_a_newline(small):
    new = small.pod("new")
    new["metadata"]["annotations"] = {"note": "a\x85b\u2028c"}
    small.api.events["pods"] = [("ADDED", new)]
    process = small.start()
    small.wait_until(lambda: "new" in process.cache.pods.items)


@pytest.mark.parametrize(("node", "evicted"), [(None, ["idle"]), ("a", [])])
def test_an_unreadable_pod_is_logged_once_and_spares_only_its_node(small, caplog, node, evicted):
    huge = small.pod("huge", node)
    huge["spec"]["containers"][0]["resources"]["requests"] = {"cpu": "1e30"}
    small.api.objects["pods"].insert(0, huge)
    small.api.events["pods"] = [("MODIFIED", huge), ("BOOKMARK", {"metadata": {}})]
    process = small.start()
    small.wait_until(lambda: not small.api.events)
    process.cycle()
    assert (small.api.evicted, caplog.text.count("cannot read jobs/huge")) == (evicted, 1)


def test_start_up_outlasts_errors_but_not_a_missing_permission(small):
    small.api.refusals["/nodes"] = [429, 502, 503, 401, 403, 500, 502]
    assert list(small.start().cache.nodes.items) == ["a"]
    small.api.refusals["/pods"] = [403] * 99
    with pytest.raises(NodetuneError, match="cannot list pods: status 403"):
        small.start()


def claim(*results, requests=()):
    allocation = {"devices": {"results": [{"pool": "a", **result} for result in results]}}
    return {
        "metadata": {"namespace": "jobs", "name": "claim", "uid": "claim"},
        "spec": {"devices": {"requests": list(requests)}},
        "status": {"allocation": allocation} if results else {},
    }


GPU_0 = {"driver": "gpu.nvidia.com", "device": "gpu-0"}


@pytest.mark.parametrize(
    ("raw", "gpus"),
    [
        (claim(GPU_0, {**GPU_0, "device": "gpu-1"}), 2),
        (claim({**GPU_0, "adminAccess": True}), 0),
        (claim({"driver": "compute-domain.nvidia.com", "device": "channel-0"}), 0),
        (claim(requests=[{"exactly": {"deviceClassName": "gpu.amd.com", "count": 4}}]), 4),
        (claim(requests=[{"firstAvailable": [{"deviceClassName": "mig.nvidia.com"}]}]), 1),
    ],
)
def test_a_claim_counts_the_gpus_that_it_holds_or_asks_for(raw, gpus):
    assert Claim.read(raw).gpus == gpus


@pytest.mark.parametrize(
    ("refusals", "seen"), [([], True), ([404, 404], True), ([404] * 3, False), ([403] * 3, False)]
)
def test_a_pod_with_a_claim_is_judged_where_claims_can_be_read(small, refusals, seen):
    small.api.objects["pods"][0]["spec"] |= {
        "containers": [{}],
        "resourceClaims": [{"name": "gpu", "resourceClaimName": "claim"}],
    }
    small.api.objects["resourceclaims"] = [claim(GPU_0)]
    small.api.refusals["resourceclaims"] = refusals
    process = small.start()
    idle = [name for name, pod in process.cycle()["pods"].items() if pod["idle"]]
    assert (idle, process.cache.stale) == (["jobs/idle"] if seen else [], [])
