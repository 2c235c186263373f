"""The shape in which users get a batch, and in which `collate_fn` gets its rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from preprocessors.pipeline.rows.collation import Nested, unwrapped
from preprocessors.pipeline.tracking.annotations import prefix_of
from preprocessors.processing import ROW_ID, BatchProcessor
from preprocessors.sources.datasets.item_forms import item_form
from preprocessors.sources.datasets.source import DatasetSource
from preprocessors.sources.shared.collation import cells_of
from preprocessors.storage.format.columns import FURTHER, LABEL


@dataclass(frozen=True)
class Shape:
    processor: BatchProcessor
    as_tuple: bool | Sequence[str]
    form: tuple[Any, ...] | None = None  # of a dataset's items, where `as_tuple=True` is to keep that

    @classmethod
    def of(cls, processor: BatchProcessor, as_tuple: bool | Sequence[str], source: Any) -> "Shape":
        """A dict in a tuple, or a named tuple, has columns that the usual tuple would leave out."""
        shape, spec = cls(processor, as_tuple), processor.columns
        if as_tuple is not True or shape._views or processor.annotations.targets or spec.label_column != LABEL:
            return shape
        if isinstance(source, DatasetSource) and all(  # which spares it a fork
            name in (*spec.inputs, LABEL) or _is_further(name) for name in source.column_names
        ):
            return shape
        return replace(shape, form=tuple(form)) if isinstance(form := item_form(source), tuple | list) else shape

    def batch(self, columns: dict[str, Any]) -> Any:
        return self._arranged({name: unwrapped(values) for name, values in columns.items()})

    def rows(self, columns: dict[str, Any], form: Any) -> list[Any]:
        """`form` is the source's `item_form`."""
        cells = {name: _cells(values) for name, values in columns.items()}
        form = self.form or form
        if self.as_tuple and not self.form:
            return list(zip(*map(_cells, self._arranged(cells)), strict=True))
        rows = [dict(zip(cells, row, strict=True)) for row in zip(*cells.values(), strict=True)]
        return rows if form is None else [self._item(row, form) for row in rows]

    @property
    def _views(self) -> list[str]:
        transform = self.processor.pipeline.transform
        return list(transform) if isinstance(transform, Mapping) else []

    def _item(self, row: dict[str, Any], form: Any) -> Any:
        if not isinstance(form, Mapping):
            return self._filled(form, row)
        own = {name: key for key, name in form.items()}
        return {own.get(name, name): cell for name, cell in row.items() if name != ROW_ID}

    def _filled(self, form: Any, row: dict[str, Any]) -> Any:
        if isinstance(form, str):
            is_split = self._views and form in self.processor.columns.inputs
            return {view: row[view] for view in self._views} if is_split else row[form]
        if isinstance(form, Mapping):
            return {key: row[name] for key, name in form.items() if name in row}
        members = [self._filled(member, row) for member in form]
        return type(form)(*members) if hasattr(form, "_fields") else type(form)(members)

    def _arranged(self, columns: dict[str, Any]) -> Any:
        names = (self.as_tuple,) if isinstance(self.as_tuple, str) else self.as_tuple
        if not names:
            return columns
        if self.form:
            return self._filled(self.form, columns)
        if names is True:
            views, label = self._views or self.processor.columns.inputs, self.processor.columns.label_column
            if self.processor.annotations.targets and label == LABEL and label not in columns:
                return *(columns[view] for view in views), *(self._targets_of(columns, view) for view in views)
            names = [*views, label] if label in columns or label != LABEL else views  # only the default may be absent
            names = [*names, *filter(_is_further, columns)]
        if missing := [name for name in names if name not in columns]:
            raise ValueError(f"as_tuple names the column {missing[0]!r}. Choose among {list(columns)}.")
        return tuple(columns[name] for name in names)

    def _targets_of(self, columns: dict[str, Any], view: str) -> Any:
        """As torchvision's models take them: a batch of class masks, or else a dict for each row."""
        annotations, inputs = self.processor.annotations, self.processor.columns.inputs
        prefix = prefix_of(view, inputs[0], not self._views)
        others = (*self._views, *inputs, annotations.params_column)
        own = {name.removeprefix(prefix): rows for name, rows in columns.items() if name.startswith(prefix)}
        (first, *rest) = annotations.targets
        if not rest and annotations.is_dense(first, own[first]):
            return own[first]
        own = {name: rows for name, rows in own.items() if name not in others}
        return [dict(zip(own, row, strict=True)) for row in zip(*own.values(), strict=True)]


def _is_further(name: str) -> bool:
    return name.startswith(FURTHER.partition("{")[0])


def _cells(column: Any) -> Sequence[Any]:
    """A column of a batch, row by row."""
    if isinstance(column, Nested):
        rows = zip(*map(_cells, column.leaves), strict=True)
        return [unwrapped(Nested(column.structure, list(leaves))) for leaves in rows]
    return cells_of(column)
