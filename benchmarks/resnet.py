"""Trains ResNet-18 on JPEGs that a DataLoader decodes and augments, and prints each step's speed.

It is a workload for `nodetune bench --command`. It uses CUDA where there is a GPU.
"""

import io
import time

import torch
import torchvision
from PIL import Image
from torchvision import transforms

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# On a CPU, smaller steps keep enough of them in a window to count.
BATCH, PIXELS = (64, 224) if DEVICE == "cuda" else (16, 64)
CLASSES = 10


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


def train() -> None:
    # One thread trains and the loaders have the other CPU, as docs/pods.md advises.
    torch.set_num_threads(1)
    model = torchvision.models.resnet18(num_classes=CLASSES).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    last = time.monotonic()
    for images, labels in torch.utils.data.DataLoader(Photos(), BATCH, num_workers=2):
        loss = torch.nn.functional.cross_entropy(model(images.to(DEVICE)), labels.to(DEVICE))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        loss.item()  # waits for the GPU
        before, last = last, time.monotonic()
        use = f", GPU {torch.cuda.utilization()}% busy" if DEVICE == "cuda" else ""
        print(f"{BATCH / (last - before):.2f} images/s{use}", flush=True)


if __name__ == "__main__":
    train()
