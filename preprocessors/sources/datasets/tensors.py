"""torch's own `TensorDataset`, whose rows can be taken a batch at a time."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset


def plain_tensors(dataset: Any) -> tuple[torch.Tensor, ...] | None:
    """Those of a `TensorDataset`, perhaps in subsets, if indexing them does nothing but copy."""
    if type(dataset) is Subset:
        return plain_tensors(dataset.dataset)
    tensors = tuple(dataset.tensors) if type(dataset) is TensorDataset else ()
    are_plain = (
        type(each) is torch.Tensor and each.is_cpu and each.layout is torch.strided and not each.requires_grad
        for each in tensors
    )
    return tensors if tensors and all(are_plain) else None


def inner_rows(dataset: Any, rows: np.ndarray) -> np.ndarray:
    """Their places in those tensors."""
    while type(dataset) is Subset:
        indices, dataset = dataset.indices, dataset.dataset
        is_array = isinstance(indices, np.ndarray | torch.Tensor)
        rows = np.array(np.asarray(indices)[rows] if is_array else [indices[row] for row in rows.tolist()], np.int64)
    return np.where(rows < 0, rows + len(dataset), rows)


class Unbound(Mapping[str, list[Any]]):
    """Columns row by row. Only a `collate_fn` asks for that, which takes longer than reading them."""

    def __init__(self, columns: Mapping[str, Any]) -> None:
        self._columns = dict(columns)

    def __getitem__(self, name: str) -> list[Any]:
        return list(self._columns[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)
