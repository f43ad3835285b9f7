"""A command that is cut off while it writes leaves the old file, and no part of the new one."""

import contextlib
import os
import resource
import signal
from unittest import mock

import pytest
from click.testing import CliRunner

from nodetune.cli import outputs
from nodetune.cli.gpu.command import diagnose
from nodetune.model.errors import InputError


@contextlib.contextmanager
def files_end_at(size):
    """Have the kernel end every write at this offset, as a full disk does."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        # Python would cache a module's bytecode cut short, and fail to import it ever after.
        with mock.patch("sys.dont_write_bytecode", True):
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_saved_file_is_the_old_one_or_the_new_one(tmp_path):
    (tmp_path / "report").write_text("old")
    with pytest.raises(InputError, match="cannot write"), files_end_at(100):
        outputs.save(tmp_path / "report", bytes(1000))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_no_part_of_a_trace_is_left_to_be_read_as_a_shorter_one(tmp_path):
    rows = "".join(f"{at},0,40\n" for at in range(500))
    (source := tmp_path / "gpus.csv").write_text(f"time_s,gpu,gpu_busy\n{rows}")
    with files_end_at(5000):
        done = CliRunner().invoke(diagnose, [str(source), "--record", str(tmp_path / "new.csv")])
    assert "cannot write" in str(done.exception)
    assert list(tmp_path.iterdir()) == [source]


def test_saving_keeps_a_link_and_a_files_mode_and_heeds_the_umask(tmp_path):
    (tmp_path / "target").touch(0o600)
    (tmp_path / "link").symlink_to("target")
    usual = os.umask(0o027)
    try:
        for name in ("link", "new"):
            outputs.save(tmp_path / name, b"text")
    finally:
        os.umask(usual)
    assert ((tmp_path / "link").is_symlink(), (tmp_path / "target").read_text()) == (True, "text")
    modes = [(tmp_path / name).stat().st_mode & 0o777 for name in ("target", "new")]
    assert modes == [0o600, 0o640]


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        outputs.save(tmp_path / "pipe", b"text")
        assert reader.read() == "text"
