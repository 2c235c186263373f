"""Every use of an interface that Ray keeps private. A test in tests/ray_data fails when one changes."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import ray
from ray.data import DataContext, Dataset
from ray.data._internal.execution.interfaces.task_context import TaskContext
from ray.data.preprocessor import SerializablePreprocessorBase
from ray.data.preprocessors.version_support import SerializablePreprocessor


class Task(NamedTuple):
    index: int  # the same when Ray runs the task again
    notes: dict[Any, Any]  # ours to fill; lasts as long as the task


def current_task() -> Task | None:
    """None on the driver, and in an actor's UDF."""
    context = TaskContext.get_current()
    return None if context is None else Task(context.task_idx, vars(context).setdefault("tvprep_notes", {}))


def in_worker() -> bool:
    return ray.is_initialized() and ray.get_runtime_context().worker.mode == ray.WORKER_MODE


def execution_number() -> int:
    """In a task or actor: how many times the Dataset was executed before."""
    return DataContext.get_current()._execution_idx


class StatelessPreprocessor(SerializablePreprocessorBase):
    """Connects Ray's hooks to two plain methods, and serialises a subclass as itself, by its attributes."""

    _is_fittable = False
    transform_dataset: ClassVar[Callable[..., Dataset]]
    transform_local: ClassVar[Callable[..., Any]]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        SerializablePreprocessor(version=1, identifier=f"{cls.__module__}.{cls.__qualname__}")(cls)

    def _transform(self, ds: Dataset, batch_size: int | None = None, *args: Any, **resources: Any) -> Dataset:
        resources |= dict(zip(("num_cpus", "memory", "concurrency"), args, strict=False))
        return self.transform_dataset(ds, batch_size, {key: at for key, at in resources.items() if at is not None})

    def _transform_batch(self, data: Any) -> Any:
        return self.transform_local(data)

    def _transform_arrow(self, table: Any) -> Any:
        return self.transform_local(table)

    def _get_serializable_fields(self) -> dict[str, Any]:
        # Unpickling the class imports and so registers it, before Ray looks its identifier up.
        return {"class": type(self), "state": self.__getstate__()}

    def _set_serializable_fields(self, fields: dict[str, Any], version: int) -> None:
        self.__setstate__(fields["state"])
