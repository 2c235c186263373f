import numpy as np
import pyarrow as pa
import pytest
import ray

from tensor_extension import to_arrow
from tests.pictures import noise

RAY = tuple(map(int, ray.__version__.split(".")[:2]))
needs_nulls = pytest.mark.skipif(RAY < (2, 61), reason="Ray cannot convert a tensor column with null rows")


def column(dataset, name="image", by="row_id"):
    return [row[name] for row in sorted(dataset.take_all(), key=lambda row: row[by])]


def copies(blocks=8, rows=4):
    """One image over and over, with no row ids."""
    images = to_arrow(np.stack([noise(40, 56)] * rows))
    return ray.data.from_arrow([pa.table({"image": images, "n": np.arange(rows) + i * rows}) for i in range(blocks)])
