"""A source with the options for reading it, as the commands use it."""

import itertools
import logging
import re
from dataclasses import dataclass
from typing import Any

from preprocessors import files, storage
from preprocessors.cli import output
from preprocessors.errors import SKIP_HINT, BadImage, BadRowError
from preprocessors.loader.loader import Loader
from preprocessors.loader.streams.base import ChunkStream, open_stream
from preprocessors.processing import stored_targets
from preprocessors.sources import Source, SourceOptions, Stream, open_source
from preprocessors.sources.opening import format_of
from preprocessors.sources.packed import PackedSource

_BATCH = 16
_TALLY = re.compile(r"^Skipped \(.*?\)\. ")


@dataclass(frozen=True)
class Data:
    source: Any
    options: dict[str, Any]  # keywords that `Loader` and `pack` share
    filesystem: Any = None

    @property
    def image_column(self) -> str:
        """For the commands that show or time one image of a row."""
        first, *others = self.options.get("columns", SourceOptions.columns)
        if others:
            raise ValueError(f"Give one --column, and declare --target '{others[0]}=ExtraImage(colour=True)'.")
        return first

    def loader(self, transform: Any = None, **options: Any) -> Loader:
        return Loader(self.source, transform, filesystem=self.filesystem, **self.options | options)

    def open(self) -> Source | Stream | ChunkStream:
        reading = SourceOptions(**self.options)
        return open_stream(self.source, reading) or open_source(self.source, reading, self.filesystem)

    def numbered(self, count: int) -> tuple["Data", Source]:
        """Data that has its rows by number, and that opened. A stream's first `count` rows stand for it."""
        if isinstance(opened := self.open(), Source):
            if not len(opened):
                raise ValueError("The source has no rows. Name one that has.")
            return self, opened
        if isinstance(opened, Stream):
            rows, own = (row for _, row in opened.one_pass()), opened.targets
        else:
            rows, own = self.source.iter_rows(), self.loader(batch_size=1).targets
        first = []
        for number, row in enumerate(itertools.islice(rows, count)):
            if not isinstance(row, BadImage):
                first.append(row)
            elif self.options.get("on_error") != "skip":
                raise BadRowError(f"Row {number}: {row} {SKIP_HINT}")
        given = self.options.get("targets")
        targets = given if isinstance(given, dict) else stored_targets.chosen(given, own) or None
        return Data(first, self.options | {"targets": targets, "classes": opened.classes}).numbered(count)

    def pack_path(self) -> str | None:
        """None if the source is no packed dataset. It is not opened, since it may be damaged."""
        if not isinstance(self.source, str):
            return None
        return path if format_of(path := files.mount(self.source, self.filesystem)) is PackedSource else None

    def describe(self) -> dict[str, Any]:
        if path := self.pack_path():
            return storage.describe(path)
        data, opened = self.numbered(_BATCH)
        targets = data.loader(batch_size=1).targets
        return {
            "format": opened.description if data is self else "a stream",
            "rows": len(opened) if data is self else None,
            "classes": opened.classes,
            "columns": {name: {"role": _role(name, opened, targets)} for name in opened.column_names},
            "targets": {name: repr(declared) for name, declared in targets.items()},
        }

    def verify(self) -> tuple[int, list[str]]:
        """The rows, and a message for each bad one. Where there are no checksums, every image is decoded."""
        if path := self.pack_path():
            return storage.describe(path)["rows"], storage.verify(path, progress=output.is_watched())
        loader = self.loader(batch_size=_BATCH, on_error="skip")
        with output.working("Decoding every row"), output.collecting(logging.getLogger("tvprep")) as messages:
            rows = sum(len(batch["row_id"]) for batch in loader)
        return rows + loader.skipped, [_TALLY.sub("", each) for each in messages] if loader.skipped else []


def _role(name: str, opened: Source, targets: dict[str, Any]) -> str:
    return "target" if name in targets else "image" if name in opened.image_columns else "value"
