"""Our readers against the node's systemd and kubelet, on generated configurations.

Each configuration is written both to the node and to a folder here, which our reader reads.
"""

import base64
import json
import shlex

import pytest

from nodetune.model.snapshot import Snapshot
from nodetune.node.knobs import kubelet_validation
from nodetune.node.kubelet import flavours
from nodetune.node.kubelet.config import Kubelet
from nodetune.node.linux.service import Service
from nodetune.node.linux.tree import ImageRoot
from tests.stand_ins import kubelet_generator, unit_generator

UNIT_SEEDS, KUBELET_SEEDS = range(30), range(6)
REPORT = """#!/bin/sh
base64 -w0 /proc/$$/cmdline > $0.out; echo >> $0.out; base64 -w0 /proc/$$/environ >> $0.out
"""
# For each command, prints the kubelet's /configz, or the end of its log if it exits.
RUN_KUBELETS = """
import glob, json, os, ssl, subprocess, sys, tempfile, time, urllib.request
def answer(process, log):
    deadline = time.monotonic() + 120
    while process.poll() is None:
        assert time.monotonic() < deadline, "the kubelet neither answers nor exits"
        try:
            url, context = "https://127.0.0.1:10250/configz", ssl._create_unverified_context()
            response = urllib.request.urlopen(url, None, 20, context=context)
            return json.load(response)["kubeletconfig"]
        except OSError:
            time.sleep(1)
    log.seek(0)
    return log.read()[-3000:]
for command in json.load(sys.stdin):
    for checkpoint in glob.glob("/var/lib/kubelet/*_manager_state"):
        os.remove(checkpoint)
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            print(json.dumps(answer(process, log)))
        finally:
            process.kill()
            process.wait()
"""
DEFAULTS = {
    "cpuManagerPolicy": "none",
    "cpuManagerPolicyOptions": {},
    "reservedSystemCPUs": "",
    "topologyManagerPolicy": "none",
    "topologyManagerScope": "container",
    "maxPods": 110,
    "kubeReserved": {},
    "featureGates": {},
    "enforceNodeAllocatable": ["pods"],
}
# A configuration and flags, and a part of the kubelet's complaint.
REFUSED = {
    "options-that-exclude-each-other": (
        {
            "cpuManagerPolicyOptions": {
                "distribute-cpus-across-numa": "true",
                "prefer-align-cpus-by-uncorecache": "true",
            }
        },
        [],
        "can not be used at the same time",
    ),
    "alpha-option-without-its-gate": (
        {"cpuManagerPolicyOptions": {"align-by-socket": "true"}},
        [],
        "Alpha-level",
    ),
    "two-options-in-one-flag": (
        {},
        ["--cpu-manager-policy-options=full-pcpus-only=true,strict-cpu-reservation=true"],
        "bad value for option",
    ),
    "reserved-memory-without-the-eviction-threshold": (
        {"memoryManagerPolicy": "Static", "kubeReserved": {"memory": "100Mi"}},
        ["--reserved-memory=0:memory=100Mi"],
        "is not equal to",
    ),
}


def install(lab, files, links):
    lab.write(files)
    lines = [f"mkdir -p $(dirname {path}); ln -sfn {to} {path}" for path, to in links.items()]
    lab.run("sh -e", "\n".join(lines))


def words(encoded):
    return base64.b64decode(encoded).decode().split("\0")[:-1]


@pytest.fixture(scope="module")
def started_units(lab):
    """By seed: the unit, its files and links, and its process's arguments and environment."""
    programs = [f"/etc/generated/{seed}/report" for seed in UNIT_SEEDS]
    units = [unit_generator.generate(seed, programs[seed]) for seed in UNIT_SEEDS]
    files = {path: text for _, own, _ in units for path, text in own.items()}
    links = {path: target for _, _, own in units for path, target in own.items()}
    install(lab, files | dict.fromkeys(programs, REPORT), links)
    names = " ".join(unit for unit, _, _ in units)
    lab.run(f"chmod +x {' '.join(programs)} && systemctl daemon-reload && systemctl start {names}")
    lines = lab.run(f"for p in {' '.join(programs)}; do cat $p.out; echo; done").splitlines()
    return [(*unit, words(lines[2 * n]), words(lines[2 * n + 1])) for n, unit in enumerate(units)]


@pytest.mark.parametrize("seed", UNIT_SEEDS)
def test_a_unit_starts_with_the_arguments_and_environment_that_we_read(
    started_units, tmp_path, seed
):
    unit, files, links, argv, environment = started_units[seed]
    unit_generator.write(tmp_path, files, links)
    snapshot = Snapshot()
    Service.collect(snapshot, ImageRoot(str(tmp_path)), unit)
    service = Service.read(snapshot, unit)
    assert service.argv == argv[1:]  # after the script's interpreter
    assert service.environment == dict(v.split("=", 1) for v in environment if v.startswith("V_"))


def read_kubelet(root, command, files, links):
    unit = {"/etc/systemd/system/kubelet.service": f"[Service]\nExecStart={shlex.join(command)}\n"}
    unit_generator.write(root, files | unit, links)
    snapshot = Snapshot()
    return Kubelet.read(snapshot, flavours.collect(snapshot, ImageRoot(str(root))))


def kubelet_cases():
    fixed = {name: kubelet_generator.fixed(name, *case[:2]) for name, case in REFUSED.items()}
    return {seed: kubelet_generator.generate(seed) for seed in KUBELET_SEEDS} | fixed


@pytest.fixture(scope="module")
def kubelet_answers(lab):
    cases = kubelet_cases()
    files = {path: text for _, own, _ in cases.values() for path, text in own.items()}
    links = {path: target for _, _, own in cases.values() for path, target in own.items()}
    install(lab, files, links)
    lab.run("systemctl stop kubelet")
    commands = json.dumps([command for command, _, _ in cases.values()])
    lines = lab.run(f"python3 -c {shlex.quote(RUN_KUBELETS)}", commands).splitlines()
    return dict(zip(cases, map(json.loads, lines), strict=True))


@pytest.fixture
def failures(lab, tmp_path):
    def find(kubelet):
        kubelet.snapshot.facts["kubelet_version"] = lab.run("kubelet --version")
        plain = read_kubelet(tmp_path / "plain", *kubelet_generator.fixed("plain", {}, []))
        return kubelet_validation.failures(plain, kubelet, None)

    return find


@pytest.mark.parametrize("seed", KUBELET_SEEDS)
def test_the_kubelet_runs_with_the_settings_that_we_read(kubelet_answers, failures, tmp_path, seed):
    kubelet, real = read_kubelet(tmp_path, *kubelet_cases()[seed]), kubelet_answers[seed]
    assert isinstance(real, dict), real
    ours, theirs = (
        {key: settings.get(key, default) for key, default in DEFAULTS.items()}
        for settings in (kubelet.settings(), real)
    )
    assert ours == theirs
    assert kubelet.memory_eviction_threshold() == real["evictionHard"].get("memory.available", "0")
    assert failures(kubelet) == []


@pytest.mark.parametrize("name", REFUSED)
def test_the_kubelet_exits_on_what_we_refuse(kubelet_answers, failures, tmp_path, name):
    assert REFUSED[name][2] in kubelet_answers[name]
    assert failures(read_kubelet(tmp_path, *kubelet_cases()[name]))
