"""The usual ways to feed PyTorch, which the training suite measures gpuarr.Loader against."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from PIL import Image
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset


class JpegFiles(Dataset):
    """One JPEG for each sample, decoded to bytes and no further."""

    def __init__(self, folder: Path, images: np.ndarray, labels: np.ndarray) -> None:
        folder.mkdir()
        self.paths = [str(folder / f"{number}.jpg") for number in range(len(images))]
        self.labels = labels.tolist()
        for path, image in zip(self.paths, images, strict=True):
            Image.fromarray(image).save(path, quality=90)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        with Image.open(self.paths[index]) as image:
            return torch.from_numpy(np.array(image)), self.labels[index]


class H5pyRows(Dataset):
    """One compressed chunk for each sample. Each worker opens the file once."""

    def __init__(self, path: Path, images: np.ndarray, labels: np.ndarray, codec: str) -> None:
        self.path, self.labels, self.images = path, labels.tolist(), None
        with h5py.File(path, "w") as file:
            chunks = (1, *images.shape[1:])
            file.create_dataset("images", data=images, chunks=chunks, compression=codec)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        if self.images is None:
            self.images = h5py.File(self.path)["images"]
        return torch.from_numpy(self.images[index]), self.labels[index]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"images": None}


class Sentences(Dataset):
    """Looks up each word's vector and each tag's number whenever a sentence is asked for."""

    def __init__(
        self, texts: list[str], tags: list[str], words: list[str], vectors: np.ndarray
    ) -> None:
        self.texts, self.tags, self.vectors = texts, tags, torch.from_numpy(vectors)
        self.word_numbers = {word: number for number, word in enumerate(words)}
        tag_names = sorted({tag for line in tags for tag in line.split()})
        self.tag_numbers = {tag: number for number, tag in enumerate(tag_names)}

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        vectors = [self.vectors[self.word_numbers[word]] for word in self.texts[index].split()]
        tags = [self.tag_numbers[tag] for tag in self.tags[index].split()]
        return torch.stack(vectors), torch.tensor(tags)


class GatheredSentences(Sentences):
    """The same, but a sentence's vectors come from one indexing of the table."""

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        numbers = [self.word_numbers[word] for word in self.texts[index].split()]
        tags = [self.tag_numbers[tag] for tag in self.tags[index].split()]
        return self.vectors.index_select(0, torch.tensor(numbers)), torch.tensor(tags)


def pad(samples: list[tuple[torch.Tensor, torch.Tensor]]) -> tuple[torch.Tensor, ...]:
    vectors, tags = zip(*samples, strict=True)
    lengths = torch.tensor([len(row) for row in tags])
    return pad_sequence(vectors, batch_first=True), pad_sequence(tags, batch_first=True), lengths


def samples_per_second(
    dataset: Dataset, batch_size: int, workers: int, collate: Callable[..., Any] | None = None
) -> float:
    """Of one shuffled epoch. Workers start, and caches fill, in an epoch before it."""
    loader = DataLoader(
        dataset,
        batch_size,
        shuffle=True,
        num_workers=workers,
        persistent_workers=workers > 0,
        collate_fn=collate,
    )
    for _ in range(2):
        start = time.perf_counter()
        samples = sum(len(batch[0]) for batch in loader)
    return samples / (time.perf_counter() - start)
