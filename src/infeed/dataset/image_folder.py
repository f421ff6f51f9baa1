"""The dataset of a folder of images."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from infeed.dataset.dataset import Dataset, derived
from infeed.formats.images.folder import EXTENSIONS, ImageFiles, ReadImages, listing_of
from infeed.io.paths import PathLike, is_url
from infeed.options import AUTOTUNE
from infeed.plan.storage import checked_storage

# Remote reads mostly wait, so there are more of them than cores.
_REMOTE_READS = 32


class ImageFolderDataset(Dataset):
    """The images in a folder with a subfolder for each class: `{"image": bytes, "label": int64}`.

    The files, their order and their labels are those of torchvision's `ImageFolder`. `classes` has the names of
    the labels, and `samples` has each row's path and label. A class without images is an error, unless
    `allow_empty` is set.
    """

    def __init__(
        self,
        root: PathLike,
        *,
        extensions: str | Iterable[str] | None = None,
        allow_empty: bool = False,
        storage_options: Mapping[str, Any] | None = None,
        name: str | None = None,
    ) -> None:
        root, given = (
            os.fsdecode(root),
            [extensions] if isinstance(extensions, str) else extensions or EXTENSIONS,
        )
        self._listing = listing_of(
            root, tuple(map(str.lower, given)), allow_empty, checked_storage(storage_options)
        )
        self.classes = list(self._listing.classes)
        self.class_to_idx = {name: label for label, name in enumerate(self.classes)}
        files = derived(ImageFiles(root=root, listing=self._listing, name=name))
        parallelism = _REMOTE_READS if is_url(root) else AUTOTUNE
        super().__init__(
            files._then(ReadImages, parallelism=parallelism, deterministic=True, name=name).pipeline
        )

    @property
    def samples(self) -> list[tuple[str, int]]:
        return list(zip(self._listing.paths, self._listing.labels.tolist(), strict=True))
