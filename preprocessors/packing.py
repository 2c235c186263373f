"""`pack`, for local sources and Ray Datasets alike."""

import os
import sys
from typing import Any

from preprocessors import storage


def pack(source: Any, path: str | os.PathLike[str], **options: Any) -> dict[str, Any]:
    """Write a dataset as a packed one, and describe the result.

    The source is a folder, a CSV manifest, a COCO JSON file, a .beton file, a Ray Dataset or any indexable dataset.
    The options are those of `preprocessors.storage.pack`: `columns`, `max_side`, `quality`, `raw`,
    `classes`, `overwrite`, `on_error` and more.
    """
    ray_data = sys.modules.get("ray.data")  # whoever has a Dataset has imported it
    if ray_data is not None and isinstance(source, ray_data.Dataset):
        from preprocessors.ray_data.packed import pack_dataset

        return pack_dataset(source, path, **options)
    return storage.pack(source, path, **options)
