"""Each sample's label: from its folder, a file, a table or the sample itself."""

import os
from collections.abc import Callable, Iterable, Mapping, Set
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpuarr.devices.intake import is_a
from gpuarr.globs import natural_key
from gpuarr.packing.classes import Classes, is_text_list, refuse_joined
from gpuarr.packing.fields import LABELS, Fields, Value, to_fields, to_value
from gpuarr.packing.label_files import Missing, read_labels
from gpuarr.packing.listing import Listing, local_path, other_folders
from gpuarr.packing.pairing import Pairing, Samples, pair_by_key, pair_in_order
from gpuarr.process import warn_user


@dataclass(frozen=True)
class Labels:
    classes: list[Any] | None = None  # for the file's attributes
    given: Pairing | None = None  # without it, samples keep the labels that they have
    encode: Callable[[Any], Any] | None = None

    def fields_of(self, sample: Any) -> Fields:
        if self.given is not None or self.encode is None:
            return to_fields(sample)
        fields = to_fields(sample, self.encode)
        if LABELS not in fields:
            raise ValueError("it has no label for classes= to number: pass labels= too")
        return fields

    def add_to(self, fields: Fields, position: int) -> Fields:
        if self.given is not None:
            if LABELS in fields:
                raise ValueError("it has a label of its own: drop labels=, or pick a part by key")
            fields[LABELS] = self.of(position)
        return fields

    def of(self, position: int) -> Value:
        assert self.given is not None
        label = self.given.find(position)
        if isinstance(label, Missing):
            way_out = "fill that in, or pass on_error='skip'"
            raise KeyError(f"it has no label, since {label.why}: {way_out}")
        return to_value(LABELS, label if self.encode is None else self.encode(label))


def by_folder(labels: Any) -> bool:
    return isinstance(labels, str) and labels == "folder"


def label_file(labels: Any) -> str | None:
    if not isinstance(labels, str | bytes | os.PathLike) or by_folder(labels):
        return None
    if (path := local_path(labels)).isalpha() and not os.path.exists(path):
        raise TypeError(f'labels is {path!r}, which is neither "folder" nor a file')
    return path


def parse_columns(columns: Any, labels: Any) -> list[str] | None:
    if columns is None:
        return None
    if label_file(labels) is None:
        raise ValueError("columns names the columns of a table: give labels as a .csv or .tsv file")
    is_listed = isinstance(columns, Iterable) and not isinstance(columns, str | Mapping | Set)
    names = list(columns) if is_listed else [columns]
    if not names or not all(isinstance(name, str) and name.strip() for name in names):
        raise TypeError(f"columns must list headings as text, in order, not be {columns!r:.60}")
    return [name.strip() for name in names]


def plan_labels(
    labels: Any, columns: list[str] | None, classes: Classes | None, samples: Samples
) -> Labels:
    listing, path, beside = samples.listing, label_file(labels), None
    if labels is None:
        return Labels(classes.names, None, classes.encode) if classes else Labels()
    if by_folder(labels) or path is not None:
        if listing is None:
            raise ValueError(f"labels={labels!r} needs files: give each sample as (data, label)")
        if path is None:
            return _from_folders(listing, classes)
        labels, beside = read_labels(path, listing, columns, classes), os.path.dirname(path)
        samples = replace(samples, index=None)  # its keys are names, never a frame's index
    if is_a(labels, "pandas.DataFrame") and labels.shape[1] < (samples.length or 0):
        raise TypeError("labels is a DataFrame: pass one column, or labels.to_numpy() for several")
    if hasattr(labels, "items"):
        pairs, given = list(labels.items()), pair_by_key(labels, samples, beside)
    elif hasattr(labels, "__len__") and hasattr(labels, "__getitem__"):
        pairs = list(enumerate(labels))
        given = pair_in_order([label for _, label in pairs], samples)
    else:
        raise TypeError(
            f'labels must be "folder", a file, a mapping or a sequence, not {labels!r:.60}'
        )
    if classes is None and (classes := _classes_in(pairs, labels)) is None:
        return Labels(None, given)
    several = any(is_text_list(label) for _, label in pairs)
    return Labels(classes.names, given, lambda label: classes.encode(label, several))


def keep_classes(earlier: list[Any], classes: Classes | None) -> Labels:
    """For samples whose labels number the `earlier` classes."""
    if classes is None or classes.names == earlier:
        return Labels(earlier)

    def renumber(label: Any) -> Any:
        label = np.asarray(label)
        if label.shape == (len(earlier),) and label.dtype == np.uint8 and label.max() <= 1:
            return classes.encode([str(earlier[number]) for number in np.flatnonzero(label)])
        if label.ndim or label.dtype.kind not in "iu" or label >= len(earlier):
            raise ValueError("its label is no class's number or multi-hot row: drop classes=")
        return int(label) if label < 0 else classes.encode(str(earlier[label]))

    return Labels(classes.names, None, renumber)


def _classes_in(pairs: list[tuple[Any, Any]], labels: Any) -> Classes | None:
    """None unless the labels are text. A categorical's unused categories count."""
    names: set[str] = set()
    others = []
    for key, label in pairs:
        if isinstance(label, str):
            names.add(label)
        # An array of fixed-width strings is a value that can be stored as it is.
        elif is_text_list(label) and (not hasattr(label, "dtype") or label.dtype.hasobject):
            names.update(label)
        elif not isinstance(label, Missing):
            others.append((key, label))
    if names and others:
        key, label = others[0]
        raise TypeError(f"labels mixes text with {label!r:.40}, for {key!r}: use one kind")
    unused = getattr(getattr(labels, "dtype", None), "categories", ())
    if not len(unused):  # categories say what the classes are, as classes= does
        refuse_joined({label: key for key, label in reversed(pairs) if isinstance(label, str)})
    return Classes.sorted([*names, *unused]) if names else None


def _from_folders(listing: Listing, classes: Classes | None) -> Labels:
    """The class is the first folder below the root, as for torchvision's ImageFolder."""
    folders = {name.partition("/")[0] for name in listing.names if "/" in name}
    only = os.path.basename(listing.root)

    def folder_of(position: int) -> str:
        folder, slash, _ = listing.names[position].partition("/")
        if folders and not slash:
            raise ValueError("it lies beside the class folders, so it has no label")
        return folder if slash else only

    if classes is None:
        others = other_folders(listing, folders) if folders else {}
        classes = Classes.sorted([*(folders or [only]), *filter(others.get, others)])
        left_out = min((name for name in others if not others[name]), key=natural_key, default=None)
        if left_out and natural_key(left_out) < natural_key(classes.names[-1]):
            warn_user(
                f"no file in the folder {left_out!r} is packed, so it gets no number, and later "
                "classes get others than in a pack that has it: fix them with classes="
            )
    return Labels(classes.names, Pairing(folder_of), classes.encode)
