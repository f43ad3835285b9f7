"""Which nodes an inventory's `@kubernetes` entries reach, and with what data."""

import json
import re
import subprocess
import sys
from itertools import permutations

import pytest

from nodetune.fleet.connectors import host_list
from nodetune.model.errors import InputError
from tests import forks

LOAD = """
import json, sys
from nodetune.fleet import pyinfra_inventory
from nodetune.model.errors import InputError
for source in sys.argv[1:]:
    try:
        hosts = [remote.host for remote in pyinfra_inventory.load(source)]
        found = {host.name.removeprefix("@kubernetes/"): host.data.dict() for host in hosts}
    except InputError as error:
        found = str(error)
    print(json.dumps(found))
"""


def load(*sources):
    """Each source's hosts with their data, or its error. No host is contacted."""
    printed = forks.output_of("-c", LOAD, *sources)
    return [json.loads(line) for line in printed.splitlines()]


def inventories(tmp_path, *lists):
    for number, entries in enumerate(lists):
        (tmp_path / f"hosts{number}.py").write_text(f"gpus = {list(entries)!r}")
    return [f"hosts{number}.py" for number in range(len(lists))]


def pyinfra(*arguments):
    return forks.python("-m", "pyinfra", *arguments)


def test_a_selector_with_two_labels_reaches_only_nodes_with_both(api):
    both, united = load(
        "@kubernetes/gpu=true,pool=canary", "@kubernetes/gpu=true,pool=main,@kubernetes/cpu-0"
    )
    assert (list(both), list(united)) == (["gpu-0"], ["gpu-1", "cpu-0"])


def test_an_argument_with_two_readings_is_refused(api):
    for error in load("@kubernetes/gpu=true,canary", "@kubernetes/gpu-0,pool=canary"):
        assert "could be a host, or a part of a label selector" in error


@pytest.mark.parametrize(
    "entries",
    [
        ["a", "b"],
        ["a", "@kubernetes/x=1,y!=2,!z"],
        ["@kubernetes/x=1,y in (a,b)", "root@a", "b"],
        ["@kubernetes/y notin (a,b),x=1", "@local"],
        ["@kubernetes/gpu-0", "a"],
        ["@kubernetes/x=1", "ssh://a?timeout=5"],
    ],
)
def test_a_list_splits_between_its_entries(entries):
    assert host_list.split(",".join(entries)) == entries


def test_a_selector_after_an_ssh_host_needs_its_prefix():
    with pytest.raises(InputError, match="'y=2' in"):
        host_list.split("@kubernetes/x=1,root@a,y=2")


def test_plain_pyinfra_does_not_run_on_half_a_selector(api):
    done = pyinfra("@kubernetes/gpu=true,pool=canary", "debug-inventory")
    assert (done.returncode, "pyinfra has split the selector" in done.stderr) == (1, True)


def test_a_label_reaches_the_control_plane_only_by_its_role(api):
    pool, role, name = load(
        "@kubernetes/pool=canary",
        "@kubernetes/node-role.kubernetes.io/control-plane=",
        "@kubernetes/control",
    )
    assert (list(pool), list(role), list(name)) == (["gpu-0", "cpu-0"], ["control"], ["control"])


def test_the_data_of_all_entries_merge_in_any_order_and_a_name_outranks_a_selector(api, tmp_path):
    entries = [
        ("@kubernetes/gpu-0", {"nodetune_profile": "training", "nodetune": {"cpus": {"a": 1}}}),
        ("@kubernetes/gpu=true", {"nodetune_profile": "inference", "rack": 7}),
        ("@kubernetes/pool=canary", {"nodetune": {"cpus": {"a": 2, "b": 3}}, "rack": 7}),
    ]
    for hosts in load(*inventories(tmp_path, *permutations(entries))):
        assert hosts["gpu-0"] == {
            "kubernetes_node": "gpu-0",
            "nodetune_profile": "training",
            "nodetune": {"cpus": {"a": 1, "b": 3}},
            "rack": 7,
        }
        assert hosts["gpu-1"]["nodetune_profile"] == "inference"
        assert "nodetune_profile" not in hosts["cpu-0"]


def test_two_selectors_that_disagree_are_refused_without_their_values(api, tmp_path):
    selectors = [
        ("@kubernetes/gpu=true", {"_sudo_password": "first-secret"}),
        ("@kubernetes/pool=canary", {"_sudo_password": "second-secret"}),
    ]
    settled = [*selectors, ("@kubernetes/gpu-0", {"_sudo_password": "its own"})]
    error, hosts = load(*inventories(tmp_path, selectors, settled))
    assert "both reach @kubernetes/gpu-0, and disagree on _sudo_password" in error
    assert "secret" not in error
    assert hosts["gpu-0"]["_sudo_password"] == "its own"


def test_a_deploy_under_plain_pyinfra_has_the_merged_data(api, tmp_path):
    entries = [("@kubernetes/gpu-0", {"nodetune_profile": "training"}), "@kubernetes/gpu=true"]
    (tmp_path / "deploy.py").write_text(
        "from pyinfra import host\nprint(host.name, host.data.get('nodetune_profile'))"
    )
    done = pyinfra("-y", *inventories(tmp_path, entries), "deploy.py")
    assert "@kubernetes/gpu-0 training" in done.stdout, done.stderr
    assert api.pods == {}


POOLS = """
serve = ["@kubernetes/pool=main"]
train = ["@kubernetes/pool=train"]
"""
LIMITED = """
import sys
from nodetune.fleet import pyinfra_inventory
from nodetune.model.errors import NodetuneError
from nodetune.kube import retry
import tenacity
retry.BACKOFF = tenacity.wait_none()
for source, *limits in map(str.split, sys.argv[1:]):
    try:
        print(*(remote.name for remote in pyinfra_inventory.load(source, limits)))
    except NodetuneError as error:
        print(error.exit_status, error)
"""


def outcomes(*runs):
    """For each inventory and its limits, the hosts, or the exit status and the error."""
    return forks.output_of("-c", LIMITED, *runs).splitlines()


def test_a_pool_with_no_node_stops_only_a_run_that_has_no_other(api, tmp_path):
    (tmp_path / "hosts.py").write_text(POOLS)
    *found, limited, alone, misspelt = outcomes(
        "hosts.py",
        "hosts.py serve",
        "hosts.py serve,train",
        "@kubernetes/pool=main,@kubernetes/pool=train",
        "hosts.py train",
        "@kubernetes/pool=a,@kubernetes/pool=b",
        "hosts.py serve,trian",
    )
    assert found == ["@kubernetes/gpu-1"] * 4
    assert re.match("2 .*no Linux node with pool=train,", limited)
    assert re.match("2 .*no Linux node with pool=a or pool=b,", alone)
    assert misspelt.startswith("2 --limit trian matches no host or group")


@pytest.mark.parametrize(("others", "status"), [(",@kubernetes/pool=main", 0), ("", 4)])
def test_a_site_check_fails_only_where_no_selector_finds_a_node(api, tmp_path, others, status):
    (tmp_path / "test_site.py").write_text("def test_name(host): assert host.backend.hostname")
    command = [sys.executable, "-m", "pytest", f"--hosts=@kubernetes/pool=train{others}"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, "pool=train" in done.stderr) == (status, bool(status))


def test_plain_pyinfra_fails_where_its_only_selector_finds_no_node(api):
    done = pyinfra("@kubernetes/pool=train", "exec", "--", "true")
    assert (done.returncode, "no Linux node with pool=train" in done.stderr) == (1, True)


def test_the_nodes_are_listed_in_spite_of_passing_errors_and_an_outage_is_no_bad_input(api):
    # Each inventory is listed twice, in two pages.
    statuses = iter([500, None, 410, None, 429, None, None, None])
    api.before = lambda method, offset: next(statuses, 503)
    found, error = outcomes("@kubernetes/pool=canary", "@kubernetes/pool=canary")
    assert found == "@kubernetes/gpu-0 @kubernetes/cpu-0"
    assert error == "1 cannot list the Nodes: status 503"
