"""A pack of grey or RGBA images is read with its own channels, through any operation on its Dataset."""

from ray.data import Dataset

from preprocessors.ray_data import internals

MODE_KEY = "tvprep.read_as"  # in the context, which a materialised Dataset keeps


def packed_mode(dataset: Dataset) -> str | None:
    """None unless all that it reads has the same."""
    mode = dataset.context.get_config(MODE_KEY)
    return mode if all(getattr(source, "read_as", None) == mode for source in internals.datasources(dataset)) else None
