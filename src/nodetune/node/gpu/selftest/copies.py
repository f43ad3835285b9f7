"""Times copies, in GB/s, and checks that each arrived whole."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from ctypes import c_int, c_void_p
from functools import partial

from nodetune.node.gpu.selftest.cuda import result_of
from nodetune.node.gpu.selftest.pattern import Pattern
from nodetune.node.gpu.selftest.session import Buffer, Session

# No GPU's cache holds this much.
_BYTES = 256 << 20
_TIMINGS, _COPIES_IN_A_TIMING = 3, 4


def buffer_size(session: Session) -> int:
    return session.size_within(_BYTES, parts=4)


def with_host(session: Session) -> tuple[float, float]:
    """Return the rates to the GPU and from it, for pinned memory of the calling CPU's NUMA node."""
    cuda, pattern = session.cuda, Pattern.numbered(0)
    with session.buffer(buffer_size(session)) as on_gpu:
        address, size = on_gpu
        on_host = result_of(cuda.cuMemHostAlloc, c_void_p, size, 0)
        pattern.fill(session, on_gpu)
        out = _gb_s(session, size, partial(cuda.cuMemcpyDtoHAsync_v2, on_host, address, size, None))
        session.clear(on_gpu)
        back = _gb_s(
            session, size, partial(cuda.cuMemcpyHtoDAsync_v2, address, on_host, size, None)
        )
        pattern.require(session, on_gpu, "after a copy to the host and back")
        cuda.cuMemFreeHost(on_host)
    return back, out


def within_gpu(session: Session) -> float:
    """Return the memory's bandwidth. A copy uses it twice, to read and to write."""
    size, pattern = buffer_size(session), Pattern.numbered(1)
    with session.buffer(size) as source, session.buffer(size) as target:
        pattern.fill(session, source)
        session.clear(target)
        copy = session.cuda.cuMemcpyDtoDAsync_v2
        rate = _gb_s(session, 2 * size, partial(copy, target.address, source.address, size, None))
        pattern.require(session, target, "after a copy within the GPU")
    return rate


def to_peer(sender: Session, source: Buffer, receiver: Session, target: Buffer) -> float:
    """Return the rate between two GPUs. Without peer access, the driver goes through the host."""
    cuda, pattern = sender.cuda, Pattern.numbered(0)
    receiver.make_current()
    receiver.clear(target)
    receiver.wait()

    sender.make_current()
    pattern.fill(sender, source)
    is_direct = result_of(cuda.cuDeviceCanAccessPeer, c_int, sender.device, receiver.device)
    if is_direct:
        cuda.cuCtxEnablePeerAccess(receiver.context, 0)
    ends = (target.address, receiver.context, source.address, sender.context)
    rate = _gb_s(sender, source.size, partial(cuda.cuMemcpyPeerAsync, *ends, source.size, None))
    if is_direct:  # without an NVSwitch, a GPU can have only eight peers at once
        cuda.cuCtxDisablePeerAccess(receiver.context)

    receiver.make_current()
    pattern.require(receiver, target, "on the peer")
    return rate


def _gb_s(session: Session, size: int, copy: Callable[[], object]) -> float:
    def several() -> None:
        for _ in range(_COPIES_IN_A_TIMING):
            copy()

    seconds = []
    for _ in range(_TIMINGS):
        # The link wakes during this copy, and the timed ones are queued before it ends.
        copy()
        session.start_timed(several)
        seconds.append(session.elapsed_s())
    return round(_COPIES_IN_A_TIMING * size / statistics.median(seconds) / 1e9, 2)
