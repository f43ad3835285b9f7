import time

import pytest

from nodetune.node.tiers.tier_mode import ModeDetector
from tests.stand_ins.kubelet import PROGRAM, StandInKubelet

GATE = "InPlacePodLevelResourcesVerticalScaling"


@pytest.fixture
def kubelet(tmp_path):
    return StandInKubelet(tmp_path)


def mode_of(kubelet, version, *flags, **where):
    kubelet.install(version)
    kubelet.start(*flags, **where)
    return ModeDetector(str(kubelet.root)).detect().name


@pytest.mark.parametrize(
    ("version", "mode"),
    [
        ("v1.30.14", "raise"),
        ("v1.35.2-eks-1a2b3c", "raise"),
        ("v1.36.0-rc.1", "lower"),
        ("v2.0.0", "lower"),
        ("unknown", "lower"),
        ("v1.34.0; exit 1", "lower"),
    ],
)
def test_weights_are_raised_only_for_a_kubelet_known_to_be_old(kubelet, version, mode):
    assert mode_of(kubelet, version) == mode


def test_the_alpha_gate_stops_raising(kubelet):
    assert mode_of(kubelet, "v1.35.0", f"--feature-gates={GATE}=true") == "lower"
    kubelet.write("/etc/kubelet.d/10-gates.conf", f"featureGates:\n  {GATE}: true\n")
    assert mode_of(kubelet, "v1.35.0", "--config-dir", "/etc/kubelet.d") == "lower"


def test_a_process_of_that_name_outside_the_kubelets_unit_does_not_count(kubelet):
    assert mode_of(kubelet, "v1.34.0", unit="user.slice/session-1.scope") == "lower"


def test_an_older_kernel_gets_no_idle_pods(tmp_path):
    kubelet = StandInKubelet(tmp_path, kernel="6.8.0-45-generic")
    assert mode_of(kubelet, "v1.36.1") == "lower-no-idle"
    assert mode_of(kubelet, "v1.34.1") == "raise"


def test_a_restart_keeps_the_mode_and_a_downgrade_counts_once_it_runs(kubelet):
    kubelet.install("v1.36.0")
    kubelet.start()
    detector = ModeDetector(str(kubelet.root))
    assert detector.detect().name == "lower"
    time.sleep(0.03)
    kubelet.install("v1.35.0")
    assert detector.detect().name == "lower"
    kubelet.start()
    assert detector.detect().name == "raise"
    kubelet.stop()
    assert detector.detect().name == "raise"


def test_a_kubelet_that_is_slow_to_give_its_version_is_unknown_meanwhile(kubelet):
    go = kubelet.root / "go"
    script = f"#!/bin/sh\nuntil [ -e {go} ]; do sleep 0.05; done; echo Kubernetes v1.34.0\n"
    kubelet.write(PROGRAM, script).chmod(0o755)
    kubelet.start()
    detector = ModeDetector(str(kubelet.root))
    meanwhile = detector.detect(wait_s=0.01).name
    go.touch()
    assert (meanwhile, detector.detect().name) == ("lower", "raise")


def test_a_program_that_is_hidden_from_the_agent_is_named(kubelet):
    kubelet.start()
    mode = ModeDetector(str(kubelet.root)).detect()
    assert (mode.name, f"cannot read {kubelet.root}{PROGRAM}" in mode.reason) == ("lower", True)
