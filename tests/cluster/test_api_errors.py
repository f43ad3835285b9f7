import httpx2
import pytest
from aiohttp.web import HTTPNotFound

from nodetune.cluster.objects import ApiPod, Requirement
from nodetune.cluster.reclaim.reclaimer import Reclaimer
from nodetune.cluster.reclaim.record import Record
from nodetune.cluster.scale.scaler import Scaler
from nodetune.kube.client import Client
from nodetune.model.errors import NodetuneError

POD = ApiPod("jobs", "a", volume_claims=("data",))


def answering(status, *bodies):
    """Return a client whose requests get these answers, in turn."""
    left = iter(bodies)
    transport = httpx2.MockTransport(lambda request: httpx2.Response(status, json=next(left)))
    transport.url = "http://stand-in"
    return Client(transport)


def refusing(code):
    return answering(code, {"code": code, "message": "refused"})


def reclaimer(client):
    return Reclaimer(client, None, None, "nodetune", 0, evicts=True)


def test_a_pod_is_confined_to_the_nodes_of_its_volume():
    term = {"matchExpressions": [{"key": "zone", "operator": "In", "values": ["a"]}]}
    spec = {"nodeAffinity": {"required": {"nodeSelectorTerms": [term]}}}
    client = answering(200, {"spec": {"volumeName": "disk"}}, {"spec": spec})
    assert reclaimer(client)._with_volumes(POD).terms == (Requirement.equal({"zone": "a"}),)


def test_a_missing_claim_is_unbound_and_a_forbidden_one_is_an_error():
    assert reclaimer(refusing(404))._with_volumes(POD) is None
    with pytest.raises(NodetuneError, match="cannot read the volumes of jobs/a: refused"):
        reclaimer(refusing(403))._with_volumes(POD)


def test_a_conflict_loses_the_lease_and_any_other_refusal_is_an_error():
    lease = {"metadata": {"name": "lease", "namespace": "nodetune"}}
    assert reclaimer(answering(200, lease))._claim(lease, Record())
    assert not reclaimer(refusing(409))._claim(lease, Record())
    with pytest.raises(NodetuneError, match="cannot write the Lease"):
        reclaimer(refusing(404))._claim(lease, Record())


@pytest.mark.parametrize(("code", "error"), [(404, HTTPNotFound), (403, NodetuneError)])
def test_only_a_missing_workload_is_not_found(code, error):
    with pytest.raises(error):
        Scaler(refusing(code), None, None, None, 10).signal("jobs", "deployment", "a")
