"""The object that stands in for a transform."""

import multiprocessing
import os
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torchvision.transforms import v2

from preprocessors.frontends.registry import SEQUENCES
from preprocessors.pipeline.seeds import RowCounter
from preprocessors.pipeline.single.steps import Steps

Transform = TypeVar("Transform", bound=Callable[..., Any])
_IMPORTED_IN = os.getpid()


def compile(transform: Transform) -> Transform:
    """The same call as `transform`, on one sample, with results of the same types.

    Notes:
        It is for code that a `Loader` cannot see into, such as a multi-crop class, a Dataset's `__getitem__` or a
        request handler. Draws come from torch's generator. It pickles, is thread-safe, and sees edits to `transform`.

        Kernels take L, RGB and RGBA PIL images, uint8 and float32 CHW tensors, uint8 HWC arrays, and v2's structures
        with one image. Of a JPEG or PNG that is opened and not yet loaded, only the region needed is decoded, without
        EXIF rotation. Anything else runs as written, up to a step after which kernels can take it. So do samples with
        targets whose results are under 200 × 200 pixels, where torchvision is as fast.
    """
    return transform if isinstance(transform, Compiled) else cast(Transform, Compiled(transform))


class Compiled:
    """Its attributes are those of the transform, which is its `__wrapped__`."""

    def __init__(self, transform: Any, rows: RowCounter | None = None) -> None:
        vars(self).update(__wrapped__=transform, _rows=rows or RowCounter(), _steps=Steps(transform))

    def __call__(self, *inputs: Any, **keywords: Any) -> Any:
        transform, several = self.__wrapped__, len(inputs) > 1
        if keywords or not inputs or (several and not isinstance(transform, v2.Transform)):
            return transform(*inputs, **keywords)
        steps = self._steps
        if steps.are_outdated():
            steps = vars(self)["_steps"] = Steps(transform)
        return steps.run(inputs if several else inputs[0], several, self._rows)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # such as the transform's own way to be copied
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)

    def __repr__(self) -> str:
        return f"compile({self.__wrapped__!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (self.__wrapped__, self._rows)


def _restored(transform: Any, rows: RowCounter) -> Compiled:
    """Another program that loads it is no worker of the one that saved it, so torch's seed alone decides its draws."""
    is_main = os.getpid() == _IMPORTED_IN and multiprocessing.parent_process() is None
    return Compiled(transform, None if is_main else rows)


SEQUENCES[Compiled] = lambda compiled: [compiled.__wrapped__]
