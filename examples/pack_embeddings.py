"""Turn a folder of small .pt files, one embedding in each, into one matrix.

python examples/pack_embeddings.py
"""

import tempfile
from pathlib import Path

import torch

import gpuarr

COUNT, LAYER, WIDTH = 300, 33, 1280


def make_files(folder):
    """Stands in for the output of a protein language model."""
    folder.mkdir()
    embeddings = torch.randn(COUNT, WIDTH, generator=torch.Generator().manual_seed(0))
    for number, embedding in enumerate(embeddings):
        record = {"label": f"protein{number}", "mean_representations": {LAYER: embedding.clone()}}
        torch.save(record, folder / f"protein{number}.pt")
    return embeddings


def main(work):
    expected = make_files(work / "embeddings")

    # Once. If this is interrupted, running it again goes on from where it stopped.
    report = gpuarr.pack(work / "embeddings", work / "all.h5", key=("mean_representations", LAYER))
    print(report)

    # From then on. The matrix goes to the GPU if there is one, and names[i] is row i's file.
    device = "cuda" if torch.cuda.is_available() else "cpu"
    packed = gpuarr.load(work / "all.h5", device, framework="torch")
    matrix, names = packed["data"], packed["names"]

    assert torch.equal(matrix.cpu(), expected)
    print(f"{tuple(matrix.shape)} on {matrix.device}, from {names[0]} to {names[-1]}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
