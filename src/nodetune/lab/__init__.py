"""A disposable QEMU node with its own boot loader, systemd, containerd and kubelet.

`image` and `variant_image` build a disk once, with the scripts in guest/. `vm` boots an overlay of
it, with the options of `qemu`, and `access` writes the files that reach it. `demo` runs nodetune's
commands on such a node.
"""
