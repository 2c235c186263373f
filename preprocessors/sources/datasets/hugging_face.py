"""A Hugging Face Dataset's rows and class names. Its library is never imported."""

import dataclasses
import io
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from PIL import ExifTags, Image


def is_dataset(dataset: Any) -> bool:
    return isinstance(getattr(dataset, "features", None), Mapping) and hasattr(dataset, "cast_column")


def class_names(dataset: Any) -> list[str] | None:
    feature = dataset.features.get("label") or dataset.features.get("labels")
    names = getattr(getattr(feature, "feature", feature), "names", None)  # A list of labels has an inner feature.
    return list(names) if names else None


def items(dataset: Any, columns: Sequence[str]) -> Callable[[int], Any]:
    """As the Dataset's own, but with JPEGs opened and not yet decoded, which takes most of the time."""
    if dataset.format["type"] in ("arrow", "pandas", "polars"):  # whose items are tables, not rows
        dataset = dataset.with_format(None, dataset.format["columns"])
    encoded, names = dataset, []
    for name in columns if dataset.format["type"] is None else ():
        feature = dataset.features.get(name)
        if getattr(feature, "decode", False) and getattr(feature, "mode", None) is None:
            encoded = encoded.cast_column(name, dataclasses.replace(feature, decode=False))
            names.append(name)

    def item(i: int) -> Any:
        row = encoded[i]
        images = {name: _upright_jpeg(row[name]) for name in names}
        return row | images if all(images.values()) else dataset[i]

    return item


def _upright_jpeg(cell: Mapping[str, Any] | None) -> Image.Image | None:
    if cell is None or not (cell["bytes"] or os.path.isfile(cell["path"] or "")):
        return None
    image = Image.open(io.BytesIO(cell["bytes"]) if cell["bytes"] else cell["path"])
    return image if image.format == "JPEG" and image.getexif().get(ExifTags.Base.Orientation, 1) == 1 else None
