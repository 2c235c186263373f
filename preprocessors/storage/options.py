"""How a source is read, and how it is packed."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

from preprocessors.codecs import Decoding
from preprocessors.targets import Schema


@dataclass(frozen=True)
class SourceOptions:
    """How a source is opened, and how the cells of its rows are understood. `pack` and `Loader` describe the options.

    `read_as` is not one: it is the mode of a source whose images are all grey or all RGBA, and then its readers'
    default.
    """

    columns: Sequence[str] = ("image",)
    targets: Any = None
    mode: str | None = None
    exif: bool | None = None
    max_pixels: int = Decoding.max_pixels
    layout: str | None = None
    shapes: Mapping[str, Sequence[int | None]] = field(default_factory=dict)
    on_error: str = "raise"
    classes: Sequence[str] | None = None
    path_header: str | None = None
    label_header: str | None = None
    image_folder: str | os.PathLike[str] | None = None
    cache_dir: str | os.PathLike[str] | None = None
    cache_bytes: int = 16 << 30
    index_bytes: int = 1 << 30
    read_as: str | None = None
    decoding: Decoding = field(init=False, repr=False)

    def __post_init__(self) -> None:
        self._set("columns", (self.columns,) if isinstance(self.columns, str) else tuple(self.columns))
        self._set("targets", [self.targets] if isinstance(self.targets, str) else self.targets)
        self._set("read_as", self.read_as if self.mode in (None, self.read_as) else None)
        mode = self.read_as or Decoding.mode if self.mode is None else self.mode
        self._set("decoding", Decoding(mode, True if self.exif is None else self.exif, max_pixels=self.max_pixels))
        if self.layout not in (None, "HWC", "CHW"):
            raise ValueError(f"layout must be 'HWC' or 'CHW', not {self.layout!r}.")
        if self.on_error not in ("raise", "skip"):
            raise ValueError(f"on_error must be 'raise' or 'skip', not {self.on_error!r}.")

    @property
    def declared(self) -> Mapping[str, Any]:
        """The declarations in `targets`. None there says that a field stays as it is."""
        given = self.targets if isinstance(self.targets, Mapping) else {}
        return {name: each for name, each in given.items() if each is not None}

    def _set(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)


@dataclass(frozen=True)
class PackOptions(SourceOptions):
    """Those, and how the rows are written. `pack` describes them."""

    max_side: int | None = None
    quality: int | None = None
    raw: bool = False
    shard_bytes: int = 128 << 20

    @staticmethod
    def keywords() -> list[str]:
        """Those that users may pass, and that decide what is written of a given row."""
        reading = ["columns", "targets", "mode", "exif", "max_pixels", "layout", "shapes", "on_error"]
        return [*reading, "max_side", "quality", "raw", "shard_bytes"]

    def __post_init__(self) -> None:
        if self.read_as == "RGBA" and self.quality is not None:  # JPEG has no alpha.
            self._set("read_as", None)
        super().__post_init__()
        for name in Schema(self.declared, None).columns:
            if name in self.columns:
                raise ValueError(f"{name!r} is in both columns= and targets=. Leave it out of one.")
            if isinstance(self.declared.get(name), type):
                raise TypeError(
                    f"A dataset holds no code, so it cannot keep the class of the target {name!r}. "
                    "Pack it as a plain column, without max_side, and declare it when loading."
                )
        for name, most in (("max_side", 1 << 30), ("quality", 100), ("shard_bytes", 1 << 30)):
            value = getattr(self, name)
            if value is not None or name == "shard_bytes":
                if isinstance(value, bool) or not isinstance(value, Integral) or not 1 <= int(value) <= most:
                    raise ValueError(f"{name} must be a whole number from 1 to {most:,}, not {value!r}.")
                self._set(name, int(value))
        if not self.columns or len(set(self.columns)) != len(self.columns):
            raise ValueError(f"columns must name each image field once, not {list(self.columns)}.")
        if self.raw and self.quality is not None:
            raise ValueError("raw=True stores pixels and quality= stores JPEGs. Pass only one of them.")
        if self.mode == "RGBA" and self.quality is not None:
            raise ValueError("JPEG has no alpha channel. Leave out quality=, or use mode='RGB'.")
