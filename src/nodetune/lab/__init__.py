"""A disposable QEMU node with its own boot loader, systemd, containerd and kubelet."""
