"""Reads `nvidia-smi dmon` and `dcgmi dmon`, whose columns are set apart by spaces."""

import re

from nodetune.traces import rows
from nodetune.traces.recording import Recording
from nodetune.traces.table import Header, Table, Text

# A script may have put the time before each line.
_HEADER = re.compile(r"(?i)([^#]*)#\s*((?:date\s+)?(?:time\s+)?(?:gpu|entity)\s+(?!pid\b)[\w ]+)")
_NOT_A_ROW = re.compile(r"#|I[Dd]\b|```|\^C|$")
_ENTITY = re.compile(r"[A-Z][\w-]+")
_SMI_TITLES = {
    "sm": "gpu_busy",
    "mem": "memory_busy",
    "enc": "encoder_busy",
    "dec": "decoder_busy",
    "pwr": "power_w",
    "rxpci": "pcie_rx_mib_s",
    "txpci": "pcie_tx_mib_s",
    "tviol": "clocks_event_reasons.sw_thermal_slowdown",
}


def read(text: Text) -> Recording | None:
    lines = (line.expandtabs().strip() for line in text.head[:50])
    found = ((n, m) for n, line in enumerate(lines, 1) if (m := _HEADER.fullmatch(line)))
    number, match = next(((n, m) for n, m in found if _has_figures(m[2].split())), (0, None))
    if not match:
        return None
    stamp_words, titles = len(match[1].split()), match[2].split()
    is_smi = "gpu" in titles
    titles = [_SMI_TITLES.get(title, title) if is_smi else title for title in titles]
    width = len(titles)

    def as_csv(line: str) -> str:
        *stamp, rest = line.split(None, stamp_words) or [""]
        rest = rest.strip()
        if _NOT_A_ROW.match(rest):
            return ""
        cells = rest.split()
        if not is_smi and _ENTITY.fullmatch(cells[0]):
            cells[:2] = [" ".join(cells[:2])]
        if len(cells) > width:  # a value has spaces, as a GPU's name does
            cells = re.split(r"\s{2,}", rest)
        return ",".join([" ".join(stamp).strip("[],"), *cells] if stamp else cells)

    blocks = ("\n".join(map(as_csv, block.split("\n"))) for block in text.blocks(number))
    header = Header(",", number, ["timestamp", *titles] if stamp_words else titles)
    kind = "the output of nvidia-smi dmon" if is_smi else "the output of dcgmi dmon"
    return rows.read(Table(text.path, header, blocks), Recording(text.path, kind))


def _has_figures(titles: list[str]) -> bool:
    """Tell a header from a comment that starts with the word GPU."""
    smi = {*_SMI_TITLES, "fb", "mclk", "sbecc"}
    return bool(smi & {*titles}) or all(re.fullmatch(r"[A-Z\d_]{3,8}", t) for t in titles[1:])
