"""Compute word vectors and tags once, split 70/30, and train a tagger on padded batches.

python examples/padded_sentences.py
"""

import tempfile
from pathlib import Path

import numpy as np
import torch

import gpuarr

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WORDS, WIDTH, TAGS = 40, 50, 5
NO_TAG = -100  # cross_entropy ignores it


def embed_sentences(count):
    """Stands in for the slow step. It gives made-up sentences, as vectors and tags."""
    rng = np.random.default_rng(0)
    table = rng.standard_normal((WORDS, WIDTH), np.float32)
    for _ in range(count):
        words = rng.integers(WORDS, size=rng.integers(3, 30))
        yield table[words], words % TAGS


def main(work):
    # Once. A list of arrays appends rows of different lengths.
    with gpuarr.Writer(work / "sentences.h5") as writer:
        for vectors, tags in embed_sentences(500):
            writer.append({"vectors": [vectors], "tags": [tags]})

    train, test = gpuarr.Dataset(work / "sentences.h5").split([0.7, 0.3], seed=42)
    options = {"device": DEVICE, "framework": "torch", "pad_value": {"tags": NO_TAG}}
    loader = gpuarr.Loader(train, batch_size=32, **options)

    torch.manual_seed(0)
    model = torch.nn.Linear(WIDTH, TAGS).to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    for _ in range(3):
        for batch in loader:
            scores = model(batch["vectors"])  # sentences x longest sentence x tags
            loss = torch.nn.functional.cross_entropy(scores.transpose(1, 2), batch["tags"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    correct = words = 0
    for batch in gpuarr.Loader(test, shuffle=False, **options):
        correct += (model(batch["vectors"]).argmax(2) == batch["tags"]).sum().item()
        words += batch["tags_lengths"].sum().item()
    print(f"{correct} of {words} words in {len(test)} unseen sentences have the right tag")
    return correct / words


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
