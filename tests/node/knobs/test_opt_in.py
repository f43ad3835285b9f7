"""The knobs that a profile has to ask for."""

import pytest

from nodetune.model.errors import InputError
from nodetune.profiles import loading

CPU = "/sys/devices/system/cpu"
GOVERNOR = f"{CPU}/cpufreq/policy0/scaling_governor"
LATENCY = CPU + "/cpu{}/power/pm_qos_resume_latency_us"


def test_power_settings_are_set_and_undone(node):
    power = {"governor": "Performance", "max_wake_latency_us": 0}
    assert "no cpufreq driver" in node.problems(power=power)
    assert "no pm_qos_resume_latency_us" in node.problems(power=power)
    node.write(GOVERNOR, "powersave\n")
    node.write(f"{CPU}/cpufreq/policy0/scaling_available_governors", "performance powersave\n")
    for cpu in range(8):
        node.write(LATENCY.format(cpu), "0\n")

    def state():
        return [
            node.read(path).strip() for path in (GOVERNOR, LATENCY.format(0), LATENCY.format(1))
        ]

    assert node.problems(power=power) == ""
    assert "choose from performance, powersave" in node.problems(power={"governor": "fast"})
    node.apply(power=power)
    assert state() == ["performance", "0", "n/a"]
    node.apply()
    assert state() == ["powersave", "0", "0"]


def test_a_sysctl_is_set_without_a_partition_and_undone(node):
    profile = {
        "cpus": {"partition": False},
        "kernel": {"sysctls": {"net": {"ipv4.tcp_rmem": "1  2 3"}}},
    }
    assert "no sysctl net.ipv4.tcp_rmem" in node.problems(**profile)
    node.write("/proc/sys/net/ipv4/tcp_rmem", "4\t5\t6\n")
    node.apply(**profile)
    assert "-net.ipv4.tcp_rmem = 1 2 3\n" in node.read("/etc/sysctl.d/zz-nodetune.conf")
    node.write("/proc/sys/net/ipv4/tcp_rmem", "1\t2\t3\n")
    assert (node.problems(**profile), node.apply(**profile)) == ("", ([], []))
    node.rollback()
    assert node.read("/proc/sys/net/ipv4/tcp_rmem") == "4\t5\t6\n"


def test_extra_arguments_cost_a_reboot_to_add_and_to_drop(node):
    for kernel, present in (({"args": ["iommu=pt"], "hugepages_1g": 2}, True), ({}, False)):
        assert node.apply(kernel=kernel)[1] == ["reboot to load the kernel arguments"]
        node.reboot()
        assert ("hugepagesz=1G hugepages=2 iommu=pt" in node.read("/proc/cmdline")) == present
        assert node.apply(kernel=kernel) == ([], [])


def test_huge_pages_that_cannot_be_had_are_refused(node):
    node.write("/proc/meminfo", "MemTotal: 4194304 kB\n")
    node.write("/proc/cmdline", "ro hugepages=1")
    problems = node.problems(kernel={"hugepages_1g": 4})
    for cause in ("no huge pages of 1024 MiB", "4096 MiB of 4096 MiB", "already has hugepages="):
        assert cause in problems


def test_a_policy_option_needs_a_kubelet_that_has_it(node):
    kubelet = {"policy_options": ["strict-cpu-reservation"], "topology_policy": "restricted"}
    node.facts["kubelet_version"] = "Kubernetes v1.32.0"
    assert "no policy option strict-cpu-reservation; upgrade to 1.33" in node.problems(
        kubelet=kubelet
    )
    node.apply()
    node.checkpoint("static", "0-7")
    node.apply(kubelet=kubelet)
    settings = node.platform().kubelet.settings()
    assert settings["cpuManagerPolicyOptions"] == {"strict-cpu-reservation": "true"}
    assert settings["topologyManagerPolicy"] == "restricted"
    assert node.platform().kubelet.checkpoint() is None


@pytest.mark.parametrize(
    "kernel",
    [
        *(
            {"args": [word]}
            for word in ("a b", "a=$(b)", 'a="b"', "a\nb", "--", "isolcpus=1", "single")
        ),
        {"args": "iommu=pt"},
        {"sysctls": {"../etc/passwd": 1}},
        {"sysctls": {"vm.a": "1\nvm.b = 2"}},
        {"sysctls": {"kernel.core_pattern": "|/bin/sh"}},
        {"sysctls": {"vm.a": True}},
        {"hugepages_2m": -1},
    ],
)
def test_values_that_could_become_syntax_are_refused(kernel):
    with pytest.raises(InputError, match=f"site.toml: kernel.{next(iter(kernel))}: "):
        loading.check({"kernel": kernel}, "site.toml")


def test_sysctls_merge_one_by_one():
    layers = [{"vm.a": 1, "vm.b": 1}, {"vm.b": 2}]
    profile = loading.merge(loading.check({"kernel": {"sysctls": s}}, "") for s in layers)
    assert profile.kernel.sysctls == {"vm.a": "1", "vm.b": "2"}
