"""Which rows an epoch holds: all of them, some, or a weighted draw."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import xxhash

from preprocessors.sources import Source
from preprocessors.storage.format.columns import LABEL


class Members(NamedTuple):
    size: int
    rows: np.ndarray | None = None  # None stands for every row, once
    repeats: np.ndarray | None = None  # how many times each one's row came before it; None if no row comes twice
    edges: np.ndarray | None = None  # of the batches, where a batch sampler has chosen those

    @classmethod
    def of(cls, rows: np.ndarray) -> "Members":
        repeats = earlier_alike(rows)
        return cls(len(rows), _compact(rows), _compact(repeats) if repeats.any() else None)

    @property
    def fingerprint(self) -> str:
        return "all" if self.rows is None else xxhash.xxh3_64_hexdigest(self.rows.tobytes())

    def at(self, places: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        return (
            places if self.rows is None else self.rows[places].astype(np.int64),
            None if self.repeats is None else self.repeats[places].astype(np.int64),
        )


class Fixed:
    """Every row, or `indices`."""

    def __init__(self, source: Source, indices: Any, ascending: bool) -> None:
        self._members = Members(len(source))
        if indices is not None:
            rows = checked_rows(indices, len(source), "indices")
            self._members = Members.of(np.sort(rows) if ascending else rows)
        self.fingerprint = self._members.fingerprint

    def __len__(self) -> int:
        return self._members.size

    def members(self, epoch: int, key: int) -> Members:
        return self._members


class Weighted:
    """As many rows as there are, drawn with replacement, each with the weight of its class. They come ascending."""

    def __init__(self, source: Source, indices: Any, class_weights: Any, label_column: str) -> None:
        labels = source.column(label_column)
        names = source.classes if label_column == LABEL else None
        if labels.dtype.kind not in "iub":
            raise ValueError(f"class_weights needs integer labels, and these are {labels.dtype}. Use a sampler.")
        rows = np.arange(len(source)) if indices is None else np.sort(checked_rows(indices, len(source), "indices"))
        classes, places, counts = np.unique(labels[rows], return_inverse=True, return_counts=True)
        weights = _class_weights(class_weights, classes.astype(np.int64).tolist(), counts, names)
        self._rows, self._places = _compact(rows), _compact(places)
        self._chances = weights / (weights @ counts or 1)
        self.fingerprint = xxhash.xxh3_64_hexdigest(self._rows.tobytes() + weights.tobytes())

    def __len__(self) -> int:
        return len(self._rows)

    def members(self, epoch: int, key: int) -> Members:
        if not len(self):
            return Members(0)
        draws = np.random.default_rng(key % 2**64).choice(len(self), len(self), p=self._chances[self._places])
        return Members.of(self._rows[np.sort(draws)])


def earlier_alike(values: np.ndarray) -> np.ndarray:
    """For each value, how many times it has come before."""
    order = np.argsort(values, kind="stable")
    ordered, counts = values[order], np.empty_like(order)
    counts[order] = np.arange(len(values)) - ordered.searchsorted(ordered)
    return counts


def checked_rows(values: Any, limit: int, what: str) -> np.ndarray:
    try:
        rows = np.asarray(values if hasattr(values, "__array__") else list(values))
    except ValueError:  # lists of several lengths, as from a BatchSampler
        raise TypeError(f"{what} must be single row numbers, not lists. Pass lists as batch_sampler.") from None
    if rows.ndim != 1 or (len(rows) and rows.dtype.kind not in "iu"):
        raise TypeError(f"{what} must be single row numbers, not {rows.dtype} of shape {rows.shape}.")
    if len(outside := rows[(rows < 0) | (rows >= limit)]):
        raise IndexError(f"{what} include {outside[0]}, but the dataset has {limit} rows, numbered from 0.")
    return rows.astype(np.int64)


def _class_weights(given: Any, labels: list[int], counts: np.ndarray, names: list[str] | None) -> np.ndarray:
    """The weight of each of `labels`."""
    if isinstance(given, str):
        if given != "balanced":
            raise ValueError(f"class_weights must be 'balanced', a list or a dict, not {given!r}.")
        return 1 / counts
    numbers: dict[Any, int] = {name: number for number, name in enumerate(names or [])}
    pairs = given.items() if isinstance(given, Mapping) else enumerate(given)
    by_label = {numbers.get(key, key): float(weight) for key, weight in pairs}
    if unknown := [key for key in by_label if isinstance(key, str)]:
        raise ValueError(f"class_weights names the class {unknown[0]!r}, which is not in loader.classes.")
    if missing := [label for label in labels if label not in by_label]:
        raise ValueError(f"class_weights has no weight for the label {missing[0]}. Give one for each class.")
    weights = np.array([by_label[label] for label in labels])
    if len(weights) and not (np.isfinite(weights).all() and weights.min() >= 0 and weights.max() > 0):
        raise ValueError("class_weights must be finite and not negative, and some row's must be above zero.")
    return weights


def _compact(values: np.ndarray) -> np.ndarray:
    return values.astype(np.min_scalar_type(values.max(initial=0)))
