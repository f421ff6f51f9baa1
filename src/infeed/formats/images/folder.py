"""A folder with a subfolder of images for each class."""

import os
import zlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from infeed.block.arrays import Array, Indices, object_array
from infeed.block.block import Block
from infeed.block.columns import Column, Dense, Objects
from infeed.block.origins import FileNames, new_origins
from infeed.block.spec import Spec, TensorSpec
from infeed.block.structure import dict_of
from infeed.io.opening import open_raw
from infeed.io.paths import find_files, is_url, shown
from infeed.ops.map.calling import call_each
from infeed.ops.map.chain import BlockFunction
from infeed.ops.map.node import MapNode
from infeed.plan.context import Context
from infeed.plan.node import Fetch, File, Properties, Source, SpecOf
from infeed.plan.storage import StorageOptions

# The same as torchvision's.
EXTENSIONS = (".jpg", ".jpeg", ".png", ".ppm", ".bmp", ".pgm", ".tif", ".tiff", ".webp")
_FIELDS = dict_of(("image", "label"))


class Listing(NamedTuple):
    """The classes, and each image's path, label and what opens it. `digest` stands for their names."""

    classes: list[str]
    paths: list[str]
    labels: Indices
    entries: Array
    digest: str


def _raise(error: OSError) -> None:
    raise error


def _local(root: str) -> dict[str, list[tuple[str, str, Any]]]:
    """For each class, its files' folders, names and paths. None is looked up: there may be millions."""
    return {
        entry.name: [
            (folder, name, os.path.join(folder, name))
            for folder, _, names in os.walk(entry.path, onerror=_raise, followlinks=True)
            for name in names
        ]
        for entry in os.scandir(root)
        if entry.is_dir()
    }


def _remote(root: str, storage: StorageOptions | None) -> dict[str, list[tuple[str, str, Any]]]:
    classes: dict[str, list[tuple[str, str, Any]]] = {}
    files, depth = find_files(root, storage), len(_steps(root))
    for file in files:
        if len(steps := _steps(file.path)) > depth + 1:
            classes.setdefault(steps[depth], []).append((file.path.rpartition("/")[0], steps[-1], file))
    return classes


def _steps(url: str) -> list[str]:
    return [step for step in url.partition(":")[2].split("/") if step]


def listing_of(
    root: str, extensions: tuple[str, ...], allow_empty: bool, storage: StorageOptions | None
) -> Listing:
    """List the images in torchvision's order: by class, then by folder, then by name."""
    found = _remote(root, storage) if is_url(root) else _local(os.path.expanduser(root))
    if not (classes := sorted(found)):
        raise FileNotFoundError(f"{shown(root)!r} must have a folder for each class, but has none")
    images = [sorted(each for each in found[name] if each[1].lower().endswith(extensions)) for name in classes]
    if not allow_empty and (empty := [name for name, own in zip(classes, images, strict=True) if not own]):
        raise FileNotFoundError(
            f"the class {empty[0]!r} in {shown(root)!r} has no file that ends with one of {extensions}: "
            "remove its folder, or pass extensions or allow_empty=True"
        )
    entries = [entry for own in images for _, _, entry in own]
    names = "//".join(
        "/".join([name, *[each[1] for each in own]]) for name, own in zip(classes, images, strict=True)
    )
    return Listing(
        classes,
        [shown(entry.path) for entry in entries] if is_url(root) else entries,
        np.repeat(np.arange(len(classes)), list(map(len, images))),
        object_array(entries),
        f"{zlib.crc32(os.fsencode(names)):08x}",
    )


class ImageFiles(Source):
    """Each image's label, and its path or `File` in place of its bytes."""

    kind = "image_folder"

    root: str
    listing: Listing

    def arguments(self) -> dict[str, Any]:
        listing = self.listing
        return {"classes": len(listing.classes), "images": len(listing.paths), "names": listing.digest}

    def properties(self) -> Properties:
        return Properties(len(self.listing.paths), indexable=True, seekable=True)

    def spec(self, of: SpecOf) -> Spec:
        return {"image": TensorSpec((), object), "label": TensorSpec((), np.int64)}

    def index(self, context: Context) -> Fetch:
        listing, label = self.listing, context.label(shown(self.root))
        context.run.labels[label] = FileNames.of(shown(self.root), listing.paths)

        def fetch(indices: Indices) -> Block:
            columns: list[Column] = [Objects(listing.entries[indices]), Dense(listing.labels[indices])]
            return Block(_FIELDS, columns, new_origins(label, indices, context.pass_key))

        return fetch


class ReadImages(MapNode):
    """Reads the files that `ImageFiles` names. As a map, it runs after any shuffle, and with the decoding."""

    kind = "read_images"
    releases_gil = True

    def spec(self, of: SpecOf) -> Spec:
        return {**of(self.input), "image": TensorSpec((), bytes)}

    def step(self, context: Context) -> BlockFunction:
        return _ReadEach(self.label)


def _contents(entry: str | File) -> bytes:
    with open_raw(entry) if isinstance(entry, File) else open(entry, "rb", buffering=0) as file:
        return file.readall()


@dataclass(frozen=True)
class _ReadEach:
    stage: str

    def __call__(self, block: Block) -> Block:
        def read(entry: str | File, label: np.int64) -> dict[str, Any]:
            return {"image": _contents(entry), "label": label}

        arguments = zip(*[column.rows() for column in block.columns], strict=True)
        rows = call_each(read, arguments, lambda row: row, self.stage)
        return Block.of_rows(rows, block.origins[: len(rows)])
