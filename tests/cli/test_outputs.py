"""No command writes over a file that it was given to read."""

import shutil

import pytest

TRACE = "time_s,gpu,gpu_busy,note\n" + "".join(f"{at},0,40,mine\n" for at in range(100))


@pytest.fixture
def refused(nodetune, tmp_path):
    def run(command, name, text=TRACE):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
        done = nodetune(*command.split(), cwd=tmp_path)
        assert (tmp_path / name).read_text() == text
        assert (done.returncode, done.stdout) == (2, "")
        assert "is the same file as" in done.stderr

    return run


@pytest.mark.parametrize("link", ["symlink_to", "hardlink_to"])
def test_a_recording_is_not_recorded_over_under_another_name(refused, tmp_path, link):
    (tmp_path / "gpus.csv").touch()
    getattr(tmp_path / "link.csv", link)(tmp_path / "gpus.csv")
    refused("gpu diagnose gpus.csv --window 60 --record link.csv", "gpus.csv")


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("cluster replay gpus.csv --chart ./gpus.csv", "gpus.csv"),
        ("compare machines --html machines/a.tar.gz", "machines/a.tar.gz"),
        ("compare a.tar b.tar --verify saved.json --html saved.json", "saved.json"),
        ("why hosts.py --html hosts.py", "hosts.py"),
        ("verify hosts.py --baseline saved.json --junit saved.json", "saved.json"),
        ("bench hosts.py --chart hosts.py", "hosts.py"),
    ],
)
def test_an_output_that_is_an_input_is_refused_before_any_work(refused, command, name):
    refused(command, name)


def test_monitoring_does_not_replace_the_profile_that_it_reads(refused, tmp_path):
    refused("monitoring --out . --profile metrics.toml", "metrics.toml", "gpu.port = 1000\n")
    assert not (tmp_path / "secrets").exists()


def test_two_outputs_are_not_one_file(nodetune, tmp_path):
    done = nodetune("verify", "hosts.py", "--junit", "a", "--html", "./a", cwd=tmp_path)
    assert (done.returncode, "is the same file as" in done.stderr) == (2, True)


def test_an_earlier_output_is_replaced(nodetune, tmp_path):
    (tmp_path / "gpus.csv").write_text(TRACE)
    (tmp_path / "copy.csv").write_text("old")
    done = nodetune("gpu", "diagnose", "gpus.csv", "--record", "copy.csv", cwd=tmp_path)
    assert (done.returncode, (tmp_path / "copy.csv").read_text()[:6]) == (0, "time_s")


def test_a_trace_that_could_not_be_recorded_is_no_success(nodetune, stock, tmp_path):
    shutil.rmtree(stock.path("/sys/bus/pci"))  # a GPU that gives no samples is a failure itself
    done = nodetune("gpu", "diagnose", stock.inventory, "--record", "trace.csv", cwd=tmp_path)
    assert (done.returncode, (tmp_path / "trace.csv").exists()) == (1, False)
    assert "trace.csv: there are no samples" in done.stdout
