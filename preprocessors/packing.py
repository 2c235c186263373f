"""`pack`: any source to a packed dataset, on this machine or by Ray's tasks."""

import os
import sys
from collections.abc import Sequence
from typing import Any

from preprocessors import files
from preprocessors.sources import Source, open_source
from preprocessors.sources.opening import refuse_unused
from preprocessors.storage import describe
from preprocessors.storage.machine import usable_cores
from preprocessors.storage.options import PackOptions
from preprocessors.storage.progress import progress_bar
from preprocessors.storage.writing.destination import claim, commit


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
        source: A folder of images, a CSV manifest, a COCO JSON file, an FFCV .beton file, a packed dataset, a Ray
            Dataset, or any indexable or iterable dataset of dicts or (image, label) pairs. Images are paths, encoded
            bytes, PIL images, arrays or tensors.
        path: A new or empty folder, or the URI of one.
        classes, path_header, label_header, image_folder: How the source is read; see `SourceOptions`.
        overwrite: Replace a dataset that is already there.
        threads: By default, one for each core that this process may use, or one for each of Ray's tasks.
        progress: Show a progress bar.
        filesystem: One of pyarrow's or fsspec's, which holds `source`, `path` and `image_folder`.
        **options: `columns`, `max_side`, `quality`, `raw`, `on_error` and the rest of `PackOptions`.
    """
    if unknown := [name for name in options if name not in PackOptions.keywords()]:
        known = ", ".join(PackOptions.keywords())
        raise TypeError(f"pack has no option {unknown[0]!r}. Those for what is written are {known}.")
    if threads is not None and threads < 1:
        raise ValueError(f"threads must be at least 1, not {threads}.")
    path = files.mount(path, filesystem)
    packing = PackOptions(
        classes=classes, path_header=path_header, label_header=label_header, image_folder=image_folder, **options
    )
    ray_data = sys.modules.get("ray.data")  # whoever has a Dataset has imported it
    if ray_data is not None and isinstance(source, ray_data.Dataset):
        from preprocessors.ray_data.sink import pack_dataset

        refuse_unused(packing)
        pack_dataset(source, path, packing, overwrite, threads, progress)
        return describe(path)

    opened = open_source(source, packing, filesystem)
    count = len(opened) if isinstance(opened, Source) else None
    with claim(path, overwrite) as directory, progress_bar("Packing", count, progress) as advance:
        part = opened.write(directory, threads=threads or usable_cores(), advance=advance)
        commit(directory, [part], part.options)
    return describe(path)
