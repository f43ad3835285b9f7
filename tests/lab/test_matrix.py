"""The lab's variants. On each, the tests are steps, in order, on one node."""

import re

import pytest

from nodetune.lab.variants import VARIANTS
from nodetune.model.cpuset import CpuSet
from tests.lab.node import BOOT_ID, statuses

pytestmark = pytest.mark.matrix

# systemd-boot renews its random seed at every boot.
FILES = """
find /etc /boot /usr/local | sort
find /etc /boot -type f ! -name random-seed ! -path /boot/grub/grub.cfg | sort | xargs md5sum
find /var/lib -maxdepth 2 -path /var/lib/kubelet/config.yaml -exec md5sum {} +
"""
# The image's own was generated with no udev, so it calls the root by another name.
GRUB_CONFIG = "if [ -e /boot/grub/grub.cfg ]; then {}; fi"
SECURE_BOOT = "od -An -j4 -tu1 /sys/firmware/efi/efivars/SecureBoot-*"
LOADER = "cat /sys/firmware/efi/efivars/LoaderInfo-* | tr -d '\\0'"
# What each command must print, for the variant to be what it is said to be.
IDENTITY = {
    "uefi": {
        SECURE_BOOT: r"^ *1$",
        "efibootmgr": r"(?s)BootOrder: (\w+).*Boot\1[^\n]*shimx64",
        "containerd --version": r" v?2\.\d",
        "slurmd -V": "slurm",
    },
    "bls": {
        "findmnt -no FSTYPE /boot; grub-editenv --version": "^xfs",
        "grep -E 'blscfg|linux' /boot/grub2/grub.cfg": r"^blscfg$",
        "kubelet --version": r"v1\.30\.",
    },
    "arm64": {"uname -m": "aarch64", LOADER: "systemd-boot", "slurmd -V": "slurm"},
}
# A skip of one of these would hide what the variant is there to show.
KERNEL = ("next_boot_keeps_the_kernel_arguments", "busy_isolated_cpus_take_no_ticks")
PODS = ("guaranteed_pod_has_exclusive_cores", "agent_is_attached_over_nri")
SLURM = ("slurm_jobs_keep_their_cpus",)
MUST_PASS = {"uefi": KERNEL + PODS + SLURM, "bls": KERNEL + PODS, "arm64": KERNEL + SLURM}
JOB = "timeout 200 srun --exclusive --chdir=/ grep Cpus_allowed_list /proc/self/status"


@pytest.fixture(scope="module", params=VARIANTS)
def lab(boot, request):
    node = boot(variant=request.param)
    node.variant = VARIANTS[request.param]
    wait_until_ready(node)
    node.untuned_files, node.untuned_arguments = node.run(FILES), arguments(node)
    node.untuned_grub_config = node.run(GRUB_CONFIG.format("grub-mkconfig"))
    yield node
    node.cut_power()


def wait_until_ready(lab):
    lab.wait_for(lab.variant.ready[0])
    lab.run("systemctl is-system-running --wait || { systemctl --failed >&2; false; }")


def job_cpus(lab):
    return CpuSet.parse(lab.run(JOB).split()[1])


def isolated_cpus(lab):
    return CpuSet.parse(lab.run("cat /sys/devices/system/cpu/nohz_full").strip())


def arguments(lab):
    # GRUB puts the kernel's path there, with its device if the entry names one.
    line = re.sub(r"^BOOT_IMAGE=\(.*?\)", "BOOT_IMAGE=", lab.run("cat /proc/cmdline"))
    root = lab.run("findmnt -no UUID /").strip()
    return line.replace("root=/dev/vda1", f"root=UUID={root}").split()


def test_the_node_is_what_its_variant_says(lab):
    print(lab.run("uname -r; systemctl --version | head -1"))
    for command, pattern in IDENTITY[lab.variant.name].items():
        print(output := lab.run(command))
        assert re.search(pattern, output), command


def test_apply_with_a_reboot_leaves_a_slurm_job_alone(lab):
    if "slurmd" not in lab.variant.packages:
        pytest.skip("this variant has no Slurm")
    lab.wait_for("sinfo --noheader --states=idle | grep lab-node")
    job = lab.run("sbatch --parsable --chdir=/ -o /dev/null --wrap 'sleep 9999'").strip()
    lab.wait_for("pgrep -f '^sleep 9999$'")
    undisturbed = f"{BOOT_ID}; pgrep -f '^sleep 9999$'"
    before = lab.run(undisturbed)
    try:
        result = lab.nodetune("apply", "--reboot", "--yes", expect=3)
        assert (result["changes"], lab.run(undisturbed)) == ([], before)
        assert f"the Slurm job {job}" in str(result["notes"])
    finally:
        lab.run(f"scancel {job}")
        lab.wait_for(f"! ls /sys/fs/cgroup/system.slice/slurmstepd.scope/job_{job}")


def test_an_argument_that_panics_falls_back_to_the_old_ones(lab):
    # One try, as a real node has.
    lab.run("find /etc/default -name grub -exec sed -i 's/^NODETUNE_TRIAL/#&/' {} +")
    profile = lab.profile('kernel.args = ["init=/bin/false"]')
    try:
        error = lab.nodetune("apply", *profile, "--reboot", "--yes", expect=1)["error"]
    finally:
        lab.run("find /etc/default -name grub -exec sed -i 's/^#NODETUNE/NODETUNE/' {} +")
    assert "back on the old ones" in error
    console = lab.console.read_text(errors="replace")
    assert console.count("syncing: Attempted to kill init") == 1
    # The lab's own panic=1 would hide a trial that had not set its own.
    assert console.count("Rebooting in 10 seconds") == 1
    assert set(arguments(lab)) ^ set(lab.untuned_arguments) == {"nodetune.fallback"}


def test_one_reboot_loads_the_planned_arguments(lab):
    defaults = lab.profile("")  # with none, it would keep the one that panics
    isolated = lab.nodetune("plan", *defaults)["isolated"]
    assert lab.nodetune("apply", *defaults, "--reboot", "--yes")["changes"][-1] == "reboot"
    assert arguments(lab).count(f"nohz_full={isolated}") == 1
    assert set(lab.untuned_arguments) < set(arguments(lab))
    assert str(isolated_cpus(lab)) == isolated


def test_the_arguments_outlast_their_trial(lab):
    on_trial = arguments(lab)
    lab.reboot()
    wait_until_ready(lab)
    assert sorted(arguments(lab)) == sorted(
        word for word in on_trial if word not in ("nodetune.trial", "panic=10")
    )
    assert lab.nodetune("apply", "--dry")["state"] == "unchanged"


def test_verify_passes(lab):
    checks = statuses(lab.nodetune("verify"))
    print({status: [k for k in checks if checks[k] == status] for status in {*checks.values()}})
    assert [name for name in MUST_PASS[lab.variant.name] if checks[name] != "pass"] == []


def test_slurm_jobs_keep_their_cpus_and_cpu_spec_list_keeps_them_off_the_rest(lab):
    if "slurmd" not in lab.variant.packages:
        pytest.skip("this variant has no Slurm")
    assert str(job_cpus(lab)) == "0-3"
    reserved = lab.nodetune("plan")["cpu_spec_list"]
    edit = "sed -i '{}' /etc/slurm/slurm.conf && systemctl restart slurmctld slurmd"
    lab.run(edit.format(f"/^NodeName/s/$/ CpuSpecList={reserved}/"))
    try:
        assert job_cpus(lab) == isolated_cpus(lab)
    finally:
        lab.run(edit.format("s/ CpuSpecList=.*//"))


def test_rollback_restores_every_file_and_the_old_arguments(lab):
    lab.nodetune("rollback", "--reboot", "--yes")
    wait_until_ready(lab)
    assert arguments(lab) == lab.untuned_arguments
    assert set(lab.run(FILES).splitlines()) ^ set(lab.untuned_files.splitlines()) == set()
    assert lab.run(GRUB_CONFIG.format("cat /boot/grub/grub.cfg")) == lab.untuned_grub_config
