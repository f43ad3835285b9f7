def test_all_problems_are_reported_at_once(node):
    node.write("/proc/sys/kernel/osrelease", "5.4.0-100-generic")
    node.write("/etc/systemd/system.conf", "[Manager]\nCPUAffinity=0-1\n")
    node.path("/sys/fs/cgroup/cgroup.controllers").unlink()
    node.path("/boot/grub/grub.cfg").unlink()
    node.path("/usr/lib/systemd/system/containerd.service").unlink()
    node.facts["kubelet_version"] = "Kubernetes v1.27.1"
    problems = node.problems()
    for cause in (
        "Linux 5.4.0",
        "cgroup v2",
        "boot loader",
        "CPUAffinity=",
        "runtime",
        "kubelet 1.27",
    ):
        assert cause in problems


def test_tuned_is_named_when_its_profile_sets_the_same_keys(node):
    node.write("/etc/tuned/active_profile", "site\n")
    node.write("/etc/tuned/site/tuned.conf", "[main]\ninclude=partitioning\n")
    node.write(
        "/usr/lib/tuned/profiles/partitioning/tuned.conf",
        "[bootloader]\ncmdline_part=+nohz_full=${cores}\n[sysctl]\nkernel.timer_migration = 0\n",
    )
    assert node.problems() == ""
    node.start("tuned.service")
    assert "profile site, which also sets nohz_full, kernel.timer_migration" in node.problems()
    node.write("/etc/tuned/site/tuned.conf", "[sysctl]\nvm.swappiness=10\n")
    assert node.problems() == ""


def test_a_broken_file_is_a_problem_and_not_a_crash(node):
    node.write("/var/lib/kubelet/config.yaml", "a: [")
    node.write("/etc/containerd/config.toml", "version = ")
    assert "config.yaml is not valid YAML" in node.problems()
    assert "not valid TOML" in node.problems()
