"""Durations in bounded memory: exact to 128 µs, and within 2% above."""

from __future__ import annotations

from nodetune.node.probes.results import Durations

_SIGNIFICANT_BITS = 7


class Histogram:
    def __init__(self) -> None:
        self._counts: dict[int, int] = {}
        self._max_us = 0
        self.total_ns = 0

    def add(self, nanoseconds: int) -> None:
        micros = nanoseconds // 1000
        dropped = max(0, micros.bit_length() - _SIGNIFICANT_BITS)
        bucket = micros >> dropped << dropped
        self._counts[bucket] = self._counts.get(bucket, 0) + 1
        self._max_us = max(self._max_us, micros)
        self.total_ns += nanoseconds

    def summary(self) -> Durations:
        return {
            "samples": sum(self._counts.values()),
            "p50_us": self.percentile(0.5),
            "p99_us": self.percentile(0.99),
            "p999_us": self.percentile(0.999),
            "max_us": self._max_us,
            "buckets": sorted(self._counts.items()),
        }

    def percentile(self, share: float) -> int:
        remaining = share * sum(self._counts.values())
        for bucket, count in sorted(self._counts.items()):
            remaining -= count
            if remaining <= 0:
                return bucket
        return 0
