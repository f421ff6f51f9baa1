"""What a `features.json` of TensorFlow Datasets says about how each field is stored."""

import json
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from infeed.block.spec import Shape, TensorSpec, dtype_of, shape_of
from infeed.block.structure import map_leaves
from infeed.errors import import_extra

DEEPEST_NESTING = 64
# Older files name only the Python class; newer ones also have one of these kinds as a key.
_KINDS = {
    "FeaturesDict": "featuresDict",
    "Tensor": "tensor",
    "Scalar": "tensor",
    "Audio": "audio",
    "ClassLabel": "classLabel",
    "BBoxFeature": "boundingBox",
    "Text": "text",
    "Image": "image",
    "LabeledImage": "image",
    "Video": "video",
    "Sequence": "sequence",
    "Dataset": "sequence",
    "Translation": "translation",
    "TranslationVariableLanguages": "translation",
}


@dataclass(frozen=True)
class Field:
    """A leaf: tensors of `shape`, inside one sequence for each of `lengths`."""

    key: str
    dtype: Any
    shape: Shape = ()
    lengths: Shape = ()
    # "bytes" or "zlib", if each tensor is stored as one bytes value.
    encoding: str | None = None
    optional: bool = False

    @property
    def stored_dtype(self) -> Any:
        if self.dtype is bytes or self.encoding:
            return bytes
        return np.dtype(np.int64 if self.dtype.kind in "biu" else np.float32)

    @property
    def is_ragged(self) -> bool:
        """Whether the items of the outer sequence may differ in shape."""
        return len(self.lengths) > 1 or bool(self.lengths and self.encoding and None in self.shape)

    @property
    def spec(self) -> TensorSpec:
        if self.is_ragged:
            return TensorSpec(self.lengths[:1], object)
        return TensorSpec((*self.lengths, *self.shape), self.dtype)


def _described(feature: dict[str, Any]) -> tuple[str, str | None, Any]:
    """The class's name, the kind, and the settings."""
    name = feature.get("pythonClassName", feature.get("type", "")).rpartition(".")[2]
    if "type" in feature or "jsonFeature" in feature:
        content = feature["content"] if "type" in feature else feature["jsonFeature"]["json"]
        content = json.loads(content) if isinstance(content, str) else content
        bare = name == "FeaturesDict" and "proto_cls" not in feature
        return name, _KINDS.get(name), {"features": content} if bare else content
    kind = next((kind for kind in _KINDS.values() if kind in feature), None)
    return name, kind, feature.get(kind or "")


def _shape(stated: Any) -> Shape:
    sizes = stated.get("dimensions", ()) if isinstance(stated, dict) else stated
    return shape_of([None if size is None else int(size) for size in sizes])


def _tensor(key: str, content: dict[str, Any]) -> Field:
    name = content["dtype"]
    dtype = np.dtype(import_extra("ml_dtypes", "torch").bfloat16) if name == "bfloat16" else dtype_of(name)
    encoding = (content.get("encoding") or "none").lower()
    if encoding not in ("none", "bytes", "zlib"):
        raise ValueError(f"feature {key!r} has the unknown encoding {encoding!r}")
    dtype, shape = dtype if isinstance(dtype, np.dtype) else bytes, _shape(content.get("shape", ()))
    encoding = None if encoding == "none" else encoding
    return Field(key, dtype, shape, encoding=encoding, optional=bool(content.get("optional")))


def _in_sequence(fields: Any, length: int | None) -> Any:
    return map_leaves(lambda field: replace(field, lengths=(length, *field.lengths)), fields)


def fields_of(feature: dict[str, Any], key: str = "", depth: int = 0) -> Any:
    """Return dicts of `Field`, nested as the rows are."""
    if depth > DEEPEST_NESTING:
        raise ValueError(f"the features nest more than {DEEPEST_NESTING} deep")
    name, kind, content = _described(feature)
    prefix = key and f"{key}/"
    match kind:
        case "featuresDict":
            children = content.get("features", {}).items()
            return {part: fields_of(child, prefix + part, depth + 1) for part, child in children}
        case "sequence":
            (length,) = _shape([content.get("length", 0)])
            return _in_sequence(fields_of(content["feature"], key, depth + 1), length)
        case "translation" if name.endswith("VariableLanguages") or content.get("variableLanguagesPerExample"):
            return {part: Field(prefix + part, bytes, lengths=(None,)) for part in ("language", "translation")}
        case "translation":
            return {language: Field(prefix + language, bytes) for language in content["languages"]}
        case "text" if content.get("use_encoder"):
            return Field(key, np.dtype(np.int64), (None,))
        case "text":
            # The file does not say whether a text is optional.
            return Field(key, bytes, optional=True)
        case "image":
            return Field(key, bytes)
        case "video":
            return Field(key, bytes, lengths=_shape(content.get("shape", ()))[:1] or (None,))
        case "audio" if content.get("lazyDecode") or content.get("lazy_decode"):
            return Field(key, bytes)
        case "audio" | "tensor":
            return _tensor(key, content)
        case "classLabel":
            return Field(key, np.dtype(np.int64))
        case "boundingBox":
            return Field(key, np.dtype(np.float32), (4,))
    raise ValueError(
        f"feature {key!r} is a {name!r}, whose layout only its own code knows: "
        "read the files with TFRecordDataset and parse_example"
    )
