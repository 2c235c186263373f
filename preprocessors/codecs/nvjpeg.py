"""Decode plain JPEGs on the GPU, with nvJPEG through torchcodec. Every doubtful file is left to the CPU."""

import logging
from collections.abc import Sequence

import numpy as np
import torch

from preprocessors.codecs.jpeg import as_array
from preprocessors.codecs.jpeg.header import APP14, SOF0, SOF2, SOS
from preprocessors.codecs.jpeg.segments import check_scans
from preprocessors.codecs.options import Bytes, Decoding
from preprocessors.errors import BadImage

logger = logging.getLogger("tvprep")

_YCBCR_SAMPLINGS = (b"\x11\x11\x11", b"\x21\x11\x11", b"\x22\x11\x11")  # 4:4:4, 4:2:2 and 4:2:0


class Decoder:
    def __init__(self, options: Decoding, device: torch.device) -> None:
        try:
            from torchcodec.decoders import decode_jpeg
        except (ImportError, OSError, RuntimeError) as error:
            raise ImportError(
                f"decoder='gpu' needs torchcodec, which did not load ({error}). "
                "Install tvprep with its `gpu` extra, or use decoder='cpu'."
            ) from error
        self.options, self.device = options, device
        self._decode_jpeg, self._warned = decode_jpeg, False

    def decode(self, files: Sequence[Bytes], headers: np.ndarray) -> dict[int, torch.Tensor]:
        """CHW uint8 images by their ascending position, for the files that nvJPEG takes."""
        # A turned file is left out even with exif=False, as torchcodec may turn it.
        rows = [row for row in np.flatnonzero(headers[:, 2] == 1).tolist() if _is_plain(files[row], self.options.mode)]
        if not rows:
            return {}
        # Unlike frombuffer, from_dlpack takes read-only memory without a warning.
        data = [torch.from_dlpack(as_array(files[row])) for row in rows]
        try:
            images = self._decode_jpeg(data, mode="GRAY" if self.options.mode == "L" else "RGB", device=self.device)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:  # it does not say which file; the CPU's decoder will
            if not self._warned:
                self._warned = True
                logger.warning("nvJPEG refused a batch (%s). Such batches are decoded on the CPU.", error)
            return {}
        shapes = [(self.options.channels, *size) for size in headers[rows, :2].tolist()]
        return {row: image for row, image, shape in zip(rows, images, shapes, strict=True) if image.shape == shape}


def _is_plain(file: Bytes, mode: str) -> bool:
    """Whether this is an 8-bit grey or YCbCr JPEG that needs no conversion of ours, and has its end marker.

    nvJPEG does not reliably notice that a file is cut off.
    """
    data = as_array(file).data
    if mode == "RGBA" or data[:2] != b"\xff\xd8" or data[-2:] != b"\xff\xd9":
        return False
    at, plain, progressive = 2, False, False
    while at + 4 <= len(data) and data[at] == 0xFF:
        marker, end = data[at + 1], at + 2 + (data[at + 2] << 8 | data[at + 3])
        body = data[at + 4 : end]
        if marker == SOS:
            return plain and end < len(data) - 2 and not (progressive and _lacks_scans(data))
        if marker == APP14 and body[:5] == b"Adobe" and body[11:12] != b"\x01":
            return False
        if marker in (SOF0, SOF2) and body[:1] == b"\x08":
            ids, samplings, progressive = bytes(body[6::3]), bytes(body[7::3]), marker == SOF2
            plain = samplings == b"\x11" or (mode == "RGB" and ids == b"\x01\x02\x03" and samplings in _YCBCR_SAMPLINGS)
        at = end
    return False


def _lacks_scans(data: memoryview) -> bool:
    try:
        check_scans(data)
    except BadImage:
        return True
    return False
