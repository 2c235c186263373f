"""The plain way to run a transform: Pillow and torchvision, behind a DataLoader."""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np
import PIL.Image
import PIL.ImageOps
import torch
from torchvision import tv_tensors
from torchvision.transforms.v2 import functional as F

from preprocessors.cli.data import Data
from preprocessors.frontends import adapted
from preprocessors.images import Encoded
from preprocessors.ops.base import Form, Kind
from preprocessors.pipeline import Pipeline
from preprocessors.sources import Source
from preprocessors.sources.datasets.compiling import split_transform
from preprocessors.targets import Schema

_MOST_BYTES = 2 << 30  # of decoded images and masks, which keeps a pass over large photos to seconds


class Baseline(torch.utils.data.Dataset):
    """A random sample of a source, held in memory: files as their bytes, and targets ready as tv_tensors."""

    def __init__(self, data: Data, opened: Source, transform: Any, rows: int) -> None:
        if (own := split_transform(opened, None)[1]) and own(None):
            raise ValueError("The dataset has a transform of its own. Name it without one, and that as TRANSFORM.")
        self.transform, self._plan, column = transform, Pipeline(transform).plan(), data.image_column
        self.decoding: dict[str, Any] = {
            "mode": data.options.get("mode", opened.mode),
            "exif": data.options.get("exif") is not False,
        }
        chosen = np.random.default_rng(0).choice(len(opened), min(rows, len(opened)), replace=False)
        loader = data.loader(batch_size=1, indices=chosen, on_error="skip", threads=1)
        self.targets, self.items, held = loader.targets, {}, 0
        for batch in loader:
            if held > _MOST_BYTES:
                break
            for row in batch["row_id"].tolist():
                stored = opened.read(np.array([row])).images[column]
                cells = {name: batch[name][0] for name in Schema(self.targets, batch).columns}
                self.items[row] = self._held(stored, batch[column][0]), cells
                held += sum(getattr(value, "nbytes", 0) for value in (batch[column], *cells.values()))
        self.rows = np.resize(list(self.items), max(min(rows, _MOST_BYTES * len(self.items) // held), len(self.items)))
        self._takes_pil = self._opens_as_pil(Form(Kind.FILE, torch.uint8, 3))

    def _held(self, stored: Any, decoded: torch.Tensor) -> Any:
        """A file's bytes, or else its pixels as the transform would get them."""
        if isinstance(stored, Encoded):
            return bytes(stored.files[0])
        cell = stored[0] if isinstance(stored, list) else None
        kind = next((each for each in (Kind.PIL, Kind.ARRAY, Kind.TENSOR) if isinstance(cell, each.value)), Kind.PACKED)
        return F.to_pil_image(decoded) if self._opens_as_pil(Form(kind, decoded.dtype, len(decoded))) else decoded

    def _opens_as_pil(self, form: Form) -> bool:
        return any(view.opening_form(form).kind is Kind.PIL for view in self._plan.views.values() or [self._plan])

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, number: int) -> Any:
        sample = self.sample(self.rows[number])
        if isinstance(self.transform, Mapping):
            return {name: adapted(view)(sample) for name, view in self.transform.items()}
        return adapted(self.transform)(sample)

    def sample(self, row: int) -> Any:
        """What torchvision would get."""
        image, cells = self.items[row]
        if isinstance(image, bytes):
            image = PIL.Image.open(io.BytesIO(image))
            if self.decoding["exif"]:
                PIL.ImageOps.exif_transpose(image, in_place=True)
            if image.mode.startswith("I;16"):  # Pillow's conversion would clip it
                image = PIL.Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8))
            image = image if image.mode == self.decoding["mode"] else image.convert(self.decoding["mode"])
            image = image if self._takes_pil else F.pil_to_tensor(image)
        if not self.targets:
            return image
        return {"image": tv_tensors.Image(image) if isinstance(image, torch.Tensor) else image, **cells}

    def loader(self, batch_size: int, workers: int) -> torch.utils.data.DataLoader:
        options: dict[str, Any] = {
            "num_workers": workers,
            "persistent_workers": True,
            "multiprocessing_context": "fork",
        }
        return torch.utils.data.DataLoader(self, batch_size, shuffle=True, collate_fn=_collate, **options)


def _collate(samples: list[Any]) -> Any:
    """Stack what can be stacked, as the Loader does."""
    if isinstance(samples[0], dict):
        return {name: _collate([sample[name] for sample in samples]) for name in samples[0]}
    samples = [F.pil_to_tensor(sample) if isinstance(sample, PIL.Image.Image) else sample for sample in samples]
    alike = isinstance(samples[0], torch.Tensor) and len({sample.shape for sample in samples}) == 1
    return torch.utils.data.default_collate(samples) if alike else samples
