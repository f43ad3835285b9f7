"""Other people's files and kernel arguments can hold secrets, so no diff or preview shows them."""

import pytest

from nodetune.fleet.outcome import Outcome
from nodetune.node.apply.preview import installed_files
from nodetune.node.apply.scheduling import schedule
from nodetune.node.knobs.knob import DesiredState
from tests.stand_ins import boot_layouts as layouts


@pytest.fixture(params=layouts.ALL, ids=lambda layout: layout.__name__)
def with_a_secret(node, request):
    request.param(node)
    for top in ("boot", "efi", "etc", "proc/cmdline"):
        for path in [node.path(top), *node.path(top).rglob("*")]:
            if path.is_file() and path.name != "grubenv":
                path.write_bytes(path.read_bytes().replace(b" ro ", b" ro rootpw=S3CRET "))
    if defaults := node.read("/etc/default/grub"):
        node.write("/etc/default/grub", f'{defaults}GRUB_CMDLINE_LINUX="rootpw=S3CRET"\n')
    return node


def diff(node, desired):
    before = node.platform()
    return repr(Outcome.from_steps(before, schedule(before, desired)).diffs)


def test_a_diff_shows_only_our_arguments(with_a_secret):
    node = with_a_secret
    tuning = diff(node, node.desired())
    assert ("S3CRET" in tuning, "rcu_nocbs=1-3,5-7" in tuning) == (False, True)
    node.apply()
    assert "S3CRET" not in diff(node, DesiredState(None))


def test_the_files_of_a_plan_hold_only_our_arguments(with_a_secret):
    plan = with_a_secret.desired().plan
    assert "S3CRET" not in repr(installed_files(with_a_secret.platform(), plan))


@pytest.mark.parametrize(
    "theirs", ["--token=S3CRET", '"--token S3CRET --v=2"', "'--token=\"a S3CRET\"' # S3CRET"]
)
def test_a_diff_shows_only_our_part_of_a_shared_line(node, theirs):
    node.write("/etc/default/kubelet", f"KUBELET_EXTRA_ARGS={theirs}\n")
    tuning = diff(node, node.desired())
    node.apply()
    for shown, sign in ((tuning, "+"), (diff(node, DesiredState(None)), "-")):
        assert "S3CRET" not in shown
        assert f"{sign}KUBELET_EXTRA_ARGS= ... --config-dir=/etc/kubernetes" in shown
        assert "io.containerd.nri.v1.nri" in shown
