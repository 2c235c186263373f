"""Launch the ops of `blend.py` and `tone.py`, whichever each row has. A program takes one block of each plane.

Contrast and some curves depend on the whole image, which a first launch measures.
"""

from typing import Any

import numpy as np
import triton
import triton.language as tl

from preprocessors.gpu.blend import blend
from preprocessors.gpu.queue import Queue
from preprocessors.gpu.tiles import TYPES
from preprocessors.gpu.tone import apply_curve, measure_plane
from preprocessors.images import ADDRESS, HEIGHT, WIDTH
from preprocessors.jit import brief_kernel
from preprocessors.ops.alpha import is_pillows
from preprocessors.ops.blends import Adjustment, Blend, Grey
from preprocessors.ops.pixels import Work
from preprocessors.ops.tones import Curve

BLOCK = 1024
# Only torchvision's own multiply-adds round once. Without a limit of its own, the assembler spills to stay at 48.
_OPTIONS = {"num_warps": 8, "enable_fp_fusion": False, "maxnreg": 64}

# A row of the table is int64: two addresses, the pixels in a plane, the op's `Curve` or else BLEND, whether it needs
# measuring, and the result's channels. Then come a blend's turns and its float64 sum of greys, or where the histograms
# start. The rest is float32: a blend's turns, or two numbers for each channel.
SOURCE, TARGET, COUNT, CURVE, MEASURED, CHANNELS, TURNS, TOTAL, HISTOGRAMS, NUMBERS = map(tl.constexpr, range(10))
BLEND = tl.constexpr(-1)
_STRETCHES = Curve.AUTOCONTRAST, Curve.PIL_AUTOCONTRAST
_CONTRAST, _HUE = Adjustment.CONTRAST.value, Adjustment.HUE.value


def variant(work: Work) -> tuple[Any, ...]:
    return work.form.dtype, work.form.channels, getattr(work.op, "as_pil", is_pillows(work.form))


def launch_together(works: list[Work], queue: Queue) -> None:
    dtype, channels, as_pil = variant(works[0])
    sources = np.concatenate([work.sources for work in works])
    all_turns = [work.op.turns(work.params) if isinstance(work.op, Blend) else None for work in works]
    width = max(channels, *(2 * turns.shape[1] for turns in all_turns if turns is not None), 1)
    table = np.zeros((len(sources), NUMBERS.value + width), np.int64)
    table[:, SOURCE.value] = sources[:, ADDRESS]
    table[:, TARGET.value] = np.concatenate([work.targets for work in works])[:, ADDRESS]
    table[:, COUNT.value] = counts = sources[:, HEIGHT] * sources[:, WIDTH]
    numbers, end, bins, measures = table[:, NUMBERS.value :].view(np.float32), 0, 0, False
    for (op, form, own, _, params), turns in zip(works, all_turns, strict=True):
        rows = slice(end, end := end + len(own))
        if turns is not None:
            measured = _fill_turns(numbers[rows], turns, as_pil)
            after = op.channels if isinstance(op, Grey) else channels
            table[rows, CURVE.value : TOTAL.value] = BLEND.value, measured, after, turns.shape[1]
        else:
            measured = (curve := op.curve) is Curve.EQUALIZE or curve in _STRETCHES
            table[rows, CURVE.value : CHANNELS.value] = curve.value, measured
            if curve is Curve.EQUALIZE:
                table[rows, HISTOGRAMS.value] = np.arange(
                    bins, bins := bins + 256 * channels * len(own), 256 * channels
                )
            elif measured:
                numbers[rows] = np.inf
            else:
                numbers[rows, : 2 * channels : 2] = op.settings(params, form)
        measures |= measured
    blocks = -(-int(counts.max()) // BLOCK)
    tables = queue.upload(table), queue.upload(np.zeros(bins or 1, np.int64))
    arguments = *tables, table.shape[1], blocks, channels, TYPES[dtype], as_pil, BLOCK
    for measuring in (True, False) if measures else (False,):
        queue.launch(recolour, (len(table) * blocks,), *arguments, measuring, **_OPTIONS)


@brief_kernel
def _fill_turns(numbers: np.ndarray, turns: np.ndarray, as_pil: bool) -> bool:
    """A turn is the adjustment, its factor and 1 less that. Returns whether any is contrast."""
    contrasts = False
    for row in range(len(turns)):
        for i in range(turns.shape[1]):
            adjustment, factor = turns[row, i, 0], turns[row, i, 1]
            if as_pil and adjustment == _HUE:  # float32 could round a shift up to the next whole one
                factor = np.trunc(factor * 255)
            numbers[row, 3 * i], numbers[row, 3 * i + 1], numbers[row, 3 * i + 2] = adjustment, factor, 1 - factor
            contrasts |= adjustment == _CONTRAST
    return contrasts


@triton.jit(do_not_specialize=["columns", "blocks", "channels"])
def recolour(
    table: tl.tensor,
    histograms: tl.tensor,
    columns: tl.tensor,
    blocks: tl.tensor,
    channels: tl.tensor,
    TYPE: tl.constexpr,
    AS_PIL: tl.constexpr,
    BLOCK: tl.constexpr,
    MEASURING: tl.constexpr,
) -> None:
    row = table + (tl.program_id(0) // blocks).to(tl.int64) * columns
    start, count = (tl.program_id(0) % blocks).to(tl.int64) * BLOCK, tl.load(row + COUNT)
    if (start < count) & ((tl.load(row + MEASURED) != 0) | (not MEASURING)):
        source = tl.load(row + SOURCE).to(tl.pointer_type(TYPE)) + start
        target = tl.load(row + TARGET).to(tl.pointer_type(TYPE)) + start
        curve, numbers = tl.load(row + CURVE).to(tl.int32), (row + NUMBERS).to(tl.pointer_type(tl.float32))
        block = (tl.arange(0, BLOCK), tl.minimum(count - start, BLOCK).to(tl.int32), count)
        if curve == BLEND:
            recipe = (numbers, tl.load(row + TURNS).to(tl.int32), (row + TOTAL).to(tl.pointer_type(tl.float64)))
            blend(source, target, block, recipe, channels, tl.load(row + CHANNELS), AS_PIL, MEASURING)
        else:
            histogram, channel = histograms + tl.load(row + HISTOGRAMS), tl.zeros((), tl.int64)
            while channel < channels:
                settings = (curve, numbers + 2 * channel, histogram + 256 * channel)
                if MEASURING:
                    measure_plane(source + channel * count, block, settings)
                else:
                    apply_curve(source, target, channel, block, settings, AS_PIL)
                channel += 1
