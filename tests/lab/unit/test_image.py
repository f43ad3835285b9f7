import compileall
import os
import shutil

import pytest

from nodetune.lab import image, vm


def test_the_recipe_is_the_same_once_an_installer_has_compiled_it(tmp_path, monkeypatch):
    in_checkout = image._recipe_hash("trixie", "")
    shutil.copytree(image._GUEST_FILES, tmp_path / "guest")
    assert compileall.compile_dir(tmp_path / "guest", quiet=1)
    monkeypatch.setattr(image, "_GUEST_FILES", tmp_path / "guest")
    assert image._recipe_hash("trixie", "") == in_checkout


def test_an_image_whose_build_was_cut_off_is_built_again(tmp_path, monkeypatch):
    def cut_off(work):
        (work / "image/half").touch()
        raise KeyboardInterrupt

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    with pytest.raises(KeyboardInterrupt):
        image.cached("lab", cut_off)
    built = image.cached("lab", lambda work: (work / "image/disk.raw").touch())
    assert [path.name for path in built.iterdir()] == ["disk.raw"]


def test_an_image_is_on_the_disk_before_it_has_its_name(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append(os.readlink(f"/proc/self/fd/{fd}")))
    image.cached("lab", lambda work: (work / "image/disk.raw").touch())
    assert f"{tmp_path}/nodetune/lab.building/image/disk.raw" in synced


def test_a_node_does_not_boot_with_the_seed_of_one_that_was_cut_off(tmp_path, monkeypatch):
    for name in ("disk.qcow2", "user_key", "cidata/user-data"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("half")
    at_boot = []
    monkeypatch.setattr(vm.tools, "ensure_installed", lambda *_, may_install: None)
    monkeypatch.setattr(vm.tools, "run", lambda *command: "")
    monkeypatch.setattr(vm.qemu, "disk_format", lambda disk: "raw")
    monkeypatch.setattr(vm.Lab, "power_on", lambda *_: at_boot.append(os.listdir(tmp_path)))
    vm.Lab(tmp_path, vm.Spec(image=tmp_path / "own.raw")).up(print)
    assert at_boot == [["disk.qcow2"]]
