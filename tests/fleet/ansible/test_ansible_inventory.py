"""`inventory --ansible`, with the real ansible-inventory, read back by the real pyinfra."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from nodetune.fleet.ansible import programs, sources
from nodetune.fleet.ansible.conversion import convert, read
from nodetune.model.errors import InputError
from tests import forks

PASSWORD = "hunter2-s3cret"
KUBESPRAY = (
    "ssh -F /dev/null -o ControlMaster=auto -o ControlPersist=30m -o StrictHostKeyChecking=no "
    "-W %h:%p -p 22 ops@192.0.2.1 -i ~/.ssh/id_rsa"
)
INI = f"""
[gpu-nodes]
gpu-[01:02] ansible_host="{{{{ inventory_hostname }}}}.lan" ansible_password={PASSWORD}

[cpu]
cpu-1 ansible_host=192.0.2.7 ansible_port=2222 ansible_user=root ansible_become=no

[windows]
desk ansible_connection=winrm

[k8s:children]
gpu-nodes
cpu

[gpu-nodes:vars]
ansible_ssh_common_args='-o ProxyJump=ops@bastion.lan:2200 -o ControlMaster=auto'
ansible_become_password={PASSWORD}

[all:vars]
ansible_become=yes
ansible_ssh_private_key_file=~/.ssh/fleet
"""
READ_BACK = """
import gc, json, sys
from nodetune.fleet import pyinfra_inventory
from pyinfra.connectors.sshuserclient.client import get_ssh_config
found = {}
for remote in pyinfra_inventory.load(sys.argv[1]):
    data = {**remote.host.inventory.get_host_data(remote.name), "groups": remote.host.groups}
    gc.collect()
    if file := data.pop("ssh_config_file", None):
        lookup, names = get_ssh_config(file).lookup, (data["ssh_hostname"], "bastion.lan")
        data["jumps"] = [lookup(name).get("proxyjump") for name in names]
    found[remote.name] = data
print(json.dumps(found))
"""
LOOK_UP = """
import json, sys
from nodetune.fleet import pyinfra_inventory
from pyinfra.connectors.sshuserclient.client import get_ssh_config
found = {}
for remote in pyinfra_inventory.load(sys.argv[1]):
    data = found[remote.name] = {**remote.host.inventory.get_host_data(remote.name), "ssh": {}}
    if file := data.get("ssh_config_file"):
        lookup = get_ssh_config(file).lookup
        data |= {"ssh": lookup(remote.name), "hop": lookup("198.51.100.9")}
print(json.dumps(found))
"""
SITE = {
    "ansible.cfg": """
[defaults]
remote_user = ubuntu
private_key_file = /keys/fleet
host_key_checking = False
[privilege_escalation]
become = True
[sudo_become_plugin]
user = admin
[ssh_connection]
ssh_args = -o ProxyJump=ops@bastion.example
""",
    "ssh.cfg": "Host own-file\nProxyJump from-file.example\n",
    "shared/hosts.ini": """
[gpu]
gpu-1
[kube_node]
behind-bastion ansible_ssh_args=-C
own-jump ansible_ssh_args='-J other.example'
direct ansible_ssh_args='-o ProxyJump=none'
own-file ansible_ssh_args='-F ./ssh.cfg' ansible_ssh_common_args=''
templated
[bastion]
bastion ansible_host=198.51.100.9 ansible_user=ops ansible_port=2200
""",
    "prod/group_vars/all.yml": 'ansible_become_password: \'{{ lookup("pipe", "false") }}\'',
    "prod/group_vars/gpu.yml": """
nodetune_profile: tiers-only
hk: "0,96"
low: 0
high: 96
power: "1e3"
nodetune:
  cpus: {housekeeping: "{{ hk }}", housekeeping_cores: "{{ high // 24 }}"}
  kernel:
    sysctls:
      a.pair: "{{ low }},{{ high }}"
      a.digits: "{{ low }}{{ high }}"
      a.text: "{{ power }}"
""",
    "prod/host_vars/templated.yml": """
ansible_ssh_args: "-J {{ ansible_user }}@{{ hostvars[groups['bastion'][0]].ansible_host }}"
ansible_ssh_private_key_file: "{{ inventory_dir | default('/lost') }}/key"
ansible_host: "{{ inventory_hostname | regex_replace('emplated', '.lan') }}"
nodetune_machine: "{{ lookup('env', 'HOME') }}/machine"
""",
}


def environment(home):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    return {"PATH": path, "HOME": str(home), "LC_ALL": "C.UTF-8"}


@pytest.fixture
def converted(nodetune, tmp_path):
    variables = {**os.environ, **environment(tmp_path)}
    return lambda name: nodetune("inventory", "--ansible", name, cwd=tmp_path, env=variables)


def expands_nothing(names):
    pytest.fail(f"Ansible was asked to expand {names}")


def one_host(**variables):
    listed = {"all": {"hosts": ["a"]}, "_meta": {"hostvars": {"a": variables}}}
    return convert(listed, {}, expands_nothing)


def test_hosts_groups_logins_and_profiles_carry_over_and_no_password(converted, tmp_path):
    (tmp_path / "hosts.ini").write_text(INI)
    (tmp_path / "ansible.cfg").write_text("[defaults]\nremote_user = ubuntu\n")
    (tmp_path / "group_vars").mkdir()
    (tmp_path / "group_vars/gpu-nodes.yml").write_text(
        "cores: 4\nnodetune_profile: training\n"
        "nodetune: {cpus: {housekeeping_cores: '{{ cores }}'}}"
    )
    done = converted("hosts.ini")
    assert done.returncode == 0, done.stderr
    assert PASSWORD not in done.stdout + done.stderr
    assert "desk: left out" in done.stderr
    assert "ansible_become_password is left out" in done.stderr
    (tmp_path / "fleet.py").write_text(done.stdout)
    hosts = json.loads(forks.output_of("-c", READ_BACK, "fleet.py", cwd=tmp_path))
    assert list(hosts) == ["gpu-01", "gpu-02", "cpu-1"]
    assert {"gpu-nodes", "k8s"} < set(hosts["gpu-02"].pop("groups"))
    assert hosts["gpu-02"] == {
        "ssh_hostname": "gpu-02.lan",
        "ssh_user": "ubuntu",
        "ssh_key": "~/.ssh/fleet",
        "_sudo": True,
        "nodetune_profile": "training",
        "nodetune": {"cpus": {"housekeeping_cores": 4}},
        "jumps": ["ops@bastion.lan:2200", None],
    }
    assert (hosts["cpu-1"]["ssh_port"], "_sudo" in hosts["cpu-1"]) == (2222, False)


def test_a_file_that_ansible_cannot_read_is_refused_without_quoting_it(converted, tmp_path):
    (tmp_path / "hosts.yml").write_text(f"all:\n  hosts: [a\n  ansible_password: {PASSWORD}: x\n")
    done = converted("hosts.yml")
    assert (done.returncode, done.stdout) == (2, "")
    assert "Ansible cannot read" in done.stderr
    assert PASSWORD not in done.stderr


@pytest.mark.parametrize(
    ("name", "text"),
    [("hosts", INI), ("hosts.yml", "all:\n  hosts:\n    a:\n"), ("hosts.json", '{"all": {}}')],
    ids=["INI", "YAML", "JSON"],
)
def test_an_ansible_file_given_as_the_inventory_gets_the_command(nodetune, tmp_path, name, text):
    (tmp_path / name).write_text(text)
    done = nodetune("status", name, cwd=tmp_path)
    assert done.returncode == 2
    assert f"nodetune inventory --ansible {name}" in " ".join(done.stderr.split())
    assert PASSWORD not in done.stderr


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"ansible_user": "{{ db_password }}", "db_password": PASSWORD}, "uses a secret"),
        ({"ansible_user": {"__ansible_vault": PASSWORD}}, "encrypted"),
        ({"ansible_user": "{{ a }}", "a": "{{ b.c }}", "b": {"__ansible_vault": ""}}, "encrypted"),
        ({"ansible_user": "{{ hostvars['a']['b'] }}", "b": "{{ api_token }}"}, "uses a secret"),
        ({"ansible_user": "{{ lookup('env', 'SSH_PASSWORD') }}"}, "uses a secret"),
        ({"ansible_user": "{{ a"}, "malformed"),
        ({"ansible_host": "{{ lookup('pipe', 'id') }}"}, "uses a lookup"),
        ({"nodetune": json.loads("[" * 20 + "]" * 20)}, "nested past the limit"),
        ({"ansible_port": "ssh"}, "not a number"),
        ({"ansible_ssh_args": f"-o ProxyCommand='sshpass -p {PASSWORD} ssh b'"}, "a password"),
    ],
)
def test_what_cannot_be_carried_over_is_named(variables, cause):
    with pytest.raises(InputError, match=cause) as raised:
        one_host(**variables)
    assert PASSWORD not in str(raised.value)


@pytest.mark.parametrize(
    ("arguments", "line"),
    [
        ("-J bastion", "proxyjump bastion"),
        ("-oProxyJump=b,c", "proxyjump b,c"),
        ('-o ProxyCommand="ssh -W %h:%p -q me@b"', "proxycommand ssh -W %h:%p -q me@b"),
        (f"-o ProxyCommand='{KUBESPRAY}'", f"proxycommand {KUBESPRAY}"),
        ("""-o ProxyCommand="ssh b -qW '[%h]:%p'" """, "proxycommand ssh b -qW '[%h]:%p'"),
        ("-o 'proxyjump b'", "proxyjump b"),
        ("-CJ b", "proxyjump b"),
        ("-J b -o ProxyCommand='nc %h %p'", "proxyjump b"),
        ("-F ~/ssh.cfg", "Include ~/ssh.cfg"),
    ],
)
def test_each_spelling_of_a_jump_host_is_read(arguments, line):
    assert line in one_host(ansible_ssh_extra_args=arguments).ssh_configs["a"].splitlines()


@pytest.mark.parametrize(
    "option",
    [
        "ProxyCommand=sshpass -v -p SECRET ssh -W %h:%p jump",
        "ProxyCommand=socat - PROXY:proxy:%h:%p,proxyauth=ops:SECRET",
        "ProxyCommand=cloudflared access ssh --hostname %h --secret SECRET",
        "ProxyCommand=TOKEN=SECRET ssh -W %h:%p jump",
        "ProxyCommand=ssh -W %h:%p jump SECRET",
        "ProxyCommand=ssh -W %h:%p ops:SECRET@jump",
        "ProxyCommand=ssh -W %h:%p -o SetEnv=TOKEN=SECRET jump",
        "ProxyCommand=ssh -W %h:%p jump; echo SECRET",
        "ProxyCommand=ssh jump connect --key SECRET %h:%p",
        "ProxyJump=ops:SECRET@jump",
    ],
)
def test_any_other_way_to_a_host_is_refused_without_quoting_it(option):
    with pytest.raises(InputError, match=r"the Proxy\w+ of a is not") as raised:
        one_host(ansible_ssh_common_args=f"-o '{option.replace('SECRET', PASSWORD)}'")
    assert PASSWORD not in str(raised.value)


def test_a_variable_that_nodetune_does_not_read_is_left_out_by_name():
    converted = one_host(nodetune_registry_login=PASSWORD, nodetune_allow_local=True)
    assert converted.hosts["a"] == {"nodetune_allow_local": True}
    assert any("nodetune_registry_login is left out" in said for said in converted.warnings)


def test_names_stay_text():
    name = "a'); raise SystemExit #\n"
    groups = [name, "class", "globals", "_meta_"]
    listed = {"all": {"children": groups}, "_meta": {"hostvars": {}}}
    listed |= {group: {"hosts": [name]} for group in groups}
    found = {}
    exec(convert(listed, {}, expands_nothing).as_python(), found)
    assert found[name] == found["class"] == found["globals"] == found["group_meta_"] == [name]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A Kubespray site's hosts as pyinfra sees them: their data, SSH options and first hop."""
    folder = tmp_path_factory.mktemp("site")
    for name, text in SITE.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    (folder / "prod/hosts.ini").symlink_to("../shared/hosts.ini")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for name, value in environment(folder).items():
            patch.setenv(name, value)
        (folder / "fleet.py").write_text(read(Path("prod/hosts.ini")).as_python())
        hosts = json.loads(subprocess.check_output([sys.executable, "-c", LOOK_UP, "fleet.py"]))
    return SimpleNamespace(folder=folder, hosts=hosts)


def test_kubesprays_bastion_is_the_jump_host_and_no_node(site):
    assert "bastion" not in site.hosts
    assert site.hosts["behind-bastion"]["ssh"]["proxyjump"] == "ops@198.51.100.9:2200"
    assert site.hosts["behind-bastion"]["hop"]["identityfile"] == ["/keys/fleet"]
    assert "proxyjump" not in site.hosts["behind-bastion"]["hop"]


def test_ssh_arguments_of_ansible_cfg_count_unless_a_host_has_its_own(site):
    assert site.hosts["gpu-1"]["ssh"]["proxyjump"] == "ops@bastion.example"
    assert site.hosts["own-jump"]["ssh"]["proxyjump"] == "other.example"
    assert "proxyjump" not in site.hosts["direct"]["ssh"]


def test_other_settings_of_ansible_cfg_count(site):
    assert site.hosts["gpu-1"]["ssh"]["stricthostkeychecking"] == "no"
    assert site.hosts["gpu-1"]["_sudo_user"] == "admin"


def test_an_ssh_configuration_is_found_from_where_ansible_runs(site):
    assert site.hosts["own-file"]["ssh"]["proxyjump"] == "from-file.example"


def test_variables_beside_a_linked_inventory_count(site):
    assert site.hosts["gpu-1"]["nodetune_profile"] == "tiers-only"


def test_a_template_keeps_the_type_of_one_expression_and_else_gives_text(site):
    assert site.hosts["gpu-1"]["nodetune"] == {
        "cpus": {"housekeeping": "0,96", "housekeeping_cores": 4},
        "kernel": {"sysctls": {"a.pair": "0,96", "a.digits": "096", "a.text": "1e3"}},
    }


def test_templates_have_ansibles_variables_and_filters(site):
    host = site.hosts["templated"]
    assert host["ssh"]["proxyjump"] == "ubuntu@198.51.100.9"
    assert host["ssh_key"] == f"{site.folder}/prod/key"
    assert (host["ssh_hostname"], host["ssh_user"]) == ("t.lan", "ubuntu")
    assert host["nodetune_machine"] == f"{site.folder}/machine"


def test_a_template_that_ansible_cannot_expand_is_named(tmp_path, monkeypatch):
    causes = {
        "{{ missing }}": "'missing' is undefined",
        "{{ ansible_host }}": "cannot expand",
        "{{ hostvars['plain'] }}": "all of a host's variables",
    }
    given = {f"h{n}": {"ansible_host": text} for n, text in enumerate(causes)}
    (tmp_path / "hosts.json").write_text(json.dumps({"all": {"hosts": {**given, "plain": {}}}}))
    for name, value in environment(tmp_path).items():
        monkeypatch.setenv(name, value)
    answers = programs.expand(tmp_path / "hosts.json", {}, dict.fromkeys(given, ("ansible_host",)))
    for host, cause in zip(given, causes.values(), strict=True):
        listed = {"all": {"hosts": [host]}, "_meta": {"hostvars": given}}
        with pytest.raises(InputError, match=f"ansible_host of {host} .*{cause}"):
            convert(listed, {}, lambda names: answers)


@pytest.mark.parametrize(
    ("groups", "jumps"),
    [
        ({"gpu": ["a"], "bastion": ["bastion"]}, {"a": "bastion"}),
        ({"kube_node": ["a"], "ungrouped": ["bastion"]}, {"a": "bastion"}),
        ({"kube_node": ["a"], "bastion": ["j1", "j2"]}, {"a": "j1"}),
        ({"kube_node": ["a", "j1"], "bastion": ["j1"]}, {"a": "j1", "j1": None}),
        ({"gpu": ["a"], "bastion": ["j1"]}, {"a": None, "j1": None}),
    ],
)
def test_only_kubesprays_layout_makes_a_bastion_the_jump_host(groups, jumps):
    listed = {"all": {"children": list(groups)}, "_meta": {"hostvars": {}}}
    listed |= {group: {"hosts": hosts} for group, hosts in groups.items()}
    converted = convert(listed, {}, expands_nothing)
    assert list(converted.hosts) == list(jumps)
    for host, jump in jumps.items():
        lines = converted.ssh_configs.get(host, "").splitlines()
        assert f"proxyjump {jump}" in lines if jump else not lines


def test_a_login_in_ssh_args_outranks_the_hosts_own_as_it_does_in_ssh():
    converted = one_host(ansible_port=22, ansible_ssh_args="-p 2222")
    assert converted.hosts["a"]["ssh_port"] == 2222


def test_an_inventory_past_the_limit_is_refused_before_ansible_starts(tmp_path):
    with (tmp_path / "hosts").open("wb") as file:
        file.truncate((sources.LIMIT_MIB << 20) + 1)
    with pytest.raises(InputError, match="limit of 16 MiB"):
        read(tmp_path / "hosts")


def test_a_file_of_variables_past_the_limit_is_refused(tmp_path):
    (tmp_path / "hosts").write_text("gpu-1\n")
    (tmp_path / "group_vars").mkdir()
    with (tmp_path / "group_vars/all.yml").open("w") as file:
        file.truncate((sources.LIMIT_MIB << 20) + 1)
    with pytest.raises(InputError, match=r"all\.yml is over the limit of 16 MiB"):
        read(tmp_path / "hosts")


@pytest.mark.parametrize(
    "text",
    [
        "[gpus]\ngpu-[1:100000000] ansible_user=ops\n",
        "r[01:99]-n[001:999]-[a:z].example.org\n",
        "a-[1:60000]\nb-[1:60000]\n",
        "all:\n  hosts:\n    'gpu-[:999999999]':\n",
    ],
)
@pytest.mark.parametrize("named", ["hosts", "."])
def test_ranges_of_too_many_hosts_are_refused_before_ansible_runs(tmp_path, text, named):
    (tmp_path / "hosts").write_text(text)
    with pytest.raises(InputError, match="over the limit of 100,000 hosts"):
        sources.require_readable(tmp_path / named)


def test_a_step_a_repeated_range_and_a_templates_slice_add_no_hosts(tmp_path):
    hosts = "gpu-[0:999999:11] name='{{ text[0:9999999] }}'\n"
    (tmp_path / "hosts").write_text(f"[a]\n{hosts}[b]\n{hosts}")
    sources.require_readable(tmp_path / "hosts")
    (tmp_path / "hosts").write_text(hosts.replace(":11]", ":9]"))
    with pytest.raises(InputError, match=r"the largest is gpu-\[0:999999:9\]"):
        sources.require_readable(tmp_path / "hosts")


@pytest.mark.parametrize(("name", "encoding"), [("hosts", "utf-8-sig"), ("hosts.yml", "utf-16")])
def test_a_byte_order_mark_that_ansible_misreads_is_named(tmp_path, name, encoding):
    (tmp_path / name).write_text("gpu-1\n", encoding)
    with pytest.raises(InputError, match="byte order mark"):
        read(tmp_path / name)


def test_a_switch_that_is_neither_on_nor_off_is_refused():
    with pytest.raises(InputError, match="ansible_become of a is neither"):
        one_host(ansible_become="yes # an INI file has no comment here")
