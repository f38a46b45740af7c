"""Train on a folder of JPEGs that is too large for memory, at the speed of sequential reads.

python examples/shuffled_images.py
"""

import io
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from sklearn.datasets import load_digits

import gpuarr

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def make_files(folder):
    """scikit-learn's handwritten digits, with a folder for each class."""
    digits = load_digits()
    for number, (pixels, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        (folder / str(label)).mkdir(parents=True, exist_ok=True)
        image = Image.fromarray(np.uint8(pixels * 15))
        image.save(folder / str(label) / f"{number}.jpg", quality=95)


def decode(batch):
    """Runs on the Loader's threads. What it returns goes to the device."""
    images = np.stack([np.asarray(Image.open(io.BytesIO(data))) for data in batch["data"]])
    return {"images": images / np.float32(255), "labels": batch["labels"]}


def main(work):
    make_files(work / "digits")
    gpuarr.pack(work / "digits", work / "digits.h5", labels="folder", shuffle=True)

    dataset = gpuarr.Dataset(work / "digits.h5")
    train, test = dataset.split([0.8, 0.2], seed=0)
    options = {"device": DEVICE, "framework": "torch", "transform": decode}
    # The buffer bounds memory. This one is tiny, to be smaller than these few images.
    loader = gpuarr.Loader(train, batch_size=32, buffer="400kB", **options)

    torch.manual_seed(0)
    classes = len(dataset.attrs["classes"])
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, classes)).to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    for epoch in range(3):
        loader.set_epoch(epoch)
        for batch in loader:
            loss = torch.nn.functional.cross_entropy(model(batch["images"]), batch["labels"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    correct = 0
    for batch in gpuarr.Loader(test, shuffle=False, **options):
        correct += (model(batch["images"]).argmax(1) == batch["labels"]).sum().item()
    print(f"{correct} of {len(test)} unseen digits are right")
    return correct / len(test)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
