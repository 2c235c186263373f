"""How images are read, and where and in what layout results are made."""

import copyreg
import functools
import pkgutil
from dataclasses import dataclass

import torch

from preprocessors.codecs import Decoding
from preprocessors.pipeline.arguments import check_choice, check_count

# pickle would look one up in the first module that has imported torch. After `import ray`, that is the user's script,
# which no worker has.
copyreg.pickle(torch.memory_format, lambda format: (pkgutil.resolve_name, (str(format),)))


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords of these names on `Pipeline`. Every interface passes its own on as one of these."""

    mode: str | None  # None for the mode that the data was packed in, or else RGB
    exif: bool | None
    draft: bool
    max_pixels: int
    filesystem: str | None  # as `files.root_of` gives it
    layout: str | None
    callable_layout: str | None
    on_error: str
    device: str | torch.device
    decoder: str
    memory_format: torch.memory_format
    threads: int | None

    def __post_init__(self) -> None:
        check_choice("layout", self.layout, (None, "HWC", "CHW"))
        check_choice("callable_layout", self.callable_layout, (None, "HWC", "CHW"))
        check_choice("on_error", self.on_error, ("raise", "skip"))
        check_choice("memory_format", self.memory_format, (torch.contiguous_format, torch.channels_last))
        check_choice("device type", torch.device(self.device).type, ("cpu", "cuda"))
        check_choice("decoder", self.decoder, ("cpu", "gpu"))
        check_count("threads", self.threads)
        if self.decoder == "gpu" and not self.on_gpu:
            raise ValueError("decoder='gpu' needs device='cuda'. Pass both, or neither.")
        self.decoding  # noqa: B018  (checks the rest)

    @functools.cached_property
    def decoding(self) -> Decoding:
        mode, exif = "RGB" if self.mode is None else self.mode, True if self.exif is None else self.exif
        return Decoding(mode, exif, self.draft, self.max_pixels)

    @property
    def on_gpu(self) -> bool:
        return torch.device(self.device).type == "cuda"

    @property
    def channels_last(self) -> bool:
        return self.memory_format == torch.channels_last

    @property
    def skips(self) -> bool:
        return self.on_error == "skip"
