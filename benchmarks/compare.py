"""Times `nodetune compare` on captures of generated nodes with 192 CPUs and 8 GPUs."""

import argparse
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

from nodetune.compare.traits import traits_of
from nodetune.fleet import captures
from nodetune.node.linux.hardware import collect_hardware
from tests.stand_ins.gpu_server import StandInServer

IRQS = 600


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--captures", type=int, default=2000)
    count = parser.parse_args().captures
    server = StandInServer(cores=96, gpus=8)
    for irq in range(IRQS):
        server.set(f"/proc/irq/{irq}/node", "0\n").set(
            f"/proc/irq/{irq}/smp_affinity_list", "0-3\n"
        )
    hardware = collect_hardware(server)
    for kind, traits in (("present", traits_of(server.details())), ("first release's", None)):
        with tempfile.TemporaryDirectory() as folder:
            content = captures.pack(hardware, traits)
            for number in range(count):
                Path(folder, f"gpu-{number}.tar.gz").write_bytes(content)
            started = time.monotonic()
            for number in range(20):
                with tarfile.open(Path(folder, f"gpu-{number}.tar.gz")) as tar:
                    tar.getnames()
            listing_s, started = (time.monotonic() - started) * count / 20, time.monotonic()
            subprocess.run([sys.executable, "-m", "nodetune.cli", "compare", folder], check=True)
            seconds = time.monotonic() - started
        print(f"{kind}: {seconds:.1f} s, {seconds / listing_s:.2f}x of listing them with tarfile")


if __name__ == "__main__":
    main()
