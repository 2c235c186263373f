"""Rows that are structures, such as a list of views, become a structure of batches, as under a DataLoader."""

from collections.abc import Callable, Mapping
from dataclasses import astuple, dataclass
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree
from torch.utils.data import default_collate

from preprocessors.devices import index_into, moved
from preprocessors.pipeline.rows.groups import Take, plain, stack_if_alike


@dataclass(frozen=True)
class Nested:
    """A batch for each leaf of the rows. Until a host unwraps it, it is measured and indexed by row."""

    structure: Any  # with the place in `leaves` for each leaf
    leaves: list[Any]

    def __len__(self) -> int:
        return len(self.leaves[0])

    def map(self, change: Callable[[Any], Any]) -> "Nested":
        return Nested(self.structure, [change(leaf) for leaf in self.leaves])

    def columns(self, name: str) -> dict[str, Any]:
        """For a table: "image_0" or "image_key" for each leaf."""
        paths: Any = (path for path, _ in pytree.tree_leaves_with_path(self.structure))
        names = ("_".join([name, *(str(*astuple(key)) for key in path)]) for path in paths)
        return dict(zip(names, self.leaves, strict=True))


def collate(rows: Any, device: torch.device, memory: Take | None = None) -> Any:
    """Rows that differ in structure stay a list, and so do leaves that differ in size."""
    if not isinstance(rows, list) or not rows:
        return rows
    if all(isinstance(row, Number) for row in rows):
        return moved(default_collate(rows), device)
    leaves, specs = zip(*(pytree.tree_flatten(_builtin(row, rows[0])) for row in rows), strict=True)
    if specs[0].is_leaf() or not leaves[0] or any(spec != specs[0] for spec in specs):
        return rows
    stacks = (stack_if_alike(list(map(plain, leaf)), device, memory) for leaf in zip(*leaves, strict=True))
    batches = [collate(stack, device) for stack in stacks]
    return Nested(pytree.tree_unflatten(range(len(batches)), specs[0]), batches)


def unwrapped(batch: Any) -> Any:
    """As users get it."""
    return pytree.tree_map(batch.leaves.__getitem__, batch.structure) if isinstance(batch, Nested) else batch


def take(batch: Any, rows: Any) -> Any:
    """Of any kind of batch, the rows with these numbers, or a slice of them."""
    if isinstance(batch, Nested):
        return batch.map(lambda leaf: take(leaf, rows))
    if isinstance(batch, list) and not isinstance(rows, slice):
        return [batch[row] for row in rows]
    return batch[index_into(batch, rows)]


def pick(images: Any, rows: np.ndarray, wanted: np.ndarray) -> Any:
    """From the results for `rows`, or a dict of them, those for the `wanted` ones."""
    if len(wanted) == len(rows):
        return images
    if isinstance(images, dict):
        return {name: pick(view, rows, wanted) for name, view in images.items()}
    return take(images, np.searchsorted(rows, wanted))


def map_tensors(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    return change(value) if isinstance(value, torch.Tensor) else pytree.tree_map_only(torch.Tensor, change, value)


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _builtin(row: Any, first: Any) -> Any:
    """In pytree's own containers, and with keys in the order that they have in the `first` row."""
    if isinstance(row, Mapping):
        like = first if isinstance(first, Mapping) and first.keys() == row.keys() else row
        return {key: _builtin(row[key], like[key]) for key in like}
    if not isinstance(row, list | tuple):
        return row
    members = map(_builtin, row, first if isinstance(first, list | tuple) and len(first) == len(row) else row)
    return type(row)(*members) if hasattr(row, "_fields") else list(members)


pytree.register_pytree_node(
    Nested, lambda batch: (batch.leaves, batch.structure), lambda leaves, structure: Nested(structure, list(leaves))
)
