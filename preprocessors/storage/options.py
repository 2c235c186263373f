"""How to read a source, and how to pack it."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral
from typing import Any

from preprocessors.codecs import Decoding
from preprocessors.storage.importers import COCO, CSV
from preprocessors.targets import Schema


@dataclass(frozen=True)
class SourceOptions:
    """The options that decide how a source is read.

    Args:
        classes: Class names, in the order of their numbers.
        path_header, label_header: The headers of a CSV manifest's files and labels, if not "path" and "label".
        image_folder: Where the relative paths in a CSV manifest or a COCO file start from.
    """

    classes: Sequence[str] | None = None
    path_header: str | None = None
    label_header: str | None = None
    image_folder: str | os.PathLike[str] | None = None

    def refuse_unused(self, source_format: str | None) -> None:
        for name, formats in (("path_header", [CSV]), ("label_header", [CSV]), ("image_folder", [CSV, COCO])):
            if getattr(self, name) is not None and source_format not in formats:
                raise ValueError(f"{name}= is for {' or '.join(formats)}, which this source is not. Leave it out.")


@dataclass(frozen=True)
class PackOptions:
    """The options of `pack` that decide what is written.

    Args:
        columns: The fields that hold images.
        targets: The fields that are boxes, masks, keypoints or further images, as for `Pipeline`. They belong to the
            first image. For COCO, the names of some will do: "boxes", "masks", "keypoints" or a semantic "mask".
        max_side: Shrink images whose longer side is above this, and their targets with them.
        quality: Store every image as a JPEG of this quality, 1 to 100.
        raw: Store pixels instead of files.
        mode, max_pixels: How files are decoded, where they have to be; see `Decoding`. By default the mode is that
            of a dataset's images, if they are all grey or all RGBA, and otherwise RGB.
        exif: Whether images are turned upright. None turns them too, but makes a bad row of a turned image whose
            targets may be in either frame.
        layout: "HWC" or "CHW", for image arrays whose shape does not tell.
        shapes: The shapes that array fields must have, with None for an axis that may vary.
        on_error: "raise", or "skip" to leave out rows that cannot be read.
        shard_bytes: A shard is closed once it holds this much.
        read_as: Not an option: that mode of the source's own, which is then the readers' default too.
    """

    columns: Sequence[str] = ("image",)
    targets: Mapping[str, Any] | Sequence[str] | None = None
    max_side: int | None = None
    quality: int | None = None
    raw: bool = False
    mode: str | None = None
    exif: bool | None = None
    max_pixels: int = Decoding.max_pixels
    layout: str | None = None
    shapes: Mapping[str, Sequence[int | None]] = field(default_factory=dict)
    on_error: str = "raise"
    shard_bytes: int = 128 << 20
    read_as: str | None = None
    decoding: Decoding = field(init=False, repr=False)

    @classmethod
    def keywords(cls) -> list[str]:
        """Those that users may pass."""
        return [option.name for option in fields(cls) if option.init and option.name != "read_as"]

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "PackOptions":
        """From the keywords given to `pack`."""
        known = cls.keywords()
        if unknown := [name for name in options if name not in known]:
            raise TypeError(f"pack has no option {unknown[0]!r}. Those for what is written are {', '.join(known)}.")
        return cls(**options)

    @property
    def declared(self) -> Mapping[str, Any]:
        """`targets`, once the source has had its say. None there says that a field stays as it is."""
        if self.targets is not None and not isinstance(self.targets, Mapping):
            raise ValueError(
                f"Only a COCO source knows what {list(self.targets)} are. "
                "For others, targets= is a dict by column, such as {'boxes': Boxes('XYXY')}."
            )
        return {name: each for name, each in (self.targets or {}).items() if each is not None}

    def _check_targets(self, targets: Mapping[str, Any]) -> None:
        for name in Schema(targets, None).columns:
            if name in self.columns:
                raise ValueError(f"{name!r} is in both columns= and targets=. Leave it out of one.")
            if isinstance(targets.get(name), type):
                raise TypeError(
                    f"A dataset holds no code, so it cannot keep the class of the target {name!r}. "
                    "Pack it as a plain column, without max_side, and declare it when loading."
                )

    def __post_init__(self) -> None:
        columns = (self.columns,) if isinstance(self.columns, str) else tuple(self.columns)
        object.__setattr__(self, "columns", columns)
        exif = True if self.exif is None else self.exif
        mode = self.read_as or Decoding.mode if self.mode is None else self.mode
        object.__setattr__(self, "decoding", Decoding(mode, exif, max_pixels=self.max_pixels))
        if isinstance(self.targets, str):
            object.__setattr__(self, "targets", [self.targets])
        if isinstance(self.targets, Mapping):
            self._check_targets(self.declared)
        for name, most in (("max_side", 1 << 30), ("quality", 100), ("shard_bytes", 1 << 30)):
            value = getattr(self, name)
            if value is not None or name == "shard_bytes":
                if isinstance(value, bool) or not isinstance(value, Integral) or not 1 <= int(value) <= most:
                    raise ValueError(f"{name} must be a whole number from 1 to {most:,}, not {value!r}.")
                object.__setattr__(self, name, int(value))
        if not columns or len(set(columns)) != len(columns):
            raise ValueError(f"columns must name each image field once, not {list(columns)}.")
        if self.raw and self.quality is not None:
            raise ValueError("raw=True stores pixels and quality= stores JPEGs. Pass only one of them.")
        if self.mode == "RGBA" and self.quality is not None:
            raise ValueError("JPEG has no alpha channel. Leave out quality=, or use mode='RGB'.")
        if self.layout not in (None, "HWC", "CHW"):
            raise ValueError(f"layout must be 'HWC' or 'CHW', not {self.layout!r}.")
        if self.on_error not in ("raise", "skip"):
            raise ValueError(f"on_error must be 'raise' or 'skip', not {self.on_error!r}.")
