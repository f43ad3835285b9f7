"""Where an IRQ's affinity is set, and for which IRQs the kernel refuses that."""

from __future__ import annotations

import errno
import os

from nodetune.node.linux.tree import Folder


def affinity_path(irq: int | str) -> str:
    """Return the file with the CPUs on which the IRQ may fire. "*" gives a pattern for all."""
    return f"/proc/irq/{irq}/smp_affinity_list"


def managed_irqs(root: str = "") -> list[int]:
    """Return the IRQs whose affinity the kernel lets nobody set."""
    numbers = sorted(int(name) for name in Folder(root or "/").names("/proc/irq") if name.isdigit())
    return [n for n in numbers if _refuses_any_mask(root + affinity_path(n))]


def _refuses_any_mask(path: str) -> bool:
    """Ask by writing what is no mask. The kernel refuses a managed IRQ before it parses that.

    The present mask could undo a move that irqbalance made meanwhile, and before Linux 5.7 an
    empty one resets the IRQ's affinity.
    """
    try:
        if not os.stat(path).st_mode & 0o200:
            return True
        descriptor = os.open(path, os.O_WRONLY)
    except OSError:
        return False
    try:
        os.write(descriptor, b"?")
    except OSError as error:
        return error.errno in (errno.EPERM, errno.EIO)
    finally:
        os.close(descriptor)
    return False
