"""See through torch's `Subset` and `ConcatDataset`, to the datasets that have the rows."""

import bisect
from typing import Any

from torch.utils.data import ConcatDataset, Subset


def parts_of(dataset: Any) -> list[Any]:
    if type(dataset) is Subset:
        return parts_of(dataset.dataset)
    if type(dataset) is ConcatDataset:
        return [part for member in dataset.datasets for part in parts_of(member)]
    return [dataset]


def locate(dataset: Any, number: int) -> tuple[Any, int]:
    """The part that has this row, and the row's number there."""
    if type(dataset) is Subset:
        return locate(dataset.dataset, int(dataset.indices[number]))
    if type(dataset) is ConcatDataset:
        number += len(dataset) if number < 0 else 0
        member = bisect.bisect_right(dataset.cumulative_sizes, number)
        return locate(dataset.datasets[member], number - (dataset.cumulative_sizes[member - 1] if member else 0))
    return dataset, number
