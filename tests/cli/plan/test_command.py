import json
import os

import pytest
import yaml

from nodetune.fleet import captures
from nodetune.model.example import example_snapshot


def test_the_example_is_drawn_with_its_reasons_and_its_cost(nodetune):
    shown = nodetune("plan", "--machine", "example").stdout
    for part in (
        "generated-example",
        "HHiiiiii",
        "GPU 0001:10:00.0",
        "about 4%",
        "192 before, 184 after",
    ):
        assert part in shown


def test_json_follows_the_contract_and_out_holds_the_files(nodetune, tmp_path):
    (tmp_path / "gpu-1.tar.gz").write_bytes(captures.pack(example_snapshot(2, 4, 2)))
    done = nodetune(
        "plan",
        "--machine",
        "gpu-1.tar.gz",
        "--profile",
        "training",
        "--json",
        "--out",
        "out",
        cwd=tmp_path,
    )
    document = json.loads(done.stdout)
    plan = document["hosts"]["gpu-1"]
    assert (document["version"], plan["housekeeping"], plan["warnings"]) == (1, "0,4,8,12", [])
    assert plan["gpus"][1] == {"pci": "0001:10:00.0", "numa_node": 1, "cpus": "5-7,13-15"}
    assert not [argument for argument in plan["kernel_args"] if "nohz_full" in argument]
    etc = tmp_path / "out/gpu-1/etc"
    assert "best-effort" in (etc / "kubernetes/kubelet.conf.d/90-nodetune.conf").read_text()
    assert "irqaffinity=0,4,8,12" in (etc / "default/grub.d/zzz-nodetune.cfg").read_text()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["plan"], "--machine example"),
        (["plan", "--machine", "absent"], "cannot read absent"),
        (["plan", "--machine", "."], "no CPUs are described"),
        (["plan", "--machine", "example", "--profile", "absent.toml"], "cannot read the profile"),
        (["plan", "absent.py"], "no inventory file"),
        (["verify"], "INVENTORY"),
        (["lab", "ssh"], "no lab node runs"),
    ],
)
def test_bad_input_exits_2_with_the_cause(nodetune, tmp_path, arguments, cause):
    done = nodetune(*arguments, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (2, "")
    assert cause in done.stderr
    assert "Traceback" not in done.stderr


def test_gke_gets_its_node_system_configuration(nodetune, tmp_path):
    (tmp_path / "p.toml").write_text("[kernel]\nhugepages_1g = 2\nsysctls.vm.max_map_count = 99999")
    done = nodetune("plan", "--machine", "example", "--gke", "--profile", tmp_path / "p.toml")
    assert yaml.safe_load(done.stdout) == {
        "kubeletConfig": {
            "cpuManagerPolicy": "static",
            "topologyManager": {"policy": "best-effort"},
        },
        "linuxConfig": {
            "cgroupMode": "CGROUP_MODE_V2",
            "hugepageConfig": {"hugepage_size1g": 2},
            "sysctl": {"vm.max_map_count": "99999"},
        },
    }
    assert "# Left out of this plan: kernel arguments." in done.stdout


def test_each_gpu_is_drawn_with_its_cpus_and_the_nic_on_its_switch(nodetune, tmp_path):
    snapshot = example_snapshot(2, 4, 4)
    for name, value in {"class": "0x020700", "vendor": "0x15b3", "numa_node": "0"}.items():
        snapshot.files[f"/sys/bus/pci/devices/0000:40:00.0/{name}"] = value
    for path, text in snapshot.files.items():
        (tmp_path / path[1:]).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path[1:]).write_text(text)
    for bus, switch in {"10": "01", "20": "02", "30": "02", "40": "01"}.items():
        link = tmp_path / f"sys/bus/pci/devices/0000:{bus}:00.0"
        target = f"devices/pci0000:00/0000:00:{switch}.0/0000:{switch}:00.0/{link.name}"
        os.renames(link, tmp_path / "sys" / target)
        link.symlink_to(f"../../../{target}")
    (tmp_path / "a.tar.gz").write_bytes(captures.pack(captures.load_machine(tmp_path)))
    planned = json.loads(nodetune("plan", "--machine", tmp_path / "a.tar.gz", "--json").stdout)
    assert planned["hosts"]["a"]["nics_near_gpus"] == {
        "0000:10:00.0": ["0000:40:00.0"],
        "0000:20:00.0": ["0000:30:00.0"],
        "0001:10:00.0": ["0001:30:00.0"],
        "0001:20:00.0": ["0001:30:00.0"],
    }
    shown = nodetune("plan", "--machine", tmp_path).stdout
    assert "GPU 0000:10:00.0, near CPUs 0-3,8-11 and NIC 0000:40:00.0" in shown
