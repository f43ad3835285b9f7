"""`compare`, on captures of stand-in servers."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from nodetune.compare import sources
from nodetune.compare.differences import compare
from nodetune.compare.traits import of_kubelet, traits_of
from nodetune.fleet import bundle, captures
from nodetune.model.snapshot import Snapshot
from nodetune.node.linux.hardware import collect_hardware
from tests import outside_data
from tests.stand_ins.gpu_server import CPU, MI300X, PCI, RDMA, StandInServer

SHAPES = [{"cores": 8, "gpus": 8}, {"cores": 8, "gpus": 4}, {"cores": 4, "gpus": 2, "gpu": MI300X}]
# By a node's number, whose remainder by three is its shape: the key, its value, and the fault.
PLANTED = {
    3: ("gpus.count", 7, lambda s: s.remove(f"*/{s.gpus[5]}*")),
    22: ("cpus.online", 14, lambda s: s.set(f"{CPU}/online", "0-6,8-14\n")),
    41: ("memory_gib", 976.0, lambda s: s.set("/proc/meminfo", f"MemTotal: {976 << 20} kB\n")),
    60: (
        "gpus.link_width",
        "16 and 8",
        lambda s: s.set(f"{PCI}/{s.gpus[1]}/current_link_width", "8"),
    ),
    79: ("firmware.bios", "2.1", lambda s: s.set("/sys/class/dmi/id/bios_version", "2.1\n")),
    98: ("microcode", "0x2b000461", lambda s: s.replace("/proc/cpuinfo", "5c0", "461")),
    117: ("kernel.args.iommu", None, lambda s: s.replace("/proc/cmdline", " iommu=pt", "")),
    136: (
        "gpus.driver",
        "570.26.15",
        lambda s: s.replace("/proc/driver/nvidia/version", "86", "26"),
    ),
    155: (
        "governor",
        "performance and powersave",
        lambda s: s.set(f"{CPU}/cpufreq/policy3/scaling_governor", "powersave\n"),
    ),
    174: (
        "kubelet.settings.cpuManagerPolicy",
        "none",
        lambda s: s.replace("/var/lib/kubelet/config.yaml", "static", "none"),
    ),
}


def traits(**counts):
    return {
        "cpus.online": 96,
        "gpus.count": 8,
        **{k.replace("_", ".", 1): v for k, v in counts.items()},
    }


def fleet(*groups):
    return {f"{at}-{n}": own for at, (size, own) in enumerate(groups) for n in range(size)}


def found_in(nodes):
    return {(d.key, host): v for d in compare(nodes).differences for host, v in d.hosts.items()}


def test_each_planted_difference_among_200_nodes_is_named_and_nothing_else(nodetune, tmp_path):
    for number in range(200):
        server = StandInServer(**SHAPES[number % 3], serial=number)
        if number in PLANTED:
            PLANTED[number][2](server)
        (tmp_path / f"gpu-{number}.tar.gz").write_bytes(server.as_tar())
    done = nodetune("compare", tmp_path, "--json", "--html", tmp_path / "fleet.html")
    assert done.returncode == 3, done.stderr
    document = json.loads(done.stdout)
    found = [(d["key"], *pair) for d in document["differences"] for pair in d["hosts"].items()]
    assert set(found) == {(key, f"gpu-{n}", value) for n, (key, value, _) in PLANTED.items()}
    assert sorted(len(shape["hosts"]) for shape in document["shapes"]) == [66, 67, 67]
    page = (tmp_path / "fleet.html").read_text()
    assert page.index("10 nodes to look at") < page.index("gpu-3<") < page.index("gpu-79<")


@pytest.mark.parametrize(
    ("groups", "shapes"),
    [
        ([(1, traits()), (1, traits(gpus_count=7))], 1),
        ([(9, traits()), (8, traits(gpus_count=7))], 1),
        ([(9, traits()), (1, traits(gpus_count=7, cpus_online=94))], 1),
        ([(9, traits()), (1, traits(cpus_online=48))], 1),
        ([(9, traits(gpus_count=1)), (1, traits(gpus_count=0))], 1),
        ([(9, traits()), (8, traits(gpus_count=4))], 2),
        ([(9, traits(cpus_online=128)), (8, traits(cpus_online=112))], 2),
        ([(9, traits()), (1, traits(gpus_count=4, cpus_online=48))], 2),
        ([(9, traits(gpus_model="a")), (8, traits(gpus_model="b"))], 2),
    ],
)
def test_a_node_that_lost_something_is_an_outlier_and_another_design_is_a_shape(groups, shapes):
    comparison = compare(fleet(*groups))
    assert len(comparison.shapes) == shapes
    odd = {host for difference in comparison.differences for host in difference.hosts}
    assert odd == ({f"1-{n}" for n in range(groups[1][0])} if shapes == 1 else set())


def test_a_degraded_node_joins_the_nearest_shape():
    nodes = fleet((20, traits()), (10, traits(gpus_count=4)), (1, traits(gpus_count=3)))
    assert [d.usual for d in compare(nodes).differences] == [4]


def test_only_jitter_well_above_the_usual_is_a_difference():
    nodes = {str(us): {**traits(), "jitter.timer_p99_us": us} for us in (4, 20, 22, 25, 50, 400)}
    assert found_in(nodes) == {("jitter.timer_p99_us", "400"): 400}


def test_a_down_port_and_redirected_traffic_are_differences():
    down = StandInServer().take_down("mlx5_1")
    translated = StandInServer().set(f"{PCI}/0000:13:00.0/iommu_group/type", "DMA\n")
    slow = StandInServer().set(f"{RDMA}/mlx5_0/ports/1/rate", "100 Gb/sec (1X NDR)\n")
    servers = {"a": StandInServer(), "down": down, "translated": translated, "slow": slow}
    assert set(found_in({name: traits_of(s.details()) for name, s in servers.items()})) == {
        ("rdma.active_ports", "down"),
        ("gpus.iommu", "translated"),
        ("rdma.rate", "slow"),
    }


def test_old_captures_are_compared_with_new_ones_on_what_both_know(nodetune, tmp_path):
    servers = [StandInServer(serial=number) for number in range(5)]
    servers[4].remove(f"*/{servers[4].gpus[0]}*")
    for number, server in enumerate(servers):
        stored = traits_of(server.details()) if number < 3 else None
        (tmp_path / f"n{number}.tar.gz").write_bytes(
            captures.pack(collect_hardware(server), stored)
        )
    done = nodetune("compare", *sorted(tmp_path.iterdir()))
    assert done.stdout.splitlines()[:4] == [
        "1 node to look at, among 5 nodes of 1 shape",
        "",
        "n4",
        "  gpus.count is 3 (usually 4)",
    ]


@outside_data.needs(outside_data.MACHINES)
def test_captured_machines_of_different_designs_are_not_taken_for_one_shape(nodetune):
    done = nodetune("compare", outside_data.MACHINES, "--json")
    assert done.returncode == 0, done.stdout
    assert {len(shape["hosts"]) for shape in json.loads(done.stdout)["shapes"]} == {1}


def test_traits_hold_no_identity_and_no_secret():
    text = json.dumps(traits_of(StandInServer(serial=77).details()))
    assert [word for word in ("S77", "s3cret", "10.0.0", "0000004d") if word in text] == []


def test_a_damaged_capture_is_named_and_the_rest_are_compared(nodetune, tmp_path):
    hardware = collect_hardware(StandInServer())
    whole = captures.pack(hardware, traits())
    contents = {
        "a": whole,
        "b": whole,
        "cut": whole[:-40],
        "odd": captures.pack(hardware, {"x": [1]}),
    }
    for name, content in contents.items():
        (tmp_path / f"{name}.tar.gz").write_bytes(content)
    done = nodetune("compare", tmp_path, "--json")
    document = json.loads(done.stdout)
    assert (done.returncode, list(document["errors"])) == (2, ["cut", "odd"])
    assert document["shapes"][0]["hosts"] == ["a", "b"]


def test_failed_checks_come_first_in_the_report_as_text(nodetune, tmp_path):
    for name in ("@kubernetes%2Fa", "b"):
        (tmp_path / f"{name}.tgz").write_bytes(StandInServer().as_tar())
    check = {"id": "rdma_ports_are_active", "status": "fail", "detail": "<b>down"}
    saved = {"version": 1, "hosts": {"@kubernetes/a": {"checks": [check], "measurements": {}}}}
    (tmp_path / "verify.json").write_text(json.dumps(saved))
    done = nodetune("compare", ".", "--verify=verify.json", "--html=page.html", cwd=tmp_path)
    assert "rdma_ports_are_active failed: <b>down" in done.stdout
    assert "failed: &lt;b&gt;down" in (tmp_path / "page.html").read_text()


@pytest.mark.skipif(not Path(bundle.NODE_PYTHON).exists(), reason="there is no Python for nodes")
def test_this_machine_is_read_live_and_from_its_capture(nodetune, tmp_path):
    live = json.loads(nodetune("compare", "@local", "--json").stdout)
    assert nodetune("capture", "@local", "--out", tmp_path).returncode == 0
    assert json.loads(nodetune("compare", tmp_path, "--json").stdout) == live
    assert captures.manifest(tmp_path / "@local.tar.gz")["traits"]["kernel.release"]


def booted_with(words, serial=0):
    return StandInServer(serial=serial).replace("/proc/cmdline", " ro ", f" ro {words} ")


def save(folder, **servers):
    for name, server in servers.items():
        (folder / f"{name}.tgz").write_bytes(server.as_tar())


@pytest.mark.parametrize(
    "word",
    [
        *("rootpw=S3CRET", "tailscale.authkey=S3CRET", "systemd.setenv=DB_PASSWORD=S3CRET"),
        *('"motd=a S3CRET"', 'motd="a S3CRET"', "ops:S3CRET@host"),
    ],
)
def test_of_an_unknown_argument_only_that_it_is_set_is_stored_or_shown(word):
    nodes = {name: traits_of(StandInServer().details()) for name in "ab"}
    nodes["c"] = traits_of(booted_with(word).details())
    assert "S3CRET" not in json.dumps(nodes)
    assert [(host, value) for (_, host), value in found_in(nodes).items()] == [("c", "set")]


def test_an_unknown_kubelet_settings_text_is_not_stored():
    settings = {"maxPods": 110, "tracing": {"endpoint": "ops:S3CRET@collector:4317"}}
    stored = of_kubelet("", settings)["kubelet.settings"]
    assert (stored["maxPods"], "S3CRET" in stored["tracing.endpoint"]) == ("110", False)


def test_an_unknown_argument_that_differs_is_reported_without_its_values(nodetune, tmp_path):
    save(tmp_path, **{name: booted_with(f"rootpw=S3CRET{name == 'b'}") for name in "abc"})
    done = nodetune("compare", tmp_path, "--html", tmp_path / "page.html")
    assert "\nb\n  kernel.args.rootpw is another value (usually set)" in done.stdout
    assert "S3CRET" not in done.stdout + (tmp_path / "page.html").read_text()


def test_captures_of_other_runs_and_releases_differ_in_no_hidden_value(nodetune, tmp_path):
    server = booted_with("rootpw=S3CRET hugepages=16")
    save(tmp_path, files=server)
    new = traits_of(server.details())
    # As fa8ce68 stored them.
    words = {"ro": "set", "rootpw": "S3CRET", "hugepages": "32", "iommu": "pt", "asset": "A0"}
    old = {**new, "kernel.args": {**words, "join_token": "set"}}
    for name, stored in {"new": new, "old": old}.items():
        (tmp_path / f"{name}.tgz").write_bytes(captures.pack(collect_hardware(server), stored))
    [only] = json.loads(nodetune("compare", tmp_path, "--json").stdout)["differences"]
    assert (only["key"], only["hosts"]) == ("kernel.args.hugepages", {"old": "32"})


def test_the_secret_in_an_earlier_releases_capture_is_not_shown(nodetune, tmp_path):
    for name, words in {"a": {}, "b": {}, "c": {"rootpw": "S3CRET"}}.items():
        stored = {**traits(), "kernel.args": words}
        (tmp_path / f"{name}.tgz").write_bytes(captures.pack(Snapshot(), stored))
    assert "kernel.args.rootpw is set (usually not set)" in nodetune("compare", tmp_path).stdout


@pytest.mark.parametrize(("others", "odd"), [(0, {"16", "32"}), (7, {"16", "32", "64"})])
def test_three_values_of_one_argument_are_a_difference(others, odd):
    nodes = fleet((others, traits(kernel_args={})))
    nodes |= {count: traits(kernel_args={"hugepages": count}) for count in ("16", "32", "64")}
    assert found_in(nodes) == {("kernel.args.hugepages", count): count for count in odd}


@pytest.fixture
def with_verify(nodetune, tmp_path):
    def run(failures, *options):
        save(tmp_path, **{"gpu-1": StandInServer(), "gpu-2": StandInServer()})
        hosts = {
            host: {
                "checks": [{"id": id, "status": "fail", "detail": "down"} for id in ids],
                "measurements": {},
            }
            for host, ids in failures.items()
        }
        (tmp_path / "verify.json").write_text(json.dumps({"version": 1, "hosts": hosts}))
        return nodetune("compare", ".", "--verify=verify.json", *options, cwd=tmp_path)

    return run


def test_every_host_with_a_failed_check_is_in_each_format(with_verify, tmp_path):
    failures = {"gpu-1": ["a"], "gpu-2": [], "gpu-9": ["b"]}
    done = with_verify(failures, "--json", "--html=page.html")
    assert json.loads(done.stdout)["failed_checks"] == {
        "gpu-1": [{"id": "a", "detail": "down"}],
        "gpu-9": [{"id": "b", "detail": "down"}],
    }
    assert (done.returncode, "gpu-9" in (tmp_path / "page.html").read_text()) == (1, True)
    assert with_verify(failures).stdout.startswith("2 nodes to look at, among 3 nodes")


def test_results_of_other_hosts_are_refused_with_both_sets_of_names(with_verify):
    done = with_verify({"@kubernetes/gpu-1": ["a"]})
    assert (done.returncode, done.stdout) == (2, "")
    assert ("@kubernetes/gpu-1" in done.stderr, "gpu-2" in done.stderr) == (True, True)


def test_a_kubelet_that_could_not_be_read_is_no_agreement(nodetune, node, tmp_path):
    node.facts["root"] = False
    remote = SimpleNamespace(snapshot=node.platform, call=lambda _: StandInServer().details())
    for name in "ab":
        stored = sources.read_host(remote)
        (tmp_path / f"{name}.tgz").write_bytes(captures.pack(Snapshot(), stored))
    done = nodetune("compare", tmp_path, "--json")
    document = json.loads(done.stdout)
    assert (done.returncode, document["shapes"][0]["hosts"]) == (1, ["a", "b"])
    assert "need root" in document["errors"]["a"]


def test_a_capture_that_lacks_the_kubelets_settings_is_saved_and_fails(nodetune, stock, tmp_path):
    stock.write("/var/lib/kubelet/config.yaml", "{ not: [ yaml\n")
    done = nodetune("capture", stock.inventory, "--out", tmp_path)
    assert (done.returncode, "kubelet's settings cannot be read" in done.stderr) == (1, True)
    assert captures.manifest(tmp_path / "@local.tar.gz")["traits"]["cpus.online"] == 8
