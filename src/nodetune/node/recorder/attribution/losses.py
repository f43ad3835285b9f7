"""What a pod lost between two readings, and whether that is enough to record."""

from __future__ import annotations

from dataclasses import dataclass, field

# A pod loses time when the loss is this share of the clock's time,
_OF_THE_TIME = 0.05
# and either this share of what it wanted, or this share of one thread's time.
_OF_ITS_DEMAND, _OF_ONE_THREAD = 0.1, 0.2
# Culprits are sought for a part of a loss that is at least this share of it.
NOTABLE_PART = 0.05


@dataclass
class Reading:
    """A pod's counters since the last reading. Seconds are summed over its threads."""

    elapsed_s: float
    ran_s: float = 0.0
    waited_s: float = 0.0  # runnable and not running, which includes being throttled
    throttled_s: float = 0.0
    memory_s: float = 0.0
    io_s: float = 0.0
    steal_s: float = 0.0
    interrupts: dict[int, float] = field(default_factory=dict)  # by CPU
    runs: dict[int, float] = field(default_factory=dict)  # by thread
    waits: dict[int, float] = field(default_factory=dict)
    # What it took to find that out.
    threads_read: int = 0
    cgroups_listed: int = 0

    @property
    def limit_s(self) -> float:
        """The part of the wait that is due to the pod's CPU limit."""
        if not self.throttled_s:
            return 0.0
        # The kernel counts throttling once for each CPU, however many threads wait on it.
        held = self.throttled_s / (self.throttled_s + self.ran_s)
        return min(self.waited_s, (self.ran_s + self.waited_s) * held)

    @property
    def contended_s(self) -> float:
        """The part of the wait in which something else had the CPU."""
        return self.waited_s - self.limit_s

    @property
    def lost_s(self) -> float:
        interrupts_s = sum(self.interrupts.values())
        return self.waited_s + self.memory_s + self.io_s + interrupts_s + self.steal_s

    @property
    def is_loss(self) -> bool:
        return self.lost_s >= _OF_THE_TIME * self.elapsed_s and (
            self.lost_s >= _OF_ITS_DEMAND * (self.ran_s + self.lost_s)
            or max(self.waits.values(), default=0) >= _OF_ONE_THREAD * self.elapsed_s
        )
