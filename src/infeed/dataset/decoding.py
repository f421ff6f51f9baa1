"""The methods of `Dataset` that parse records, and decode or transform images."""

from collections.abc import Mapping, Sequence
from typing import Any

from infeed.dataset import checks
from infeed.dataset.base import D, DatasetBase, validated
from infeed.dataset.image_checks import check_decoder, checked_key, checked_options
from infeed.formats.example.features import Feature
from infeed.formats.example.parser import ParseExample
from infeed.formats.example.sequence_parser import ParseSequenceExample
from infeed.formats.images.augment import Augmentation
from infeed.formats.images.geometry import Crop, Size
from infeed.formats.images.node import DecodeImage, TransformImage
from infeed.formats.images.options import ImageOptions
from infeed.ops.batch.batch import Batch
from infeed.options import AUTOTUNE
from infeed.plan.node import Node
from infeed.planner.traversal import run_of


class Decoding(DatasetBase[D]):
    def parse_example(
        self,
        features: Mapping[str, Feature],
        num_parallel_calls: int | None = AUTOTUNE,
        name: str | None = None,
    ) -> D:
        """Parse serialised Examples into dicts, on as many threads as there are cores.

        >>> records = Dataset.from_tensors(encode_example({"tokens": [1, 2]}))
        >>> list(records.parse_example({"tokens": VarLenFeature("int64")}))
        [{'tokens': array([1, 2])}]
        """
        if not (checked := checks.features("features", features)):
            raise ValueError("parse_example needs at least one feature")
        return self._then(
            ParseExample, features=checked, **checks.execution(num_parallel_calls, True, None), name=name
        )

    def parse_sequence_example(
        self,
        context_features: Mapping[str, Feature] | None = None,
        sequence_features: Mapping[str, Feature] | None = None,
        num_parallel_calls: int | None = AUTOTUNE,
        name: str | None = None,
    ) -> D:
        """Parse serialised SequenceExamples into pairs of dicts: `(context, sequences)`.

        A sequence feature describes one step. `FixedLenFeature` and `FixedLenSequenceFeature` give an array
        with the steps on axis 0; `VarLenFeature` gives an object array with a 1-D array for each step. A
        missing list has no steps, except that `FixedLenSequenceFeature` asks for `allow_missing=True`.

        >>> record = bytes.fromhex("12170a150a017812100a061a040a0201020a061a040a020304")
        >>> steps = {"x": FixedLenFeature((2,), "int64")}
        >>> [lists["x"].tolist() for _, lists in Dataset.from_tensors(record).parse_sequence_example({}, steps)]
        [[[1, 2], [3, 4]]]
        """
        context = checks.features("context_features", {} if context_features is None else context_features)
        lists = checks.features("sequence_features", {} if sequence_features is None else sequence_features)
        if not context and not lists:
            raise ValueError("parse_sequence_example needs at least one feature")
        execution = checks.execution(num_parallel_calls, True, None)
        return self._then(ParseSequenceExample, features=context, lists=lists, **execution, name=name)

    def decode_image(
        self,
        key: Any = None,
        *,
        size: int | Size | None = None,
        short_side: int | None = None,
        crop: Crop | None = None,
        flip: bool = False,
        augment: Sequence[Augmentation] = (),
        normalize: tuple[Any, Any] | None = None,
        dtype: Any = None,
        channels_first: bool = False,
        interpolation: str | Mapping[Any, str] = "bilinear",
        mode: str | Mapping[Any, str] = "RGB",
        seed: int | None = None,
        decoder: str = "cpu",
        num_parallel_calls: int | None = AUTOTUNE,
        executor: str | None = None,
        name: str | None = None,
    ) -> D:
        """Decode an image file's bytes to upright pixels, and transform them, on a thread for each core.

        `key` names the field: a dict's key, a tuple's index, or a tuple of them for a nested field. None means
        the element itself. Several fields, such as `("image", "mask")`, get one crop and flip.

        The `crop` is resized to `size`, which is one side or (height, width). `short_side` resizes and keeps
        the aspect ratio. `flip` mirrors half of the images, and `augment` lists objects from `infeed.image`.
        `normalize=(mean, std)` gives `(pixel / 255 - mean) / std` as `dtype`: float32, float16 or bfloat16.
        The result is (height, width, channels), unless `channels_first`.

        `interpolation` is "nearest", "bilinear", "bicubic" or "lanczos". `mode` is "RGB", "L" or "unchanged".
        Both may be dicts by field. A field that a dict gives "nearest" holds labels, which keep their values.
        With `decoder="nvjpeg"`, images stay encoded until `infeed.image.on_device` gets their batch.

        >>> import io, PIL.Image
        >>> PIL.Image.new("RGB", (64, 48), "red").save(file := io.BytesIO(), "PNG")
        >>> rows = Dataset.from_tensors({"image": file.getvalue(), "label": 3})
        >>> [row["image"].shape for row in rows.decode_image("image", size=32, crop=RandomResizedCrop())]
        [(32, 32, 3)]
        """
        options = checked_options(
            size, short_side, crop, flip, interpolation, mode, augment, normalize, dtype, channels_first
        )
        check_decoder(decoder, options)
        how = checks.execution(num_parallel_calls, True, executor)
        return self._then_images(DecodeImage, key, options, seed, decoder=decoder, **how, name=name)

    def transform_image(
        self,
        key: Any = None,
        *,
        size: int | Size | None = None,
        short_side: int | None = None,
        crop: Crop | None = None,
        flip: bool = False,
        augment: Sequence[Augmentation] = (),
        normalize: tuple[Any, Any] | None = None,
        dtype: Any = None,
        channels_first: bool = False,
        interpolation: str | Mapping[Any, str] = "bilinear",
        mode: str | Mapping[Any, str] | None = None,
        seed: int | None = None,
        num_parallel_calls: int | None = AUTOTUNE,
        executor: str | None = None,
        name: str | None = None,
    ) -> D:
        """Crop, resize, flip, augment and normalise decoded images, as `decode_image` does with files.

        An image is a PIL image, or an array or CPU tensor: (height, width), (height, width, channels), or
        torchvision's (channels, height, width). Without a `mode`, arrays keep their channels, and PIL images
        become RGB.

        >>> import numpy as np
        >>> rows = Dataset.from_tensor_slices(np.zeros((4, 32, 32, 3), np.uint8))
        >>> rows = rows.transform_image(size=32, crop=RandomCrop(4), normalize=(0.5, 0.2), channels_first=True)
        >>> rows.element_spec
        TensorSpec(shape=(3, 32, 32), dtype=float32)
        """
        options = checked_options(
            size, short_side, crop, flip, interpolation, mode, augment, normalize, dtype, channels_first
        )
        how = checks.execution(num_parallel_calls, True, executor)
        # A batch of grey images would pass for one image with many channels.
        last, _ = run_of(self.plan, lambda each: each.is_passthrough)
        if isinstance(last, Batch) and last.user_function is None:
            raise ValueError("transform_image takes one image a row, not a batch: transform before you batch")
        return self._then_images(TransformImage, key, options, seed, **how, name=name)

    def _then_images(self, node: type[Node], key: Any, options: ImageOptions, seed: Any, **more: Any) -> D:
        is_random, checked_seed = options.draws > 0, checks.seed(seed)
        path, own_seed = checked_key(key, options), checked_seed if is_random else None
        # Where the fields are known, this refuses a wrong key.
        return validated(self._then(node, path=path, options=options, seed=own_seed, random=is_random, **more))
