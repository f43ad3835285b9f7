from unittest.mock import Mock

import httpx2
import pytest
from aiohttp.web import HTTPNotFound
from lightkube import ApiError
from lightkube.resources.coordination_v1 import Lease
from lightkube.resources.core_v1 import PersistentVolume, PersistentVolumeClaim

from nodetune.cluster.objects import ApiPod, Requirement
from nodetune.cluster.reclaim.reclaimer import Reclaimer
from nodetune.cluster.reclaim.record import Record
from nodetune.cluster.scale.scaler import Scaler
from nodetune.model.errors import NodetuneError

POD = ApiPod("jobs", "a", volume_claims=("data",))


def refusing(code):
    request = httpx2.Request("GET", "http://127.0.0.1")
    response = httpx2.Response(code, json={"code": code, "message": "refused"}, request=request)
    call = Mock(side_effect=ApiError(request=request, response=response))
    return Mock(get=call, replace=call)


def reclaimer(client):
    return Reclaimer(client, None, None, "nodetune", 0, evicts=True)


def test_a_pod_is_confined_to_the_nodes_of_its_volume():
    term = {"matchExpressions": [{"key": "zone", "operator": "In", "values": ["a"]}]}
    spec = {"nodeAffinity": {"required": {"nodeSelectorTerms": [term]}}}
    claim = PersistentVolumeClaim.from_dict({"spec": {"volumeName": "disk"}})
    client = Mock(get=Mock(side_effect=[claim, PersistentVolume.from_dict({"spec": spec})]))
    assert reclaimer(client)._with_volumes(POD).terms == (Requirement.equal({"zone": "a"}),)


def test_a_missing_claim_is_unbound_and_a_forbidden_one_is_an_error():
    assert reclaimer(refusing(404))._with_volumes(POD) is None
    with pytest.raises(NodetuneError, match="cannot read the volumes of jobs/a: refused"):
        reclaimer(refusing(403))._with_volumes(POD)


def test_a_conflict_loses_the_lease_and_any_other_refusal_is_an_error():
    lease = Lease.from_dict({"metadata": {"name": "lease"}})
    assert reclaimer(Mock())._claim(lease, Record())
    assert not reclaimer(refusing(409))._claim(lease, Record())
    with pytest.raises(NodetuneError, match="cannot write the Lease"):
        reclaimer(refusing(404))._claim(lease, Record())


@pytest.mark.parametrize(("code", "error"), [(404, HTTPNotFound), (403, NodetuneError)])
def test_only_a_missing_workload_is_not_found(code, error):
    with pytest.raises(error):
        Scaler(refusing(code), None, None, None, 10).signal("jobs", "deployment", "a")
