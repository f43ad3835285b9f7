"""nodetune-recorder.service: follows the pods that are not batch, and saves what they lost."""

from __future__ import annotations

import contextlib
import logging
import math
import signal
import sys
import time

from nodetune.model import paths
from nodetune.model.errors import NodetuneError
from nodetune.model.plan import Plan
from nodetune.model.profile import Profile
from nodetune.model.tiers import BATCH, CRITICAL
from nodetune.node.gpu.client import served_samples
from nodetune.node.linux import files
from nodetune.node.metrics.recorder_status import RecorderStatus
from nodetune.node.recorder.attribution.causes import CAUSES
from nodetune.node.recorder.backlog import GPU_BEFORE_S, Backlog
from nodetune.node.recorder.history import Damaged, History
from nodetune.node.recorder.recorder import FlightRecorder, Tick

# A kill or a power cut loses at most this much, which then reads as not recorded.
_SAVE_LOSSES_EVERY_S, _SAVE_QUIET_EVERY_S = 10, 30
_GPU_TIMEOUT_S, _GPU_HISTORY_S = 2, 180
# The whole history is checked for damage as often as this share of a CPU allows, within limits.
_CHECKS_SHARE, _CHECK_EVERY_S, _CHECK_AT_LEAST_EVERY_S = 0.0002, 60, 3600

log = logging.getLogger(__name__)


def serve() -> None:
    logging.basicConfig(level=logging.INFO, format="%(message)s", stream=sys.stderr)
    run(Plan.load(files.read(paths.PLAN)).profile)


def run(profile: Profile, root: str = "") -> None:
    """Record until SIGTERM."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    service = RecorderService(profile, root)
    while not signal.sigtimedwait([signal.SIGTERM], service.recorder.due_in_s):
        service.record()
        if service.must_save:
            service.save()
    service.save()


class RecorderService:
    def __init__(self, profile: Profile, root: str) -> None:
        self._profile, self._root = profile, root
        self._history, self._backlog = History(root), Backlog()
        self._status, self._published = RecorderStatus(), ""
        self._saved_at = self._check_at = -math.inf
        with contextlib.suppress(NodetuneError, OSError):  # the first save reports it
            self._check_history()
        self.recorder = FlightRecorder(
            profile.tiers,
            lambda pod: pod.tier != BATCH,
            root,
            closely=lambda pod: pod.tier == CRITICAL,
        )
        self._publish()

    @property
    def must_save(self) -> bool:
        every_s = _SAVE_LOSSES_EVERY_S if self._backlog.slices else _SAVE_QUIET_EVERY_S
        return time.monotonic() - self._saved_at >= every_s

    def record(self) -> None:
        tick = self.recorder.tick()
        self._backlog.add(tick)
        self._count(tick)

    def save(self) -> None:
        self._saved_at, error = time.monotonic(), None
        self._add_gpu_use()
        try:
            self._save_or_start_again()
        except (NodetuneError, OSError) as failure:
            error = getattr(failure, "strerror", None) or str(failure)
        if error != self._status.save_error:
            log.warning(f"the history is not being saved: {error}" if error else "saving again")
        self._status.save_error = error
        self._publish()

    def _save_or_start_again(self) -> None:
        if time.monotonic() >= self._check_at:
            self._check_history()
        try:
            self._history.save(self._backlog.slices, self._backlog.spans)
            self._backlog.mark_saved()
        except Damaged as damage:
            self._start_again(damage)
            raise

    def _check_history(self) -> None:
        before_s = time.process_time()
        try:
            self._history.check()
        except Damaged as damage:
            self._start_again(damage)
        every_s = max(_CHECK_EVERY_S, (time.process_time() - before_s) / _CHECKS_SHARE)
        self._check_at = time.monotonic() + min(every_s, _CHECK_AT_LEAST_EVERY_S)

    def _start_again(self, damage: Damaged) -> None:
        log.warning(f"{damage}, so a new one is begun")
        self._history.move_aside()
        self._backlog.start_again()

    def _add_gpu_use(self) -> None:
        with_gpus = {pod.name for pod in self.recorder.pods if pod.has_gpu}
        if starts := [held.start_s for held in self._backlog.slices if held.pod in with_gpus]:
            seconds = min(_GPU_HISTORY_S, math.ceil(time.time() - min(starts)) + GPU_BEFORE_S)
            if report := served_samples(self._profile, seconds, self._root, _GPU_TIMEOUT_S):
                self._backlog.add_gpu_use(report)

    def _count(self, tick: Tick) -> None:
        for pod, culprits in tick.losses.items():
            totals = self._status.lost_s.setdefault(pod, dict.fromkeys(CAUSES, 0.0))
            for culprit, seconds in culprits.items():
                totals[culprit.cause] += seconds

    def _publish(self) -> None:
        # The metric alerts, and other pods wait by design.
        self._status.lost_s = {
            pod.name: self._status.lost_s.get(pod.name) or dict.fromkeys(CAUSES, 0.0)
            for pod in self.recorder.pods
            if pod.tier == CRITICAL
        }
        for note in set(self.recorder.limitations) - set(self._status.notes):
            log.warning(note)
        self._status.notes = self.recorder.limitations
        if (text := self._status.dump()) != self._published:
            with contextlib.suppress(OSError):  # the next save tries again
                files.write(self._root + paths.RECORDER_STATUS, text.encode(), 0o600)
                self._published = text
