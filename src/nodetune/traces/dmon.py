"""Reads `nvidia-smi dmon` and `dcgmi dmon`, whose columns are set apart by spaces or commas."""

import re

from nodetune.model.errors import InputError
from nodetune.traces import rows
from nodetune.traces.recording import Recording
from nodetune.traces.table import OTHER_COLUMNS, SHELL_LINE, Header, Text

# A script may have put the time before each line.
_HEADER = re.compile(
    r"(?i)([^#]*+)#\s*+((?:date\s++)?(?:time\s++)?(?:gpu|entity)\s++(?!pid\b)[\w ]++)"
)
_NOT_A_ROW = re.compile(r"#|I[Dd]\b|```|\^C|$")
_ENTITY = re.compile(r"[A-Z][\w-]+")
_SMI_TITLES = {
    "sm": "gpu_busy",
    "mem": "memory_busy",
    "enc": "encoder_busy",
    "dec": "decoder_busy",
    "pwr": "power_w",
    "pclk": "clocks.sm",
    "mclk": "clocks.mem",
    "rxpci": "pcie_rx_mib_s",
    "txpci": "pcie_tx_mib_s",
    "tviol": "clocks_event_reasons.sw_thermal_slowdown",
    # With --gpm-metrics. DCGM has some of these titles too, for other units.
    "gract": "gpm.gract",
    "dram": "dram_busy",
    "pcirx": "pcie_rx_mib_s",
    "pcitx": "pcie_tx_mib_s",
}


def read(text: Text) -> Recording | None:
    found = ((n, m) for n, line in enumerate(text.head[:50], 1) if (m := _header(line)))
    number, match = next(found, (0, None))
    if not match:
        return None
    stamp_words, titles = len(match[1].split()), match[2].split()
    whole = " ".join(titles)
    is_smi = "gpu" in titles
    titles = [_SMI_TITLES.get(title, title) if is_smi else title for title in titles]
    width, has_commas = len(titles), "," in text.head[number - 1]

    def as_csv(line: str) -> str:
        line = line.replace(",", "  ") if has_commas else line
        *stamp, rest = line.split(None, stamp_words) or [""]
        rest = rest.strip()
        if _NOT_A_ROW.match(rest):
            # A log may end in the middle of its header.
            if (again := _header(line)) and not whole.startswith(" ".join(again[2].split())):
                raise InputError(f"{text.path} has a second, different header, {OTHER_COLUMNS}")
            return ""
        cells = rest.split()
        if not is_smi and _ENTITY.fullmatch(cells[0]):
            cells[:2] = [" ".join(cells[:2])]
        # Matching every row would be slow.
        if (len(cells) != width or "@" in line) and SHELL_LINE.match(line.strip()[:200]):
            return ""
        if len(cells) > width:  # a value has spaces, as a GPU's name does
            cells = re.split(r"\s{2,}", rest)
        return ",".join([" ".join(stamp).strip("[],"), *cells] if stamp else cells)

    blocks = ("\n".join(map(as_csv, block.split("\n"))) for block in text.blocks(number))
    header = Header(",", number, ["timestamp", *titles] if stamp_words else titles)
    kind = "the output of nvidia-smi dmon" if is_smi else "the output of dcgmi dmon"
    return rows.read(Recording(text.path, kind), text.path, header, blocks)


def _header(line: str) -> re.Match[str] | None:
    match = _HEADER.fullmatch(line.replace(",", " ").expandtabs().strip())
    return match if match and _has_figures(match[2].split()) else None


def _has_figures(titles: list[str]) -> bool:
    """Tell a header from a comment that starts with the word GPU."""
    smi = {*_SMI_TITLES, "fb", "sbecc"}
    return bool(smi & {*titles}) or all(re.fullmatch(r"[A-Z\d_]{3,}", t) for t in titles[1:])
