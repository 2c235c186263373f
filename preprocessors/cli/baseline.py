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

from preprocessors.frontends import adapted
from preprocessors.images import Encoded
from preprocessors.loader.loader import Loader
from preprocessors.ops.base import Form, Kind
from preprocessors.pipeline import Pipeline
from preprocessors.sources import SourceOptions, open_source
from preprocessors.targets import Schema

_MOST_BYTES = 2 << 30  # of decoded images and masks, which keeps a pass over large photos to seconds


class Baseline(torch.utils.data.Dataset):
    """A random sample of a source, held in memory: files as their bytes, and targets ready as tv_tensors."""

    def __init__(self, source: Any, reading: dict[str, Any], transform: Any, rows: int) -> None:
        self.transform, opened = transform, open_source(source, SourceOptions(**reading)).by_number()
        chosen = np.random.default_rng(0).choice(len(opened), min(rows, len(opened)), replace=False)
        loader = Loader(source, batch_size=1, indices=chosen, on_error="skip", threads=1, **reading)
        self.targets, self.items, held = loader.targets, {}, 0
        for batch in loader:
            if held > _MOST_BYTES:
                break
            for row in batch["row_id"].tolist():
                stored = opened.read(np.array([row])).images["image"]
                cells = {name: batch[name][0] for name in Schema(self.targets, batch).columns}
                self.items[row] = bytes(stored.files[0]) if isinstance(stored, Encoded) else batch["image"][0], cells
                held += sum(getattr(value, "nbytes", 0) for value in (batch["image"], *cells.values()))
        self.rows = np.resize(list(self.items), max(min(rows, _MOST_BYTES * len(self.items) // held), len(self.items)))
        plan, file = Pipeline(transform).plan(), Form(Kind.FILE, torch.uint8, 3)
        self._takes_pil = any(view.opening_form(file).kind is Kind.PIL for view in plan.views.values() or [plan])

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
            PIL.ImageOps.exif_transpose(image, in_place=True)
            if image.mode.startswith("I;16"):  # Pillow's conversion would clip it
                image = PIL.Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8))
            image = image if image.mode == "RGB" else image.convert("RGB")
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
