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
    """Write `source` to `path` as a packed dataset.

    Args:
        classes: Class names, in the order of their numbers.
        path_header, label_header: A CSV manifest's columns, if not "path" and "label".
        image_folder: Where relative paths in a manifest, a table or a COCO file start from.
        overwrite: Replace a dataset that is there.
        threads: By default, one for each core.
        progress: Show a progress bar.
        columns: The image columns.
        targets: The declarations to store. For COCO, a list of "boxes", "masks", "keypoints" or a semantic "mask" will
            do.
        shapes: Required shapes of array columns, with None for an axis that may vary.
        max_side: Shrink larger images, and their targets with them.
        quality: Store JPEGs of this quality. Without it or `raw`, shrunk and decoded images become PNG.
        raw: Store uint8 pixels.
        shard_bytes: The size of a shard.
        filesystem, mode, exif, max_pixels, layout, on_error: As for `Pipeline`.

    Notes:
        It returns `describe(path)`. Nothing at `path` changes for readers until the dataset is complete, so with
        `overwrite` there must be room for both. After an interruption, the same call keeps each finished shard whose
        options and source rows are unchanged. The same data and options give the same bytes on any number of threads. A
        second writer is refused on a local path, and takes over in an object store.

        Every file is indexed or decoded, so a cut-off one is found now. A source's own "row_id" is stored as
        "source_row_id". A dataset of grey or RGBA images keeps its channels, unless `mode` is given. Images that no
        picture file holds, such as floats or clips, are stored as arrays.

        Targets belong to the first image column, and are stored in the upright frame. Without `targets`, the tv_tensors
        in a dataset's first row declare themselves, and a one-band PIL image of the image's size is a mask. Under
        `max_side`, a linked column called "area" is scaled too.

        `filesystem` holds `source`, `path` and `image_folder`; write a local one of them as a file:// URI.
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
