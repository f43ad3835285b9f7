"""What other tools call each figure, and the figures that follow from theirs."""

import math
import re
from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from nodetune.model.gpu import CLOCK_REASONS, MIB_S_OF_A_LANE, SLOW_CLOCK
from nodetune.node.gpu.diagnosis.summary import FULL_GPU, Figures
from nodetune.traces.table import Array, column_name

# A trace's columns, in the order in which they are written.
COLUMNS = Figures._fields
UTILIZATION = ("gpu_busy", "engine_busy", "sm_busy")  # the best first
_MIB = 1 << 20
DCGM_BLANK = 0x7FFFFFF0  # DCGM's marks for a missing value start here
_USUAL_BITS = CLOCK_REASONS["power-cap"] | CLOCK_REASONS["application-clocks"]
_SLOWING_BITS = sum(CLOCK_REASONS.values()) - _USUAL_BITS


class Field(NamedTuple):
    column: str
    factor: float = 1

    @property
    def is_percent(self) -> bool:
        return self.column.endswith(("_busy", "_wait", "_limited", "_throttled", "_peak"))

    def convert(self, values: Array) -> Array:
        """Return values in the column's unit. One that cannot be right is unknown."""
        values = values * self.factor
        if self.is_percent and self.factor != 1:  # DCGM's ratios overshoot on MIG instances
            values[(values > 100) & (values < 200)] = 100
        most = 100 if self.is_percent else DCGM_BLANK - 1
        return np.where((values >= 0) & (values <= most), values, math.nan)


# As nvidia-smi, `dcgmi dmon` and exporters name them.
_NAMES = {
    Field("gpu_busy"): "utilization.gpu GPUTL DCGM_FI_DEV_GPU_UTIL dcgm_gpu_utilization",
    Field("gpu_busy", 100): "nvidia_smi_utilization_gpu_ratio",
    Field("engine_busy", 100): "GRACT DCGM_FI_PROF_GR_ENGINE_ACTIVE",
    Field("engine_busy"): "gpm.gract",
    Field("sm_busy", 100): "SMACT DCGM_FI_PROF_SM_ACTIVE",
    Field("dram_busy", 100): "DRAMA DCGM_FI_PROF_DRAM_ACTIVE",
    Field("memory_busy"): "utilization.memory MCUTL DCGM_FI_DEV_MEM_COPY_UTIL",
    Field("encoder_busy"): "utilization.encoder ECUTL DCGM_FI_DEV_ENC_UTIL",
    Field("decoder_busy"): "utilization.decoder DCUTL DCGM_FI_DEV_DEC_UTIL",
    Field("power_w"): "power.draw power.draw.average power.draw.instant POWER "
    "DCGM_FI_DEV_POWER_USAGE",
    Field("power_limit_w"): "enforced.power.limit power.limit EPLMT PMLMT "
    "DCGM_FI_DEV_ENFORCED_POWER_LIMIT DCGM_FI_DEV_POWER_MGMT_LIMIT",
    Field("default_limit_w"): "power.default_limit PMDEF DCGM_FI_DEV_POWER_MGMT_LIMIT_DEF",
    Field("clock_mhz"): "clocks.current.sm clocks.sm SMCLK DCGM_FI_DEV_SM_CLOCK "
    "clocks.current.graphics clocks.gr",
    Field("memory_clock_mhz"): "clocks.current.memory clocks.mem MMCLK",
    Field("top_clock_mhz"): "clocks.max.sm SMMAX DCGM_FI_DEV_MAX_SM_CLOCK",
    Field("clock_bits"): "clocks_event_reasons.active DVCCTR DCGM_FI_DEV_CLOCKS_EVENT_REASONS "
    "DCGM_FI_DEV_CLOCK_THROTTLE_REASONS",
    Field("application-clocks"): "clocks_event_reasons.applications_clocks_setting",
    Field("power-cap"): "clocks_event_reasons.sw_power_cap",
    Field("hardware-slowdown"): "clocks_event_reasons.hw_slowdown",
    Field("software-thermal"): "clocks_event_reasons.sw_thermal_slowdown",
    Field("hardware-thermal"): "clocks_event_reasons.hw_thermal_slowdown",
    Field("power-brake"): "clocks_event_reasons.hw_power_brake_slowdown",
    Field("pcie_tx_mib_s", 1 / _MIB): "PCITX DCGM_FI_PROF_PCIE_TX_BYTES",
    Field("pcie_rx_mib_s", 1 / _MIB): "PCIRX DCGM_FI_PROF_PCIE_RX_BYTES",
    Field("link_generation"): "PCILG DCGM_FI_DEV_PCIE_LINK_GEN",
    Field("link_width"): "PCILW DCGM_FI_DEV_PCIE_LINK_WIDTH",
}
DCGM_METRICS = [name for names in _NAMES.values() for name in names.split() if "DCGM" in name]
_FIELDS = {column_name(name): field for field, names in _NAMES.items() for name in names.split()}
_FIELDS |= {column: Field(column) for column in COLUMNS}
_UNIT = re.compile(r"(_(percent|percentage|pct|perc|w|watts|mhz)){1,3}$")
_OWN_NAME = re.compile(r"gpu_?(util(i[sz]ation)?|usage|load)|util(i[sz]ation)?_gpu")


@lru_cache(maxsize=1024)
def field_of(title: str) -> Field | None:
    """Return the figure that a column or a metric holds."""
    name = column_name(title).replace("clocks_throttle_reasons", "clocks_event_reasons")
    return _FIELDS.get(name) or _FIELDS.get(_UNIT.sub("", name))


def may_be_utilization(title: str) -> bool:
    """Return whether a title is one that scripts give to utilization, in whatever unit."""
    return bool(_OWN_NAME.fullmatch(_UNIT.sub("", column_name(title))))


def may_be_ratios(values: Array) -> bool:
    """Return whether percentages, damaged ones apart, are fractions that never pass 1."""
    values = values[values <= 100]
    return bool(not (values > 1).any() and (values % 1 > 0).any())


def completed(columns: dict[str, Array], rows: int) -> dict[str, Array]:
    """Return the columns with the best of their utilizations. One that is missing is unknown."""
    unknown = np.full(rows, math.nan, np.float32)
    found = defaultdict(lambda: unknown, columns)
    for column in UTILIZATION[1:]:
        found["gpu_busy"] = _first_known(found["gpu_busy"], found[column])
    return found


def figures(found: dict[str, Array], peers_mhz: float | None) -> Figures:
    """Derive the figures that are judged from the `completed` columns."""
    if found.keys() & {"clock_bits", *CLOCK_REASONS}:
        found["clock_limited"] = _first_known(found["clock_limited"], _clock_limited(found))
    if peers_mhz:
        slow = (found["clock_mhz"] < SLOW_CLOCK * peers_mhz) & (found["gpu_busy"] >= FULL_GPU)
        by_peers = np.where(found["clock_mhz"] > 0, 100.0 * slow, math.nan)
        found["clock_limited"] = np.fmax(found["clock_limited"], by_peers)
    if "link_width" in found:
        lanes = MIB_S_OF_A_LANE.items()
        rate = np.select([found["link_generation"] == g for g, _ in lanes], [r for _, r in lanes])
        capacity = np.where(rate * found["link_width"] > 0, rate * found["link_width"], math.nan)
        traffic = np.maximum(found["pcie_tx_mib_s"], found["pcie_rx_mib_s"])
        found["pcie_busy"] = np.minimum(100, 100 * traffic / capacity)
    return Figures._make(found[column] for column in COLUMNS)


def _clock_limited(found: dict[str, Array]) -> Array:
    """Judge clock reasons as the sampler does. The power cap that a GPU was built for is none."""
    bits = np.nan_to_num(found["clock_bits"]).astype(np.int64)
    known = found["clock_bits"] >= 0
    for reason, bit in CLOCK_REASONS.items():
        bits |= bit * (found[reason] > 0)
        known |= (found[reason] >= 0) & bool(bit & _SLOWING_BITS)
    lowered = found["power_limit_w"] < found["default_limit_w"]
    settings = bits & np.where(lowered, _USUAL_BITS, CLOCK_REASONS["application-clocks"])
    slow = found["clock_mhz"] < SLOW_CLOCK * found["top_clock_mhz"]
    limited = (bits & _SLOWING_BITS > 0) | ((settings > 0) & slow)
    return np.where(known | limited, 100.0 * limited, math.nan)


def _first_known(best: Array, other: Array) -> Array:
    return np.where(np.isnan(best), other, best)
