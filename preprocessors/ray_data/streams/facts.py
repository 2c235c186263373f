"""What a Dataset's plan tells of its rows. It is small, since it may have to come from Ray's coordinator."""

from collections.abc import Collection
from typing import Any, NamedTuple

from ray.data import Dataset

from preprocessors.processing import ROW_ID
from preprocessors.ray_data import internals
from preprocessors.ray_data.datasource import own_mode, source_of
from preprocessors.ray_data.lineage import check_none_is_lost, packed_targets
from preprocessors.ray_data.packed import packs_of
from preprocessors.ray_data.stages import is_picture
from preprocessors.sources import Source
from preprocessors.sources.shared.pack_lookup import Packs
from preprocessors.sources.shared.table_rows import classes_in
from preprocessors.targets import Declaration


class Facts(NamedTuple):
    classes: list[str] | None
    fingerprint: str
    mode: str | None
    targets: dict[str, Declaration]  # that it was packed with
    targets_upright: bool
    lost_targets: ValueError | None  # for a caller who moves pixels and has declared nothing
    has_unique_ids: bool  # as a reader of ours numbered them
    pictures: Collection[str]
    types: dict[str, Any]
    packs: Packs
    has_equal_shares: bool

    @classmethod
    def of(cls, dataset: Dataset) -> "Facts":
        traced, lost = internals.trace(dataset), None
        sources = [source for source in map(source_of, internals.datasources(dataset)) if isinstance(source, Source)]
        try:
            check_none_is_lost(dataset)
        except ValueError as error:
            lost = error
        return cls(
            _agreed(class_lists(dataset)),
            "+".join(source.fingerprint for source in sources),
            own_mode(dataset),
            packed_targets(dataset),
            any(source.targets_upright for source in sources),
            lost,
            bool(sources) and not traced.repeats and traced.columns.get(ROW_ID, (None, None))[1] == ROW_ID,
            [name for name, origin in traced.columns.items() if is_picture(*origin)],
            internals.known_columns(dataset),
            packs_of(dataset),
            not internals.splits_unequally(dataset),
        )

    def trusted_ids(self, id_column: str | None) -> str | None:
        """The column that tells rows apart, by the user's word or because a reader of ours numbered them."""
        return id_column or (ROW_ID if self.has_unique_ids else None)


def class_lists(dataset: Dataset) -> list[list[str]]:
    """Those of what it was read from, or else that in its schema, if that is known without running a task."""
    found = [source.classes for source in map(source_of, internals.datasources(dataset)) if source is not None]
    found = found or [classes_in(getattr(dataset.schema(fetch_if_missing=False), "base_schema", None))]
    return [classes for classes in found if classes is not None]


def _agreed(lists: list[list[str]]) -> list[str] | None:
    if any(classes != lists[0] for classes in lists):
        raise ValueError(
            "The parts of the Dataset have different classes, so one label would mean two things. "
            "Give read_image_folder or pack the same classes= for all."
        )
    return lists[0] if lists else None
