"""Regenerating grub.cfg changes no argument but nodetune's."""

import pytest

from nodetune.model.errors import NodetuneError
from nodetune.node.boot.grub_files import CONFIG

DEFAULTS = "/etc/default/grub"
COMPUTED = "GRUB_CMDLINE_LINUX_DEFAULT=$(echo quiet)\n"


def edit_by_hand(node, added):
    node.write(CONFIG, node.read(CONFIG).replace(" ro ", f" ro {added} "))
    return node.read(CONFIG)


@pytest.mark.parametrize("word", ["iommu=pt", "isolcpus=5"])
def test_preflight_names_an_argument_that_only_grub_cfg_has(node, word):
    edit_by_hand(node, word)
    assert f"would drop {word.partition('=')[0]}=... " in node.problems()


def test_preflight_names_an_argument_that_has_yet_to_be_generated(node):
    node.write("/etc/default/grub.d/site.cfg", 'GRUB_CMDLINE_LINUX="$GRUB_CMDLINE_LINUX nosmt"\n')
    assert "would add nosmt" in node.problems()
    node.update_grub()
    assert node.problems() == ""


def test_preflight_leaves_alone_what_the_generator_adds_by_itself(node):
    node.write("/etc/grub.d/10_linux", '#!/bin/sh\nGRUB_CMDLINE_LINUX="site=1 $X"\n')
    edit_by_hand(node, "root=UUID=1 rootflags=subvol=@ site=1")
    assert node.problems() == ""


def generate_with_root(node, shipped, generated):
    """The stand-in's generator probes no disks, so its settings give it the new `root=`."""
    for link, device in {"by-uuid/1": "vda1", "by-label/os": "vda1", "by-uuid/2": "vda2"}.items():
        node.path(f"/dev/disk/{link}").parent.mkdir(parents=True, exist_ok=True)
        node.path(f"/dev/disk/{link}").symlink_to(f"../../{device}")
    node.write(DEFAULTS, f"{COMPUTED}GRUB_CMDLINE_LINUX=root={generated}\n")
    return edit_by_hand(node, f"root={shipped}")


@pytest.mark.parametrize("shipped", ["/dev/vda1", "LABEL=os"])
def test_the_generator_may_give_the_root_another_name_of_the_same_device(node, shipped):
    generate_with_root(node, shipped, "UUID=1")
    node.apply()
    assert {"root=UUID=1", "nodetune.tuned"} <= set(node.read(CONFIG).split())


@pytest.mark.parametrize("shipped", ["/dev/vda2", "UUID=2", "LABEL=gone", "ZFS=pool/os"])
def test_it_may_not_name_another_root_or_replace_one_that_is_unknown(node, shipped):
    before = generate_with_root(node, shipped, "UUID=1")
    with pytest.raises(NodetuneError, match="would drop root="):
        node.apply()
    assert node.read(CONFIG) == before


def test_a_node_that_needs_no_regeneration_is_not_refused(node):
    node.apply()
    node.reboot()
    edit_by_hand(node, "iommu=pt")
    assert node.problems() == ""


def test_where_preflight_cannot_tell_the_old_file_is_kept(node):
    node.write(DEFAULTS, COMPUTED)
    before = edit_by_hand(node, "iommu=pt")
    assert node.problems() == ""
    with pytest.raises(NodetuneError, match="would drop iommu="):
        node.apply()
    assert node.read(CONFIG) == before
    node.write(DEFAULTS, COMPUTED + "GRUB_CMDLINE_LINUX=iommu=pt\n")
    node.apply()
    assert {"iommu=pt", "nodetune.tuned"} <= set(node.read(CONFIG).split())


def test_a_rollback_loses_no_argument_either(node):
    node.apply()
    before = edit_by_hand(node, "iommu=pt")
    with pytest.raises(NodetuneError, match="would drop iommu="):
        node.rollback()
    assert node.read(CONFIG) == before
    node.write(DEFAULTS, node.read(DEFAULTS) + "GRUB_CMDLINE_LINUX=iommu=pt\n")
    node.rollback()
    assert ("iommu=pt" in node.read(CONFIG), "nodetune" in node.read(CONFIG)) == (True, False)


def test_a_value_that_may_be_a_secret_is_not_printed(node):
    edit_by_hand(node, "rootpw=S3CRET")
    problems = node.problems()
    assert ("rootpw=" in problems, "S3CRET" in problems) == (True, False)
