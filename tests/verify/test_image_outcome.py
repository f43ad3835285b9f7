"""A later build step spoils a baked image, mostly without touching a file of ours."""

import shutil

import pytest

from nodetune import profiles
from nodetune.checking import runner
from nodetune.deploy import baking
from nodetune.deploy.host_config import HostConfig
from nodetune.knobs.reads import snapshot_arguments
from nodetune.model import paths
from nodetune.model.changes import encode
from nodetune.model.grub import CONFIG as GRUB_CONFIG
from nodetune.model.snapshot import Snapshot
from nodetune.node import image
from nodetune.platforms.platform import Platform
from tests.cli.test_bake import CAPTURE
from tests.stand_ins.node import CHECKPOINT, StandInNode

UNITS = paths.UNIT_FOLDER
KERNEL = "image_boots_with_the_kernel_arguments"
KUBELET = "image_gives_the_kubelet_the_plans_settings"
RUNTIME = "image_lets_the_agent_attach_to_the_runtime"
SLICES = "image_confines_host_services_and_no_pods"
STARTS = "image_starts_nodetunes_units"
HEADER = "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\n"


def bake(root, machine, profile=None):
    config = HostConfig(profiles.load(profile), False, False)
    found = Platform(Snapshot(**image.snapshot(**snapshot_arguments(), root=str(root))))
    steps = baking.baking_steps(config, found, baking.plan_image(config, machine))
    image.execute([encode(change) for step in steps for change in step.now], str(root))


@pytest.fixture(scope="module")
def spoil(tmp_path_factory):
    """Returns the failed checks of a baked root in which some files are added or edited."""
    folder = tmp_path_factory.mktemp("images")
    for shape, machine in {"known": CAPTURE, "any": None}.items():
        bake(StandInNode(folder / shape).root, machine)

    def run(files, shape="known"):
        root = folder / "spoiled"  # one name, so that one pytest process judges them all
        shutil.rmtree(root, ignore_errors=True)
        shutil.copytree(folder / shape, root, symlinks=True)
        for name, text in files.items():
            (path := root / name.lstrip("/")).parent.mkdir(parents=True, exist_ok=True)
            if text is None:
                path.unlink()
            elif isinstance(text, tuple):
                path.write_text(path.read_text().replace(*text))
            else:
                path.write_text(text)
        checks = runner.verify_image(root, None)["checks"]
        return {check["id"]: check["detail"] for check in checks if check["status"] == "fail"}

    return run


@pytest.mark.parametrize("shape", ["known", "any"])
def test_a_baked_image_passes(spoil, shape):
    assert spoil({}, shape) == {}


FOR_ANY_SHAPE = [
    (
        KUBELET,
        "/etc/kubernetes/kubelet.conf.d/zzz/site.conf",
        f"{HEADER}cpuManagerPolicy: none",
        "cpuManagerPolicy will be none, not static, by {}/zzz/site.conf",
    ),
    (
        KUBELET,
        "/var/lib/kubelet/kubeadm-flags.env",
        "KUBELET_KUBEADM_ARGS=--kube-reserved-cgroup=/runtime",
        "will exit on kubeReservedCgroup",
    ),
    (KUBELET, f"{UNITS}/kubelet.service", "", "missing or masked"),
    (
        RUNTIME,
        "/etc/containerd/config.toml",
        ("version = 2", 'version = 2\ndisabled_plugins = ["io.containerd.nri.v1.nri"]'),
        "disabled_plugins",
    ),
    (
        SLICES,
        f"{UNITS}/system.slice.d/99-site.conf",
        "[Slice]\nAllowedCPUs=1-3",
        f"system.slice will have the CPUs 0-{{}}, by {UNITS}/system.slice.d/99-site.conf",
    ),
    (SLICES, f"{UNITS}/slice.d/zz.conf", "[Slice]\nAllowedCPUs=", "will have every CPU"),
    (
        SLICES,
        f"{UNITS}/kubepods.slice.d/site.conf",
        "[Slice]\nAllowedCPUs=0",
        "kubepods.slice will keep pods or jobs on the CPUs 0",
    ),
    (STARTS, f"{UNITS}.control/{paths.APPLY_UNIT}", "", "missing or masked"),
    (
        STARTS,
        f"{UNITS}/{paths.AGENT_UNIT}.d/site.conf",
        "[Service]\nExecStart=\nExecStart=/bin/true",
        "will not run",
    ),
    (
        STARTS,
        f"{UNITS}/nodetune-.service.d/site.conf",
        "[Unit]\nConditionVirtualization=no",
        "sets ConditionVirtualization",
    ),
    (STARTS, GRUB_CONFIG, (" ro ", " ro systemd.unit=rescue.target "), "rescue.target"),
    (STARTS, paths.enabling_link(paths.AGENT_UNIT), None, "not enabled"),
    ("image_holds_a_whole_program", paths.PROGRAM, "#!", "cut short"),
    ("image_passes_preflight", "/usr/bin/python3", None, "python3"),
    (
        "image_has_the_plans_files_and_units",
        paths.enabling_link(paths.CONFIRM_UNIT),
        None,
        "enable",
    ),
    ("image_holds_no_state_of_another_node", CHECKPOINT, "{}", "cpu_manager_state"),
]
FOR_A_KNOWN_SHAPE = [
    (KERNEL, GRUB_CONFIG, (" ro ", " ro isolcpus=5 "), "also has isolcpus=5"),
    (KERNEL, GRUB_CONFIG, (" ro ", " ro -- "), "lacks rcu_nocbs"),
    (
        KERNEL,
        "/boot/grub/custom.cfg",
        "menuentry Site {\n linux /vmlinuz-6.12.0 ro\n}\nset default=Site\n",
        "lacks isolcpus",
    ),
]


@pytest.mark.parametrize(("check", "path", "text", "cause"), FOR_ANY_SHAPE + FOR_A_KNOWN_SHAPE)
def test_a_spoiled_image_fails_the_check_of_that_outcome(spoil, check, path, text, cause):
    detail = spoil({path: text}).get(check, "passed")
    assert all(part in detail for part in cause.split("{}"))


@pytest.mark.parametrize(
    ("check", "path", "text"), [row[:3] for row in FOR_ANY_SHAPE if row[0] in (KUBELET, SLICES)]
)
def test_an_image_for_any_shape_is_judged_by_what_it_will_write(spoil, check, path, text):
    assert check in spoil({path: text}, "any")
