"""The twin of `cpu/tone.py`. For the curves that depend on the image, earlier launches measure each plane."""

import torch
import triton
import triton.language as tl

from preprocessors.gpu import planes
from preprocessors.gpu.planes import OPTIONS, TO_BYTE, build_table, in_range, locate
from preprocessors.gpu.tiles import TYPES, limit
from preprocessors.ops.alpha import STRETCH_BIAS
from preprocessors.ops.pixels import Upload, Work
from preprocessors.ops.tones import Curve

SOLARIZE, POSTERIZE, AUTOCONTRAST, EQUALIZE, PERMUTE, PIL_AUTOCONTRAST, BRIGHTEN_DARKS = map(
    tl.constexpr, map(int, Curve)
)
_BIAS = tl.constexpr(STRETCH_BIAS)


def launch(work: Work, upload: Upload) -> None:
    values, blocks = build_table(work)
    table, curve, count = upload(values), work.op.curve, len(values) * work.form.channels
    grid, args = (count * blocks,), (blocks, work.form.channels, TYPES[work.form.dtype], int(curve), planes.BLOCK)
    if curve is Curve.EQUALIZE:
        settings = torch.zeros(count * 256, dtype=torch.int64, device=table.device)
        measure[grid](table, settings, *args, **OPTIONS)
        fill_equalizer[(count,)](settings, **OPTIONS)
    elif curve in (Curve.AUTOCONTRAST, Curve.PIL_AUTOCONTRAST):
        settings = torch.full((count * 2,), torch.inf, dtype=torch.float32, device=table.device)
        measure[grid](table, settings, *args, **OPTIONS)
    else:
        settings = upload(work.op.settings(work.params, work.form))
    tone[grid](table, settings, *args, **OPTIONS)


@triton.jit(do_not_specialize=["blocks", "channels"])
def measure(
    table: tl.tensor,
    settings: tl.tensor,
    blocks: tl.tensor,
    channels: tl.tensor,
    TYPE: tl.constexpr,
    CURVE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Gather each plane's histogram, or else its least value and the negative of its largest."""
    plane, start = (tl.program_id(0) // blocks).to(tl.int64), (tl.program_id(0) % blocks).to(tl.int64) * BLOCK
    source, _, count = locate(table, plane // channels, TYPE)
    if start < count:
        at = start + tl.arange(0, BLOCK)
        x = tl.load(source + plane % channels * count + tl.minimum(at, count - 1))
        if CURVE == EQUALIZE:
            levels, excess = tl.arange(0, 256), tl.maximum(start + BLOCK - count, 0)
            found = tl.histogram(tl.where(at < count, _level(x), 0), 256) - tl.where(levels == 0, excess, 0)
            tl.atomic_add(settings + 256 * plane + levels, found, found > 0, sem="relaxed")
        else:
            tl.atomic_min(settings + 2 * plane, tl.min(x.to(tl.float32)), sem="relaxed")
            tl.atomic_min(settings + 2 * plane + 1, -tl.max(x.to(tl.float32)), sem="relaxed")


@triton.jit
def fill_equalizer(histograms: tl.tensor) -> None:
    """Replace each histogram with the level that each of the 256 becomes."""
    levels = tl.arange(0, 256)
    entries = histograms + 256 * tl.program_id(0).to(tl.int64) + levels
    counts = tl.load(entries)
    below = tl.cumsum(counts) - counts
    step = tl.max(tl.where(counts > 0, below, 0)) // 255
    tl.store(entries, tl.where(step > 0, tl.minimum((below + step // 2) // tl.maximum(step, 1), 255), levels))


@triton.jit(do_not_specialize=["blocks", "channels"])
def tone(
    table: tl.tensor,
    settings: tl.tensor,
    blocks: tl.tensor,
    channels: tl.tensor,
    TYPE: tl.constexpr,
    CURVE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    plane, start = (tl.program_id(0) // blocks).to(tl.int64), (tl.program_id(0) % blocks).to(tl.int64) * BLOCK
    source, target, count = locate(table, plane // channels, TYPE)
    if start < count:
        WHITE: tl.constexpr = 255.0 if TYPE.is_int() else 1.0
        at, channel = start + tl.arange(0, BLOCK), plane % channels
        origin = tl.load(settings + plane).to(tl.int64) if CURVE == PERMUTE else channel
        x = tl.load(source + origin * count + at, at < count, 0)
        if CURVE == SOLARIZE:
            x = x.to(tl.float32)
            x = tl.where(x < tl.load(settings + plane), x, WHITE - x)
        elif CURVE == POSTERIZE:
            levels = tl.load(settings + plane)
            if TYPE.is_int():
                x = x.to(tl.int32) & -(256 // levels.to(tl.int32))
            else:
                x = limit(tl.floor(x * levels), 0.0, levels - 1) * tl.div_rn(1.0, levels)
        elif CURVE == AUTOCONTRAST:
            least, most = tl.load(settings + 2 * plane), -tl.load(settings + 2 * plane + 1)
            spread = tl.where(least < most, (most - least) * (1 / WHITE), 1.0)
            x = x.to(tl.float32) - tl.where(least < most, least, 0.0)
            x = in_range(tl.div_rn(x, tl.broadcast_to(spread, x.shape)), TYPE)
        elif CURVE == PIL_AUTOCONTRAST:
            least, most = (
                tl.load(settings + 2 * plane).to(tl.float64),
                -tl.load(settings + 2 * plane + 1).to(tl.float64),
            )
            scale = 255 / tl.maximum(most - least, 1.0)
            x = tl.where(least < most, limit(x.to(tl.float64) * scale - least * scale + _BIAS, 0.0, 255.0), x).to(
                tl.int32
            )
        elif CURVE == BRIGHTEN_DARKS:
            x = x.to(tl.int32)
            x = tl.where(x < 128, x + tl.load(settings + plane).to(tl.int32), x)
        elif CURVE == EQUALIZE:
            x = tl.load(settings + 256 * plane + _level(x)).to(tl.int32)
            if not TYPE.is_int():
                x = x.to(tl.float32) * (1 / 255)
        tl.store(target + channel * count + at, x.to(TYPE), at < count)


@triton.jit
def _level(x: tl.tensor) -> tl.tensor:
    """Floats outside 0..1 wrap, so that any of them stays inside a table."""
    return x.to(tl.int32) if x.dtype.is_int() else (x * TO_BYTE).to(tl.int32) & 255
