"""`inventory --ansible`, with the real ansible-inventory, read back by the real pyinfra."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from nodetune.ansible_inventory import convert
from nodetune.errors import InputError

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
from nodetune.deploy import fleet
from pyinfra.connectors.sshuserclient.client import get_ssh_config
found = {}
for remote in fleet.load(sys.argv[1]):
    data = {**remote.host.inventory.get_host_data(remote.name), "groups": remote.host.groups}
    gc.collect()
    if file := data.pop("ssh_config_file", None):
        lookup, names = get_ssh_config(file).lookup, (data["ssh_hostname"], "bastion.lan")
        data["jumps"] = [lookup(name).get("proxyjump") for name in names]
    found[remote.name] = data
print(json.dumps(found))
"""


@pytest.fixture
def converted(nodetune, tmp_path):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = {**os.environ, "PATH": path, "HOME": str(tmp_path), "LC_ALL": "C.UTF-8"}
    return lambda name: nodetune("inventory", "--ansible", name, cwd=tmp_path, env=environment)


def one_host(**variables):
    listed = {"all": {"hosts": ["a"]}, "_meta": {"hostvars": {"a": variables}}}
    return convert(listed, {})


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
    command = [sys.executable, "-c", READ_BACK, "fleet.py"]
    hosts = json.loads(subprocess.check_output(command, cwd=tmp_path))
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
        ({"ansible_host": "{{ missing }}"}, "'missing' is undefined"),
        ({"ansible_host": "{{ lookup('pipe', 'id') }}"}, "'lookup' is undefined"),
        ({"ansible_host": "{{ ansible_host }}"}, "nested past the limit"),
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
        ("-F ssh.cfg", "Include ssh.cfg"),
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
    exec(convert(listed, {}).as_python(), found)
    assert found[name] == found["class"] == found["globals"] == found["group_meta_"] == [name]
