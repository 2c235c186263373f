"""Decode the boxes of several files at once, where that saves time: baseline JPEGs and small PNGs."""

import sys
from collections.abc import Sequence

import numpy as np

from preprocessors.codecs import png_batch
from preprocessors.codecs.jpeg.batch import JpegBatch
from preprocessors.codecs.jpeg.colour import RUN
from preprocessors.codecs.options import Bytes, Decoding


class BatchDecoder:
    """`boxes` (N, 4) are as for `decode_region`. It does only what that would do without turning or shrinking.

    It leaves out the rows that need more than `most_bytes` of work space.
    """

    SPILL = RUN

    def __init__(
        self,
        files: Sequence[Bytes],
        indexes: Sequence[Bytes | None],
        boxes: np.ndarray,
        options: Decoding,
        most_bytes: int = sys.maxsize,
    ) -> None:
        self._files, self._boxes, self._options = files, boxes, options
        self._jpegs = JpegBatch(files, indexes, boxes, options, most_bytes)

    def decode(self, start: int, stop: int, addresses: np.ndarray, out: np.ndarray | None = None) -> int:
        """Decode rows from `start` on, and return the first that is not done, which may be `start` itself.

        `addresses` (N,) gets where each one's HWC pixels are, until this thread's next call. JPEGs go back to back
        into `out`, if given, and may write `SPILL` pixels past their end.
        """
        if (end := self._jpegs.decode(start, stop, addresses, out)) > start:
            return end
        return png_batch.decode(self._files, self._boxes, self._options, start, stop, addresses)


def is_decoded_alone(file: Bytes, options: Decoding) -> bool:
    """Whether a `BatchDecoder` is sure to leave it out."""
    return bytes(file[:2]) != b"\xff\xd8" and png_batch.inflated(file, options) is None
