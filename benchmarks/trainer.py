"""ResNet-18 fed by a DataLoader that decodes and augments JPEGs, through the arms of `bench`.

It trains on CUDA where there is a GPU, and on the CPU otherwise. Needs root, torch and torchvision.
"""

import argparse
import io
import multiprocessing
import os
import statistics
import time
from pathlib import Path

# Asking CUDA itself would start it here, and it does not survive the fork into a cgroup.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

import torch
import torchvision
from PIL import Image
from torchvision import transforms

from nodetune.node import bench
from nodetune.node.bench.layout import Cell
from nodetune.node.bench.workloads import Window, Workload
from nodetune.report import bench as report
from nodetune.report.text import console

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# On a CPU, smaller steps keep enough of them in a window to count.
BATCH, PIXELS = (64, 224) if DEVICE == "cuda" else (16, 64)
CLASSES, WARM_UP_STEPS = 10, 2
WAITS = multiprocessing.SimpleQueue()  # one for each run, in their order


class Photos(torch.utils.data.Dataset):
    """Generated JPEGs of a photograph's size."""

    def __init__(self) -> None:
        self.jpegs = []
        for number in range(CLASSES):
            encoded = io.BytesIO()
            Image.effect_noise((125, 94), 40 + number).resize((500, 375)).convert("RGB").save(
                encoded, "JPEG"
            )
            self.jpegs.append(encoded.getvalue())
        self.augment = transforms.Compose(
            [
                transforms.RandomResizedCrop(PIXELS),
                transforms.RandomHorizontalFlip(),
                transforms.ColorJitter(0.4, 0.4, 0.4),
                transforms.ToTensor(),
            ]
        )

    def __len__(self) -> int:
        return 10**7

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        label = index % CLASSES
        return self.augment(Image.open(io.BytesIO(self.jpegs[label]))), label


def seconds_waited() -> float:
    """For a CPU, by this thread. It tells the scheduler's part from that of shared caches."""
    return int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9


def train(window: Window) -> float:
    batches = iter(torch.utils.data.DataLoader(PHOTOS, BATCH, num_workers=2))
    model = MODEL.to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step() -> None:
        images, labels = next(batches)
        loss = torch.nn.functional.cross_entropy(model(images.to(DEVICE)), labels.to(DEVICE))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        loss.item()  # waits for the GPU

    for _ in range(WARM_UP_STEPS):
        step()
    with window.measuring():
        started, waited, steps = time.monotonic(), seconds_waited(), 0
        while time.monotonic() - started < window.seconds:
            step()
            steps += 1
        seconds = time.monotonic() - started
        WAITS.put(100 * (seconds_waited() - waited) / seconds)
        return steps * BATCH / seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=4, help="the length of each run")
    parser.add_argument("--chart", type=Path, help="write a chart as SVG")
    arguments = parser.parse_args()
    # One thread trains and the loaders have the other CPU, as docs/pods.md advises.
    torch.set_num_threads(1)
    PHOTOS, MODEL = Photos(), torchvision.models.resnet18(num_classes=CLASSES)
    name = f"resnet18-{DEVICE}"
    cells = bench.trio(name, bench.MAIN_PAIRING)
    cells += [Cell(name, bench.MAIN_PAIRING, arm, 16) for arm in ("limits", "pinned")]
    cells += [*bench.trio(name, "Guaranteed/Burstable"), *bench.trio(name, "Guaranteed/Guaranteed")]
    results = bench.compare(cells, {name: Workload("images/s", train)}, arguments.seconds)
    rows = [{"host": "local", **row} for row in results]
    report.show(console(), rows)
    waits = [WAITS.get() for row in rows for _ in row["runs"]]
    for index, cell in enumerate(cells):
        percent = statistics.median(waits[index :: len(cells)])
        print(f"{cell.pairing}, {cell.arm}: the training thread waited {percent:.1f}% of the time")
    if arguments.chart:
        arguments.chart.write_text(report.chart(rows))
