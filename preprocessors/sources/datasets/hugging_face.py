"""A Hugging Face Dataset's rows and class names. Its library is never imported, and decodes no image."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import ExifTags, Image, ImageOps

from preprocessors import files
from preprocessors.codecs import jpeg, png
from preprocessors.sources.base import SourceOptions

_TABLES = ("arrow", "pandas", "polars")  # formats whose items are no rows
_RGB_PNG = b"\x08\x02"  # the bits and the colour type, at byte 24


def is_dataset(dataset: Any) -> bool:
    return isinstance(getattr(dataset, "features", None), Mapping) and hasattr(dataset, "cast_column")


def class_names(dataset: Any) -> list[str] | None:
    feature = dataset.features.get("label") or dataset.features.get("labels")
    names = getattr(getattr(feature, "feature", feature), "names", None)  # A list of labels has an inner feature.
    return list(names) if names else None


class HuggingFaceItems:
    """As the Dataset's `__getitems__`, in the format that it has now, but with its images still encoded."""

    def __init__(self, dataset: Any, options: SourceOptions, with_images: bool) -> None:
        self._dataset, self._options, self._with_images = dataset, options, with_images
        self._images = {
            name: feature
            for name, feature in dataset.features.items()
            if getattr(feature, "_type", None) == "Image" and feature.decode
        }
        self._stored = dataset.with_format("arrow", list(self._images))
        self._formatted: tuple[Any, Any] = None, None  # the other columns, with the format that they were given

    def __call__(self, numbers: Sequence[int]) -> list[dict[str, Any]]:
        format = self._dataset.format
        chosen, transform = format["columns"], format["format_kwargs"].get("transform")
        names = self._dataset.column_names if format["output_all_columns"] else chosen
        batch = self._others(format)[numbers] if any(name not in self._images for name in names) else {}
        images = [name for name in self._images if name in names]
        stored = self._stored[numbers] if images else {}
        for name in images:
            # A function expects PIL images, and a mask is known by its having the size of the image.
            opens = bool(transform) or images != [name] or name not in self._options.columns
            wanted = self._with_images or transform
            batch[name] = [self._image(name, cell, opens) if wanted else None for cell in stored[name]]
        batch = {name: batch[name] for name in self._dataset.column_names if name in names}
        if transform:
            passed = {name: values for name, values in batch.items() if name not in chosen}
            batch = {**transform({name: values for name, values in batch.items() if name in chosen}), **passed}
        return [dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True)]

    def _others(self, format: Mapping[str, Any]) -> Any:
        if self._formatted[0] != format:
            others = self._dataset.with_format(None).remove_columns(list(self._images))
            if format["type"] not in (None, "custom", *_TABLES):
                chosen = [name for name in format["columns"] if name not in self._images]
                others.set_format(format["type"], chosen, format["output_all_columns"], **format["format_kwargs"])
            self._formatted = format, others
        return self._formatted[1]

    def _image(self, name: str, cell: pa.StructScalar, opens: bool) -> Any:
        """Bytes where they are plainly RGB. Other files have a mode of their own, which only a PIL image can say."""
        if not cell.is_valid:
            return None
        feature, data = self._images[name], cell["bytes"].as_py()
        if data is None:
            if (path := cell["path"].as_py()) is None:
                return None
            if "::" in path or path.startswith("hf://"):  # in an archive or on the hub, which only its library opens
                return feature.decode_example(cell.as_py())
            data = files.read_file(path)
        if not opens and feature.mode in (None, "RGB") and _is_rgb(data):
            return data
        image: Image.Image = Image.open(io.BytesIO(data))
        # Of a PNG, `getexif` would load the pixels in search of a late chunk.
        if self._options.decoding.exif and Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1) != 1:
            image = ImageOps.exif_transpose(image)
        return image if feature.mode in (None, image.mode) else image.convert(feature.mode)


def _is_rgb(data: bytes) -> bool:
    if data.startswith(png.SIGNATURE):
        return data.startswith(_RGB_PNG, 24)
    return jpeg.parse_header(np.frombuffer(data, np.uint8))[3] == 3
