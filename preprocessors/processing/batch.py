"""What a host gives to a `BatchProcessor`, and what it gets back."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from preprocessors.pipeline.planning.plan import Plan
from preprocessors.targets import Schema

ROW_ID = "row_id"


@dataclass(frozen=True)
class ColumnSpec:
    """`outputs[i]` is the transform of `inputs[i]`, with draws of its own. A dict of transforms names its own."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    id_column: str | None  # by default ROW_ID, where there is one
    label_column: str


class Roles(NamedTuple):
    """What the columns of some data are to one plan, and so which cells a `Batch` needs."""

    plan: Plan
    schema: Schema | None  # of the targets
    ids: str | None
    labels: str | None  # None unless the plan mixes them
    undeclared: list[str]  # may hold a raster that would be left behind
    stale: set[str]  # packed targets that are not followed, and would no longer fit


class Batch(NamedTuple):
    roles: Roles
    images: Mapping[str, Any]  # by input column: whatever a `Pipeline` takes, or `Encoded` or `Pixels`
    cells: Mapping[str, Any]  # of the targets, the labels to mix and the parameters to replay
    rasters: Mapping[str, Any]  # the first cells of those undeclared columns that may be pictures
    ids: Any
    name: Callable[[str, int], str]  # describes a column's cell, for an error
    epoch: int
    repeats: np.ndarray | None = None  # how often each row has come before in this epoch
    among_colour: Collection[str] = ()  # the columns that have colour images, even if these rows have none
    user_seed: int | None = None  # for the generators of user code; by default the first row's key


class Results(NamedTuple):
    """For the rows that were kept."""

    images: dict[str, Any]  # by output column, with the mixed labels and the sizes before padding
    targets: dict[str, dict[str, Any]]  # by the prefix of a view's columns, and then by column
    params: list[str] | None  # as JSON, where they are recorded
    kept: np.ndarray | None  # their positions in the batch, or None for all
    skipped: list[str]  # names each other row, and the cause
    name: Callable[[int], str]  # describes one of these rows


class PreparedRow(NamedTuple):
    """One image between the two halves."""

    crop: Any
    facts: list[int]  # its row of `split.Prepared.table`
    name: str
    states: Any  # of its targets and recorded parameters, or None
