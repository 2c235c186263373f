"""Users' own operations on one image."""

import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import PIL.Image
import torch
from torchvision import tv_tensors
from torchvision.transforms.v2 import functional as F

from preprocessors.ops.base import Op
from preprocessors.ops.pixels import PixelOp
from preprocessors.ops.rng import RowRng

_TRIAL_SIZE = 224, 224

Function = Callable[..., Any]


def operation(
    *, layout: str, moves_pixels: bool, draw: Function | None = None, size: Function | None = None
) -> Callable[[Function], "Operation"]:
    """Make `function(image, **params)`, on a NumPy array, a step among the kernels.

    Args:
        layout: "HWC" or "CHW".
        moves_pixels: If so, each kind of target needs a `rule`.
        draw: `draw(rng, height, width)` gives a row's parameters as a dict.
        size: `size(height, width, **params)` gives the new size.

    Notes:
        The function may be compiled by numba. It gets an array of its own, and returns one of the same dtype and
        channels. Several threads call it at once. On CUDA, the fused run that holds it stays on the CPU. `rng` is a
        NumPy generator that depends only on the seed, the epoch and the row.
    """
    return functools.partial(Operation, layout=layout, moves_pixels=moves_pixels, draw=draw, size=size)


class Operation:
    """A registered function, as a transform."""

    __module__ = "preprocessors"  # what a pickle names, wherever this file lies

    def __init__(
        self, function: Function, *, layout: str, moves_pixels: bool, draw: Function | None, size: Function | None
    ) -> None:
        self.__name__, self.__doc__ = getattr(function, "__name__", type(function).__name__), function.__doc__
        if layout not in ("HWC", "CHW"):
            raise ValueError(f"layout must be 'HWC' or 'CHW', not {layout!r}.")
        if size and not moves_pixels:
            raise ValueError(f"{self.__name__} changes the size, so it moves pixels. Pass moves_pixels=True.")
        self.function, self.layout, self.moves_pixels, self.draw, self.size = function, layout, moves_pixels, draw, size
        self.rules: dict[tuple[type, bool], Function] = {}  # by the kind of target, and whether it is the inverse
        if draw:
            check_signature(draw, "rng", "height", "width")
        self.types = {name: type(value) for name, value in self.drawn(np.random.default_rng(0), *_TRIAL_SIZE).items()}
        check_signature(function, "image", **self.types)
        if size:
            check_signature(size, "height", "width", **self.types)

    def __call__(self, image: Any) -> Any:
        """Outside a pipeline, on one tensor or PIL image."""
        if isinstance(image, PIL.Image.Image):
            return F.to_pil_image(self(F.pil_to_tensor(image)))
        if type(image) not in (torch.Tensor, tv_tensors.Image, tv_tensors.Video):
            raise TypeError(f"Outside a Pipeline, {self.__name__} takes one image, not a {type(image).__name__}.")
        return apply_once(Registered(self), image).as_subclass(type(image))

    def __repr__(self) -> str:
        return f"{self.__name__} (registered, {self.layout})"

    def __getstate__(self) -> dict[str, Any]:
        """As a decorator it took its function's name, and pickle finds functions by name."""
        module = sys.modules.get(getattr(self.function, "__module__", ""))
        if inspect.isfunction(self.function) and getattr(module, self.function.__qualname__, None) is self:
            self.function.__qualname__ += ".function"
        return vars(self)

    def drawn(self, rng: np.random.Generator, height: int, width: int) -> dict[str, Any]:
        params = self.draw(rng, height, width) if self.draw else {}
        if isinstance(params, Mapping):
            params = {name: value.item() if isinstance(value, np.generic) else value for name, value in params.items()}
            if all(isinstance(value, int | float) and abs(value) <= 2**53 for value in params.values()):
                return params
        raise TypeError(f"The draw of {self.__name__} must return a dict of numbers up to 2**53, not {params!r}.")


class Registered(PixelOp):
    """Parameters: the values of the user's draw. It runs on the CPU, whatever the pipeline's device."""

    kernel = "registered"
    operation: Operation

    @property
    def random(self) -> bool:  # type: ignore[override]
        return self.operation.draw is not None

    @property
    def moves(self) -> bool:
        return self.operation.moves_pixels

    def draw(self, sizes: np.ndarray, rng: RowRng) -> np.ndarray:
        names = self.operation.types
        params = np.empty((len(sizes), len(names)))
        for row, (key, size) in enumerate(zip(rng.keys.tolist() if names else (), sizes.tolist(), strict=False)):
            drawn = self.operation.drawn(np.random.default_rng([key % 2**64, rng.salt % 2**64]), *size)
            if drawn.keys() != names.keys():
                raise TypeError(f"The draw of {self.operation.__name__} must always give {[*names]}, not {[*drawn]}.")
            params[row] = [drawn[name] for name in names]
        return params

    def named(self, params: list[float]) -> dict[str, Any]:
        """With the types that they were drawn in."""
        pairs = zip(self.operation.types.items(), params, strict=True)
        return {name: kind(value) if kind(value) == value else value for (name, kind), value in pairs}

    def sizes_after(self, sizes: np.ndarray, params: np.ndarray) -> np.ndarray:
        if (size := self.operation.size) is None:
            return sizes
        results = np.array([size(*a, **self.named(b)) for a, b in zip(sizes.tolist(), params.tolist(), strict=True)])
        if results.shape != sizes.shape or results.dtype.kind != "i" or results.min() < 1:
            raise ValueError(f"The size of {self.operation.__name__} must be two positive integers.")
        return results

    def apply(self, image: np.ndarray, params: list[float], out: np.ndarray) -> None:
        """Both arrays are CHW."""
        if self.operation.layout == "HWC":
            image, out = image.transpose(1, 2, 0), out.transpose(1, 2, 0)
        result = self.operation.function(np.array(image, order="C"), **self.named(params))
        if not isinstance(result, np.ndarray) or (result.shape, result.dtype) != (out.shape, out.dtype):
            found = f"{result.dtype} {result.shape}" if isinstance(result, np.ndarray) else type(result).__name__
            raise TypeError(
                f"{self.operation.__name__} must return a {out.dtype} array of {self.operation.layout} shape "
                f"{out.shape}, and returned {found}. Keep the dtype and channels, and state a new size with size=."
            )
        out[:] = result

    def reference(self, image: torch.Tensor, params: list[Any]) -> torch.Tensor:
        frames = image.numpy(force=True).reshape(-1, *image.shape[-3:])
        size = self.sizes_after(np.array([image.shape[-2:]]), np.array([params]))[0].tolist()
        out = np.empty((*frames.shape[:2], *size), frames.dtype)
        for frame, result in zip(frames, out, strict=True):
            self.apply(frame, params, result)
        return torch.from_numpy(out).view(*image.shape[:-2], *size).to(image.device)


def apply_once(op: Op, image: torch.Tensor) -> torch.Tensor:
    """Outside a pipeline. Like torchvision's transforms, it draws from torch's generator."""
    params = op.draw(np.array([image.shape[-2:]]), RowRng(torch.randint(2**62, (1,)).numpy(), 0))
    return op.reference(image, params[0].tolist())


def check_signature(function: Function, *positional: str, **named: Any) -> None:
    if not callable(function):
        raise TypeError(f"{function!r} is not a function.")
    signature = inspect.signature(getattr(function, "py_func", function))
    try:
        signature.bind(*positional, **named)
    except TypeError as error:
        name = getattr(function, "__name__", "The function")
        raise TypeError(f"{name}{signature} must take ({', '.join([*positional, *named])}): {error}.") from None
