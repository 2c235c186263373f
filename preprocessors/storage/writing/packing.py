"""Pack a folder, a file or an indexable dataset on this machine."""

import os
from collections.abc import Sequence
from typing import Any

from preprocessors import files
from preprocessors.storage.machine import usable_cores
from preprocessors.storage.options import PackOptions, SourceOptions
from preprocessors.storage.progress import progress_bar
from preprocessors.storage.reading.inspection import describe
from preprocessors.storage.writing.destination import claim, commit
from preprocessors.storage.writing.inputs import to_input
from preprocessors.storage.writing.writer import write_part


def pack(
    source: Any,
    path: str | os.PathLike[str],
    *,
    classes: Sequence[str] | None = None,
    path_header: str | None = None,
    label_header: str | None = None,
    image_folder: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    threads: int | None = None,
    progress: bool = True,
    filesystem: files.FileSystem = None,
    **options: Any,
) -> dict[str, Any]:
    """Write `source` to `path` as a packed dataset, and return `describe(path)`.

    Nothing at `path` changes for readers until the dataset is complete. After an interruption,
    the same call carries on from the last finished shard.

    Args:
        source: A folder of images, a CSV manifest, a COCO JSON file, an FFCV .beton file, or anything with
            `__len__` and `__getitem__` that gives dicts or (image, label) pairs. Images are paths, encoded bytes,
            PIL images, arrays or tensors.
        path: A new or empty folder, or the URI of one.
        classes, path_header, label_header, image_folder: How the source is read; see `SourceOptions`.
        overwrite: Replace a dataset that is already there.
        threads: By default, one for each core that this process may use.
        progress: Show a progress bar.
        filesystem: One of pyarrow's or fsspec's, which holds `source`, `path` and `image_folder`.
        **options: `columns`, `max_side`, `quality`, `raw`, `on_error` and the rest of `PackOptions`.
    """
    chosen = PackOptions.of(options)
    source = files.mount(source, filesystem) if isinstance(source, str | os.PathLike) else source
    path, image_folder = files.mount(path, filesystem), image_folder and files.mount(image_folder, filesystem)
    if threads is None:
        threads = usable_cores()
    if threads < 1:
        raise ValueError(f"threads must be at least 1, not {threads}.")
    rows, chosen = to_input(source, SourceOptions(classes, path_header, label_header, image_folder), chosen)
    with claim(path, overwrite) as directory, progress_bar("Packing", rows.count, progress) as advance:
        commit(directory, [write_part(rows, directory, chosen, threads=threads, advance=advance)], chosen)
    return describe(path)
