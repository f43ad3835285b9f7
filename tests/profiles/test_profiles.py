import json
import re
import shutil
from pathlib import Path

import pytest

from nodetune.files.resources import shipped
from nodetune.model.errors import InputError
from nodetune.model.plan import Plan
from nodetune.model.profile import Cpus
from nodetune.profiles import loading

CLEAN = '[cpus]\nhousekeeping = "0-1,64-65"\nisolation = "domain"\n'


def read(tmp_path, content):
    path = tmp_path / "site.toml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return loading.merge([loading.read_file(path)])


@pytest.mark.parametrize(
    "written",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("0-1,64-65", " 0 - 1, 64 65"),
        CLEAN.replace("0-1,64-65", "0-127:2/64"),
        CLEAN.replace("domain", "Domain"),
        f"version = 1\n{CLEAN}",
        f'version = "1"\n{CLEAN}',
        CLEAN.replace(" ", "\N{NO-BREAK SPACE}"),
        CLEAN.replace("domain", "\N{FULLWIDTH LATIN SMALL LETTER D}omain"),
        f"# Größere Knoten\n{CLEAN}".encode("cp1252"),
        f"\N{BYTE ORDER MARK}{CLEAN}".encode("utf-16-be"),
        CLEAN.encode("utf-32"),
        f"# 日本語、\n{CLEAN}".encode("shift-jis"),
    ],
)
def test_a_profile_as_people_write_it_reads_as_the_clean_form(tmp_path, written):
    assert read(tmp_path, written).cpus == Cpus(housekeeping="0-1,64-65", isolation="domain")


@pytest.mark.parametrize(
    ("written", "cause"),
    [
        ("[cpus]\nhouskeeping = '0'", "'cpus.houskeeping'; did you mean cpus.housekeeping"),
        ("nohz_full = true", "did you mean cpus.nohz_full"),
        ("[cpus]\nhousekeeping = '$(reboot)'", "cpus.housekeeping: .* is not a CPU"),
        ('[cpus]\nhousekeeping = "0\\n1"', "cpus.housekeeping: .* is not a CPU"),
        ("[cpus]\nhousekeeping = '0-99999999999'", "limit of 8192"),
        ("[cpus]\nhousekeeping = ''", "names no CPU"),
        ("[cpus]\nhousekeeping = true", "not a CPU list"),
        ("[cpus]\nhousekeeping = 0\nhousekeeping_cores = 1", "not both"),
        ("[cpus]\nhousekeeping_cores = 0", "housekeeping_cores: 0 should be a whole number"),
        ("[cpus]\nhousekeeping_cores = true", "should be a whole number"),
        ("[cpus]\nisolation = 'full'", "cpus.isolation: 'full' should be 'managed_irq'"),
        ("[cpus]\nnohz_full = 'maybe'", "cpus.nohz_full"),
        ("[tiers]\nbatch_namespaces = 'jobs'", "should be a list"),
        ("[tiers]\nlabel = 'a\"b'", "not a label"),
        ("[metrics]\nport = '1.000'", "should be a whole number"),
        ("[metrics]\naddress = '1.2'", "metrics.address: '1.2' does not appear to be an IP"),
        ('[tiers]\nlabel = "a\\n"', "not a label"),
        ("[kernel.sysctls]\nvm.swappiness = true", "not a plain value .for vm.swappiness"),
        ("[kubelet.config]\nstart = 2025-01-31", "only text, numbers"),
        (f"[kubelet.config]\na = {'[' * 9}{']' * 9}", "nested deeper"),
        (CLEAN.encode("utf-16-le"), "save it as text, in UTF-8"),
        ("cpus = 4", "must be a table"),
        ("version = 2", "this release reads 1"),
        ("[cpus", "not valid TOML"),
        (b"[tiers]\nlabel = 'caf\xe9'", "tiers.label: .* is not a label"),
        (f"```toml\n{CLEAN}```", "not valid TOML: .*line 1.*'```toml'"),
    ],
)
def test_anything_else_is_refused_with_file_key_and_cause(tmp_path, written, cause):
    with pytest.raises(InputError, match=rf"site\.toml.*{cause}"):
        read(tmp_path, written)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("value", ["é", "€", "°C", "½", "µs", "Größe — März"])
def test_a_short_profile_keeps_its_non_ascii_text(tmp_path, value, encoding):
    written = f'kubelet.config.providerID = "{value}"'.encode(encoding)
    assert read(tmp_path, written).kubelet.config == {"providerID": value}


def test_quoted_numbers_and_unquoted_dotted_names_are_read(tmp_path):
    kernel = read(tmp_path, "[kernel]\nhugepages_2m = ' 4 '\nsysctls.vm.swappiness = 10").kernel
    assert (kernel.hugepages_2m, kernel.sysctls) == (4, {"vm.swappiness": "10"})


def test_layers_merge_key_by_key_and_a_later_count_replaces_an_earlier_list():
    layers = [
        {"cpus": {"housekeeping": 0, "nohz_full": False}},
        {"cpus": {"housekeeping_cores": 2}},
    ]
    merged = loading.merge(loading.check(layer, "test") for layer in layers)
    assert merged.cpus == Cpus(housekeeping_cores=2, nohz_full=False)


def test_metrics_beyond_loopback_need_a_token(tmp_path):
    with pytest.raises(InputError, match="token_file"):
        read(tmp_path, "[metrics]\naddress = '0.0.0.0'")


def given(**tables):
    return loading.merge([loading.check(tables, "test")])


@pytest.mark.parametrize("name", ["training", "lowest-latency", "tiers-only"])
def test_a_shipped_profile_keeps_its_name_once_stored_in_a_plan(name):
    stored = Plan.load(Plan.for_any_shape(loading.load(Path(name))).dump())
    assert loading.name_of(stored.profile) == name


def test_any_other_profile_is_named_by_the_nearest_shipped_one():
    assert loading.name_of(loading.load(Path("inference"))) == "defaults"
    assert (
        loading.name_of(given(cpus={"nohz_full": False}, tiers={"batch_namespaces": ["jobs"]}))
        == 'training with tiers.batch_namespaces = ["jobs"]'
    )
    assert (
        loading.name_of(given(first_boot="reboot", gpu={"port": 1, "sampler": False}))
        == 'defaults with first_boot = "reboot", gpu.sampler = false and 1 more'
    )


def test_differences_name_each_key_with_both_values():
    before, after = given(cpus={"nohz_full": False}), given(cpus={"housekeeping": 0})
    assert loading.differences(before, before) == []
    assert loading.differences(before, after) == [
        'cpus.housekeeping: unset -> "0"',
        "cpus.nohz_full: false -> true",
    ]


def test_differences_give_one_whole_line_for_each_entry_that_changed():
    same = {"net.core.rmem_max": 134217728, "net.core.wmem_max": 134217728}
    path = "/sys/kernel/mm/transparent_hugepage/khugepaged/scan_sleep_millisecs"
    before = given(
        kernel={"sysctls": {**same, "vm.swappiness": 10}, "args": ["a", "b=1"]},
        kubelet={"config": {"evictionHard": {"nodefs.available": "5%"}, "providerID": "x" * 70}},
    )
    after = given(
        kernel={"sysctls": {**same, "vm.swappiness": 1}, "args": ["a", "b=2"], "sysfs": {path: 5}},
        kubelet={"config": {"evictionHard": {"nodefs.available": "9%"}}},
    )
    assert loading.differences(before, after) == [
        'kernel.args: added "b=2"; removed "b=1"',
        "kernel.sysctls.vm.swappiness: 10 -> 1",
        f"kernel.sysfs.{path}: unset -> 5",
        'kubelet.config.evictionHard.nodefs.available: "5%" -> "9%"',
        f'kubelet.config.providerID: "{"x" * 70}" -> unset',
    ]


def test_a_list_in_another_order_is_shown_whole():
    before, after = given(kernel={"args": ["a", "b"]}), given(kernel={"args": ["b", "a"]})
    assert loading.differences(before, after) == ['kernel.args: ["a", "b"] -> ["b", "a"]']


def test_a_name_gives_a_tables_entries_and_cuts_no_value():
    named = loading.name_of(given(kernel={"sysctls": {"vm.swappiness": 1}, "args": ["a" * 70]}))
    assert named == "defaults with its own kernel.args, kernel.sysctls.vm.swappiness = 1"


@pytest.mark.parametrize(
    "key", ["evictionHard", "evictionSoft", "evictionSoftGracePeriod", "evictionMinimumReclaim"]
)
@pytest.mark.parametrize(
    "written",
    [
        "[kubelet.config.{}]\nmemory.available = '5'",
        "[kubelet.config.{}]\n'memory.available' = 5",
        "[kubelet.config.{}.memory]\navailable = '5'",
        "[kubelet.config]\n{} = {{ memory.available = '5' }}",
    ],
)
def test_an_eviction_signal_is_one_key_however_it_is_written(tmp_path, key, written):
    assert read(tmp_path, written.format(key)).kubelet.config == {key: {"memory.available": "5"}}


def test_only_the_kubelets_tables_of_text_are_joined(tmp_path):
    written = "[kubelet.config]\nkubeReserved.cpu = 0.5\nauthentication.webhook.enabled = true"
    assert read(tmp_path, written).kubelet.config == {
        "kubeReserved": {"cpu": "0.5"},
        "authentication": {"webhook": {"enabled": True}},
    }


@pytest.mark.parametrize(
    ("table", "name"),
    [("kernel.sysctls", "vm.swappiness"), ("kubelet.config.evictionHard", "memory.available")],
)
def test_a_name_given_with_and_without_quotes_is_refused(tmp_path, table, name):
    with pytest.raises(InputError, match=f"{name} is given twice, as 1 and as 2"):
        read(tmp_path, f"[{table}]\n'{name}' = 1\n{name} = 2")


@pytest.mark.parametrize(
    ("name", "own"),
    [("training", "training.toml"), ("Training", "training.toml"), ("training", "training")],
)
def test_a_name_that_fits_a_file_and_a_shipped_profile_is_refused(tmp_path, name, own):
    (tmp_path / own).write_text("[cpus]\nhousekeeping_cores = 12")
    with pytest.raises(InputError, match=f"ambiguous.*/{own} .*the shipped profile training"):
        read(tmp_path, f'extends = "{name}"')
    assert read(tmp_path, f'extends = "./{own}"').cpus.housekeeping_cores == 12


def test_a_profile_named_on_the_command_line_can_be_ambiguous_too(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("training.toml").write_text("[cpus]\nhousekeeping_cores = 12")
    with pytest.raises(InputError, match=r"ambiguous.*training\.toml"):
        loading.load(Path("training"))
    assert loading.load(Path("training.toml")).cpus.housekeeping_cores == 12


def test_a_copy_of_a_shipped_profile_leaves_its_name_one_meaning(tmp_path):
    shutil.copy(shipped("inventory") / "profiles/training.toml", tmp_path)
    assert loading.name_of(read(tmp_path, 'extends = "training"')) == "training"


@pytest.mark.parametrize(
    ("path", "usual"),
    [
        ("/sys/bus/cpu/devices/cpu1/online", "/sys/devices/system/cpu/cpu1/online"),
        ("/sys/bus/cpu/devices/*/online", "/sys/devices/system/cpu/cpu1/online"),
        ("/sys/devices/system/node/node1/cpu7/online", "/sys/devices/system/cpu/cpu1/online"),
        ("/sys/bus/cpu/drivers/processor/cpu2/online", "/sys/devices/system/cpu/cpu1/online"),
        ("/sys/fs/*/kubepods.slice/cpu.weight", "/sys/fs/cgroup/kubepods.slice/cpu.weight"),
        ("/sys/*/cg*/init.scope/cpu.weight", "/sys/fs/cgroup/kubepods.slice/cpu.weight"),
        (
            "/sys/devices/virtual/workqueue/writeback/cpumask",
            "/sys/bus/workqueue/devices/writeback/cpumask",
        ),
        (
            "/sys/devices/system/node/node*/hugepages/hugepages-1048576kB/nr_hugepages",
            "/sys/kernel/mm/hugepages/hugepages-2048kB/nr_hugepages",
        ),
        (
            "/sys/bus/node/devices/*/hugepages/*/nr_hugepages",
            "/sys/kernel/mm/hugepages/hugepages-2048kB/nr_hugepages",
        ),
        (
            "/sys/kernel/mm/hugepages/hugepages-2048kB/nr_hugepages_mempolicy",
            "/sys/kernel/mm/hugepages/hugepages-2048kB/nr_hugepages",
        ),
        (
            "/sys/bus/cpu/devices/*/cpufreq/scaling_governor",
            "/sys/devices/system/cpu/cpufreq/policy0/scaling_governor",
        ),
        (
            "/sys/bus/cpu/devices/cpu*/power/pm_qos_resume_latency_us",
            "/sys/devices/system/cpu/cpu0/power/pm_qos_resume_latency_us",
        ),
    ],
)
def test_an_owned_file_is_refused_under_any_name_for_the_same_reason(path, usual):
    reasons = set()
    for name in (path, usual):
        with pytest.raises(InputError, match=re.escape(name)) as refused:
            given(kernel={"sysfs": {name: 1}})
        reasons.add(str(refused.value).replace(name, ""))
    assert len(reasons) == 1


@pytest.mark.parametrize(
    "path",
    [
        "/sys/devices/system/memory/*/online",
        "/sys/block/*/queue/*",
        "/sys/fs/ext4/*/inode_readahead_blks",
        "/sys/bus/workqueue/devices/nvme-wq/cpumask",
        "/sys/bus/pci/devices/*/power/pm_qos_resume_latency_us",
        "/sys/devices/system/cpu/*/cpufreq/energy_performance_preference",
    ],
)
def test_a_file_that_only_resembles_an_owned_one_is_accepted(path):
    assert given(kernel={"sysfs": {path: 1}}).kernel.sysfs == {path: "1"}


@pytest.mark.parametrize(
    "line",
    [
        "a" + ".a" * 2000 + " = 1",
        "[a" + " . 'a'" * 2000 + "]",
        'b = {"a"' + '."#"' * 2000 + " = 1}",
        "b = " + "{a.a.a.a.a.a.a.a = " * 200 + "1" + "}" * 200,
    ],
    ids=["key", "header", "inline", "nested"],
)
def test_nesting_past_the_limit_is_refused_by_its_line(tmp_path, line):
    with pytest.raises(InputError, match=r"site\.toml, line 2: .*limit of 16"):
        read(tmp_path, f"[kernel.sysctls]\n{line}")


def test_dots_and_brackets_in_text_and_comments_are_no_nesting(tmp_path):
    text = "a." * 40 + "[" * 40
    written = f'# {text}\n[kubelet.config]\na = \'{text}\'\nb = """\n{text}"""\nc = "\\"{text}"'
    assert read(tmp_path, written).kubelet.config == {"a": text, "b": text, "c": f'"{text}'}


def test_the_limit_of_size_counts_the_profiles_that_it_extends(tmp_path):
    (tmp_path / "base.toml").write_text("#" * 600_000)
    with pytest.raises(InputError, match="limit of 1 MiB"):
        read(tmp_path, 'extends = "base"\n' + "#" * 600_000)


def test_only_the_first_of_many_faults_are_explained(tmp_path):
    with pytest.raises(InputError, match=r"and 80 more$"):
        read(tmp_path, "".join(f"key{number} = 1\n" for number in range(100)))


@pytest.mark.parametrize("size", ["64Mi", "64M", "64 MiB", 67108864])
def test_the_stack_limit_is_a_size(size):
    assert given(containers={"stack": size}).containers.stack == "67108864"


def test_a_stack_limit_that_may_be_in_kibibytes_is_refused_with_both_readings():
    with pytest.raises(InputError, match=r'containers\.stack: 65536 bytes .* "65536Ki"'):
        given(containers={"stack": 65536})


def test_a_plan_without_a_stack_limit_is_stored_as_earlier_releases_read_it():
    stored = json.loads(Plan.for_any_shape(given()).dump())
    assert stored["profile"]["containers"] == {"memlock": None}
    with_limit = Plan.for_any_shape(given(containers={"stack": "64Mi"}))
    assert Plan.load(with_limit.dump()) == with_limit


def test_a_kubelets_number_or_switch_in_quotes_gets_its_type():
    quoted = {
        "maxPods": "250",
        "podPidsLimit": "-1",
        "failSwapOn": "False",
        "featureGates": {"MemoryQoS": "true"},
        "containerLogMaxSize": "1000000",
    }
    assert given(kubelet={"config": quoted}).kubelet.config == {
        "maxPods": 250,
        "podPidsLimit": -1,
        "failSwapOn": False,
        "featureGates": {"MemoryQoS": True},
        "containerLogMaxSize": "1000000",
    }
