import pytest


@pytest.mark.parametrize("command", ["bench", "verify"])
def test_a_deeply_nested_baseline_is_bad_input(nodetune, tmp_path, command):
    (baseline := tmp_path / "baseline.json").write_text("[" * 200_000)
    done = nodetune(command, tmp_path / "hosts.py", "--baseline", baseline)
    assert (done.returncode, "baseline.json is not valid JSON" in done.stderr) == (2, True)
