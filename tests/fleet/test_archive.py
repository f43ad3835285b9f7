import bz2
import gzip
import io
import tarfile

import pytest

from nodetune.fleet import captures
from nodetune.model.errors import InputError
from nodetune.model.example import example_snapshot
from nodetune.model.snapshot import Snapshot

ONLINE = "sys/devices/system/cpu/online"


def tar_of(path, files=(), links=()):
    with tarfile.open(path, "w:gz") as tar:
        for name, text in dict(files).items():
            member = tarfile.TarInfo(name)
            member.size = len(text)
            tar.addfile(member, io.BytesIO(text.encode()))
        for name, target in dict(links).items():
            member = tarfile.TarInfo(name)
            member.type, member.linkname = tarfile.SYMTYPE, target
            tar.addfile(member)
    return path


def test_a_capture_reads_back_whole(tmp_path):
    (tmp_path / "a.tar.gz").write_bytes(captures.pack(example_snapshot()))
    assert captures.load_machine(tmp_path / "a.tar.gz") == example_snapshot()


def test_a_capture_from_a_later_release_is_refused(tmp_path):
    later = Snapshot({"/nodetune-capture.json": '{"version": 2}'})
    (tmp_path / "a.tar.gz").write_bytes(captures.pack(later))
    with pytest.raises(InputError, match="format version 2"):
        captures.load_machine(tmp_path / "a.tar.gz")


@pytest.mark.parametrize("prefix", ["", "./", "/", "node-1/"])
def test_an_archive_may_wrap_the_tree_in_a_folder(tmp_path, prefix):
    path = tar_of(tmp_path / "a.tgz", {prefix + ONLINE: "0-3"})
    assert captures.load_machine(path).value(f"/{ONLINE}") == "0-3"


def test_links_never_lead_outside(tmp_path):
    (tmp_path / "secret").write_text("0-3")
    path = tar_of(tmp_path / "a.tgz", links={ONLINE: str(tmp_path / "secret")})
    assert captures.load_machine(path).files == {}
    (tmp_path / "folder" / ONLINE).parent.mkdir(parents=True)
    (tmp_path / "folder" / ONLINE).symlink_to("../../../../../secret")
    assert captures.load_machine(tmp_path / "folder").files == {}


def test_entries_outside_the_archive_and_loops_of_links_are_refused(tmp_path):
    with pytest.raises(InputError, match="outside itself"):
        captures.load_machine(tar_of(tmp_path / "a.tgz", {"../escaped": "x"}))
    with pytest.raises(InputError, match="loop"):
        captures.load_machine(tar_of(tmp_path / "b.tgz", links={ONLINE: "online"}))


def test_an_oversized_entry_is_refused_by_its_header(tmp_path):
    member = tarfile.TarInfo("big")
    member.size = 4 << 30
    (tmp_path / "a.tgz").write_bytes(gzip.compress(member.tobuf()))
    with pytest.raises(InputError, match="limit of 256 MiB"):
        captures.load_machine(tmp_path / "a.tgz")


def test_unpacking_stops_at_the_limit(tmp_path):
    (tmp_path / "a.tgz").write_bytes(gzip.compress(bytes(1 << 20)) * 4096)
    with pytest.raises(InputError, match="limit of 256 MiB"):
        captures.load_machine(tmp_path / "a.tgz")


@pytest.mark.parametrize("keep", [0, 20, 600])
def test_a_cut_off_archive_is_refused(tmp_path, keep):
    (tmp_path / "a.tgz").write_bytes(captures.pack(example_snapshot())[:keep])
    with pytest.raises(InputError, match=r"a\.tgz"):
        captures.load_machine(tmp_path / "a.tgz")


@pytest.mark.parametrize("extra", [0, 100])
@pytest.mark.parametrize("read", [captures.load_machine, captures.manifest])
def test_a_plain_archive_that_was_cut_between_entries_is_refused(tmp_path, read, extra):
    whole = gzip.decompress(captures.pack(example_snapshot()))
    with tarfile.open(fileobj=io.BytesIO(whole)) as tar:
        last = tar.getmembers()[-1]
    (tmp_path / "a.tar").write_bytes(whole[: last.offset + extra])
    with pytest.raises(InputError, match="nor a whole tar archive"):
        read(tmp_path / "a.tar")


def test_a_name_past_the_limit_of_depth_is_refused(tmp_path):
    with pytest.raises(InputError, match="limit of 64 folders"):
        captures.load_machine(tar_of(tmp_path / "a.tgz", {"a/" * 65 + "a": ""}))


@pytest.mark.parametrize("name", ["GPU-1.TAR.GZ", "GPU-1.txz", "GPU-1.tbz2", "GPU-1.tar"])
def test_a_capture_is_named_without_its_extensions(tmp_path, name):
    assert captures.machine_name(tmp_path / name) == "GPU-1"


@pytest.mark.parametrize(("start", "mib"), [(b"BZh9", 4), (b"\xfd7zXZ\0", 16)], ids=["bzip2", "xz"])
def test_a_large_archive_that_is_slow_to_unpack_is_refused_unread(tmp_path, start, mib):
    (tmp_path / "large.tar").write_bytes(start + bytes(mib << 20))
    with pytest.raises(InputError, match=f"limit of {mib} MiB.*gzip"):
        captures.open_machine(tmp_path / "large.tar")


def test_bzip2_is_unpacked_only_up_to_its_own_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(captures, "_MOST_BYTES_FROM_BZIP2", 1 << 20)
    (tmp_path / "large.tbz2").write_bytes(bz2.compress(bytes(2 << 20)))
    with pytest.raises(InputError, match="over the limit of 1 MiB"):
        captures.open_machine(tmp_path / "large.tbz2")
