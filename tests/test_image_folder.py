import os
import shutil

import fsspec
import numpy as np
import pytest
from helpers import assert_resumes_everywhere, message, outcomes, plain
from pictures import encoded, import_torchvision, photo

import infeed
from infeed import DataLossError, ImageFolderDataset, TensorSpec

NAMES = [
    "b/10.jpg",
    "b/9.JPEG",
    "b/a/1.png",
    "b/a-1/0.png",
    "b/a/z/2.bmp",
    "b/z.webp",
    "B [1]/é.png",
    "a/0.tif",
]


@pytest.fixture
def root(tmp_path):
    for seed, name in enumerate([*NAMES, "b/notes.txt", "loose.jpg"]):
        (tmp_path / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "photos" / name).write_bytes(encoded(photo(9, 12, seed)))
    return tmp_path / "photos"


def test_the_rows_are_torchvisions(root):
    (root / "linked").symlink_to(root / "b" / "a")
    theirs, rows = import_torchvision().datasets.ImageFolder(root), ImageFolderDataset(root)
    assert (rows.classes, rows.class_to_idx, rows.samples) == (
        theirs.classes,
        theirs.class_to_idx,
        theirs.samples,
    )
    expected = [
        {"image": (root / path).read_bytes(), "label": np.int64(label)} for path, label in theirs.samples
    ]
    assert plain(list(rows)) == plain(expected) and plain(rows[-2]) == plain(expected[-2])
    assert rows.element_spec == {"image": TensorSpec((), bytes), "label": TensorSpec((), "int64")}
    for row, (image, _) in zip(rows.decode_image("image"), theirs, strict=True):
        assert np.array_equal(row["image"], image)


def test_a_url_gives_the_same_rows(root):
    url = f"memory://{root.parent.name}/photos"
    fsspec.filesystem("memory").put(str(root), url, recursive=True)
    try:
        for each in (url, f"{url}/", f"file://{root}"):
            assert ImageFolderDataset(each).classes == ["B [1]", "a", "b"]
            assert plain(list(ImageFolderDataset(each))) == plain(list(ImageFolderDataset(root)))
    finally:
        fsspec.filesystem("memory").rm(url, recursive=True)


def test_a_shuffled_folder_resumes_and_is_shared_between_workers(root):
    assert_resumes_everywhere(
        lambda: ImageFolderDataset(root).shuffle().decode_image("image", flip=True).batch(3)
    )
    batches = ImageFolderDataset(root).shuffle(seed=0).batch(4)
    loaders = [infeed.distribute(batches, num_workers=2, worker_index=index) for index in range(2)]
    files = [file for loader in loaders for step in loader for file in step.batch["image"][step.mask]]
    assert sorted(files) == sorted((root / name).read_bytes() for name in NAMES)


def test_a_state_holds_in_another_place_but_not_for_other_files(root):
    state = iter(ImageFolderDataset(root)).state_dict()
    moved = shutil.move(root, root.with_name("moved"))
    iter(ImageFolderDataset(moved)).load_state_dict(state)
    os.rename(moved / "a/0.tif", moved / "a/1.tif")
    with pytest.raises(ValueError, match="image_folder"):
        iter(ImageFolderDataset(moved)).load_state_dict(state)


def test_a_disk_cache_notices_a_changed_image(root, tmp_path):
    def first():
        return next(iter(list(ImageFolderDataset(root).cache(tmp_path / "cache"))))["image"]

    assert first() == (root / "B [1]/é.png").read_bytes()
    (root / "B [1]/é.png").write_bytes(b"other")
    assert first() == b"other"


def test_errors_name_the_file(root):
    (root / "b/10.jpg").write_bytes(encoded(photo())[:-99])
    rows = ImageFolderDataset(root).decode_image("image", size=4)
    with pytest.raises(DataLossError) as caught:
        list(rows.shuffle(seed=0))
    assert str(root / "b/10.jpg") in message(caught.value)
    (root / "a/0.tif").unlink()
    found = outcomes(iter(rows))
    assert found[1:3] == [FileNotFoundError, DataLossError] and len(found) == len(NAMES)


def test_empty_and_large_files_are_read_whole(root):
    for name, size in zip(NAMES, [0, 700_000, 3_000_000, 0, 1 << 20, 700_000, 1, 0], strict=True):
        (root / name).write_bytes(np.random.default_rng(size).bytes(size))
    rows = ImageFolderDataset(root)
    assert [row["image"] for row in rows] == [(root / path).read_bytes() for path, _ in rows.samples]


def test_missing_classes_and_images(root):
    with pytest.raises(FileNotFoundError, match="a folder for each class"):
        ImageFolderDataset(root / "a")
    with pytest.raises(FileNotFoundError, match=r"class 'B \[1\]'.*allow_empty"):
        ImageFolderDataset(root, extensions=".jpg")
    assert [row["label"] for row in ImageFolderDataset(root, extensions=".JPG", allow_empty=True)] == [2]
    assert list(ImageFolderDataset(root, extensions=".gif", allow_empty=True).shuffle()) == []
