"""What a Dataset's plan tells of its readers, columns and order."""

import inspect
from typing import Any, NamedTuple

from ray.data import Dataset
from ray.data.preprocessor import Preprocessor

from preprocessors.ray_data.internals.access import attribute, class_name, needed_for

FILE_COLUMNS = {"ImageDatasource": "image", "BinaryDatasource": "bytes"}
ROW_OPERATIONS = ("Filter", "Limit", "RandomShuffle", "RandomizeBlocks", "Repartition", "StreamingRepartition", "Sort")


def known_columns(dataset: Dataset) -> dict[str, Any]:
    """Each column's type, or None for it, as far as is known without a task. Empty if nothing is."""
    schema = dataset.schema(fetch_if_missing=False)
    if schema is not None:
        return dict(zip(schema.names, schema.types, strict=True))
    source: Any = unchanged_datasource(dataset)  # these readers state no schema
    if (column := FILE_COLUMNS.get(class_name(source) or "")) and getattr(source, "_partitioning", True) is None:
        return dict.fromkeys([column, *["path"] * source._include_paths])
    return {}


@needed_for("Finding what a Dataset reads")
def unchanged_datasource(dataset: Dataset) -> Any:
    """What the Dataset reads, if it does nothing else."""
    return datasource_of(dataset._logical_plan.dag)


@needed_for("Finding what a Dataset reads")
def datasources(dataset: Dataset) -> list[Any]:
    """All that it reads."""
    return [each for each in map(datasource_of, dataset._logical_plan.dag.post_order_iter()) if each is not None]


def datasource_of(step: Any) -> Any:
    return attribute(step, "datasource", "_datasource")


@needed_for("Finding what a Dataset reads")
def reads_by_size(dataset: Dataset) -> bool:
    """Whether it comes from a reader that makes a task for many megabytes, however many rows those are."""
    return any(class_name(step) == "ReadFiles" for step in dataset._logical_plan.dag.post_order_iter())


class OurStage:
    """Marks a UDF of ours, which leaves no target behind."""


def is_ours(function: Any) -> bool:
    return isinstance(function, OurStage) or OurStage in getattr(function, "__mro__", ())


class Read(NamedTuple):
    schema: Any  # None if Ray does not know it
    datasource: Any  # None for data in memory


class Traced(NamedTuple):
    columns: dict[str, tuple[Read, str]]  # those whose cells are still as they were read, with their names then
    obscured: list[Read]  # whose rows have been through user code
    repeats: bool  # whether a row may come more than once


@needed_for("Following a Dataset's columns")
def trace(dataset: Dataset) -> Traced:
    return _trace(dataset._logical_plan.dag)


def _trace(step: Any) -> Traced:
    if not step.input_dependencies or class_name(step) == "ReadFiles":
        try:
            read = Read(step.infer_schema(), datasource_of(step))
        except TypeError:  # its blocks disagree, which whoever reads them reports by row
            return Traced({}, [], True)
        return Traced({name: (read, name) for name in getattr(read.schema, "names", ())}, [], read.datasource is None)
    inputs = [_trace(each) for each in step.input_dependencies]
    columns, obscured = inputs[0].columns, [read for each in inputs for read in each.obscured]
    function = attribute(step, "fn", "_fn")
    if class_name(step) == "Union" and all(_is_alike(each.columns, columns) for each in inputs):
        return Traced(columns, obscured, True)
    if class_name(step) == "Zip":  # Ray renames the second's columns where they clash
        return Traced({name: at for each in inputs[::-1] for name, at in each.columns.items()}, obscured, True)
    if is_ours(function):
        return Traced({}, [], inputs[0].repeats)
    if (kept := _kept_by(step, function, list(columns)) if len(inputs) == 1 else None) is None:
        return Traced({}, obscured + [read for each in inputs for read, _ in each.columns.values()], True)
    return Traced(
        {now: columns[before] for now, before in kept.items() if before in columns}, obscured, inputs[0].repeats
    )


def _kept_by(step: Any, function: Any, names: list[str]) -> dict[str, str] | None:
    """The columns that `step` hands on unchanged, each with its name before. None if that is not known."""
    kept, owner = dict(zip(names, names, strict=True)), getattr(function, "__self__", None)
    if class_name(step) == "Project":
        kept = kept if any(class_name(each) == "StarExpr" for each in step.exprs) else {}
        named: dict[str, str] = {}
        for each in step.exprs:
            inner = each.expr if class_name(each) == "AliasExpr" else each
            kept.pop(inner.name if getattr(each, "_is_rename", False) else each.name, None)
            named |= {each.name: inner.name} if class_name(inner) == "ColumnExpr" else {}
        return kept | named  # last, since one column may take the name that another gives up
    if inspect.isfunction(function) and function.__module__ == Dataset.__module__:  # add_column, drop_columns
        given = inspect.getclosurevars(function).nonlocals
        changed = given.get("cols", [given.get("col")])
    elif isinstance(owner, Preprocessor) and owner.get_input_columns() and owner.get_output_columns():
        changed = owner.get_output_columns()
    else:
        return kept if class_name(step) in (*ROW_OPERATIONS, "StreamingSplit") else None
    return {name: name for name in names if name not in changed}


def _is_alike(one: dict[str, tuple[Read, str]], other: dict[str, tuple[Read, str]]) -> bool:
    def facts(columns: dict[str, tuple[Read, str]]) -> Any:
        return {name: (getattr(read.schema, "metadata", None), before) for name, (read, before) in columns.items()}

    return facts(one) == facts(other)


class Ordering(NamedTuple):
    readers: list[Any]  # the datasource of each input, or None for data in memory
    may_change: bool  # whether it has the same rows in whatever order they are read
    unshuffled: list[Any]  # those of `readers` whose rows go through no shuffle of the user's
    sorts: bool
    unites: bool
    mixes: bool


@needed_for("Loading a Dataset")
def ordering(dataset: Dataset) -> Ordering:
    steps = list(dataset._logical_plan.dag.post_order_iter())
    return Ordering(
        [datasource_of(step) for step in steps if not step.input_dependencies],
        not any(_goes_by_position(step) for step in steps if step.input_dependencies),
        list(map(datasource_of, unshuffled_inputs(dataset._logical_plan.dag))),
        any(map(_sorts, steps)),
        "Union" in map(class_name, steps),
        "Mix" in map(class_name, steps),
    )


def unshuffled_inputs(step: Any) -> list[Any]:
    if _sorts(step) or not step.input_dependencies:
        return [each for each in step.post_order_iter() if not each.input_dependencies]
    inputs = () if class_name(step) == "RandomShuffle" else step.input_dependencies
    return [found for each in inputs for found in unshuffled_inputs(each)]


def _sorts(step: Any) -> bool:
    """`groupby` may partition by its keys instead."""
    return class_name(step) == "Sort" or (class_name(step) == "Repartition" and bool(attribute(step, "keys", "_keys")))


def _goes_by_position(step: Any) -> bool:
    """As `limit`, `zip`, a seeded `random_sample` and `streaming_train_test_split` do."""
    function = attribute(step, "fn", "_fn")
    if inspect.isfunction(function) and function.__module__.startswith("ray."):
        return {"col", "cols"}.isdisjoint(inspect.getclosurevars(function).nonlocals)  # add_column, drop_columns
    maps = ("Project", "MapRows", "MapBatches", "FlatMap", "Download", "ReadFiles", "Union", "Mix", "StreamingSplit")
    if class_name(step) == "Limit" or class_name(step) not in (*ROW_OPERATIONS, *maps):
        return True
    return _counts_rows(attribute(step, "exprs", "predicate_expr", "_predicate_expr"))


def _counts_rows(expression: Any) -> bool:
    if isinstance(expression, list | tuple):
        return any(map(_counts_rows, expression))
    kind = class_name(expression) or ""
    return kind in ("MonotonicallyIncreasingIdExpr", "RandomExpr") or (
        kind.endswith("Expr") and _counts_rows([*vars(expression).values()])
    )


def reads_a_row_a_file(datasource: Any) -> bool:
    return class_name(datasource) in FILE_COLUMNS
