"""The hooks of Ray's `Preprocessor`."""

import contextlib
from collections.abc import Callable
from typing import Any, ClassVar

from ray.data import Dataset
from ray.data.preprocessor import Preprocessor, SerializablePreprocessorBase

from preprocessors.errors import UnsupportedRay
from preprocessors.ray_data.internals.access import needed_for


@needed_for("Looking into Ray's own TorchVisionPreprocessor")
def transform_in(rays_preprocessor: Any) -> Any:
    return rays_preprocessor._torchvision_transform


@needed_for("Serialising a preprocessor")
def _registrar() -> Callable[..., Any]:
    from ray.data.preprocessors.version_support import SerializablePreprocessor

    return SerializablePreprocessor


class PlainPreprocessor(SerializablePreprocessorBase):
    """Connects Ray's hooks to plain methods, and serialises a subclass as itself, by its attributes."""

    fit_dataset: ClassVar[Callable[..., None]]
    transform_dataset: ClassVar[Callable[..., Dataset]]
    transform_local: ClassVar[Callable[..., Any]]

    def __init_subclass__(cls, identifier: str | None = None, **options: Any) -> None:
        super().__init_subclass__(**options)
        with contextlib.suppress(UnsupportedRay):  # until it is serialised
            _registrar()(version=1, identifier=identifier or f"{cls.__module__}.{cls.__qualname__}")(cls)

    def fit_status(self) -> Preprocessor.FitStatus:
        return self.FitStatus.NOT_FITTABLE

    @property
    def _is_fittable(self) -> bool:  # type: ignore[override]
        return self.fit_status() != self.FitStatus.NOT_FITTABLE

    def _fit(self, ds: Dataset) -> Preprocessor:
        self.fit_dataset(ds)
        return self

    def _transform(self, ds: Dataset, batch_size: int | None = None, *args: Any, **resources: Any) -> Dataset:
        resources |= dict(zip(("num_cpus", "memory", "concurrency"), args, strict=False))
        return self.transform_dataset(ds, batch_size, {key: at for key, at in resources.items() if at is not None})

    def transform_batch(self, data: Any) -> Any:
        """Ray's asks for `fit_status` first, which would lower the transform twice for each call."""
        return self._transform_batch(data)

    def _transform_batch(self, data: Any) -> Any:
        return self.transform_local(data)

    def _transform_arrow(self, table: Any) -> Any:
        return self.transform_local(table)

    def _get_serializable_fields(self) -> dict[str, Any]:
        _registrar()
        # Unpickling the class imports and so registers it, before Ray looks its identifier up.
        return {"class": type(self), "state": self.__getstate__()}

    def _set_serializable_fields(self, fields: dict[str, Any], version: int) -> None:
        self.__setstate__(fields["state"])
