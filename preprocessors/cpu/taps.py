"""Which source pixels each output pixel of a `Window` reads along one axis, and with what weights."""

import math
from typing import Any

import numpy as np

from preprocessors.jit import brief_kernel, helper, subroutine
from preprocessors.ops.geometry import COSINE, SUPPORTS, Border, Filter
from preprocessors.ops.window import HIGH, LENGTH, LOW, MIRROR, OFFSET, RESIZED, SIZE, START, STEP, TIES, Ties

PADDING = -1
_WEIGHED_WHOLE = 1 << 16


@brief_kernel
def fill_reach(windows: np.ndarray, filter: int, border: int, boxes: np.ndarray) -> None:
    """Fill `boxes` (N, 4) with a top, left, height and width that cover every source pixel that is read."""
    for row in range(len(boxes)):
        for axis in range(2):
            window = windows[:, row, axis]
            low, high, length, resized = window[LOW], window[HIGH], window[LENGTH], window[RESIZED]
            far = window[OFFSET] + window[STEP] * (window[SIZE] - 1)
            first, last = min(window[OFFSET], far), max(window[OFFSET], far)
            if border >= Border.REFLECT and (first < low or last >= high):
                first, last = low, high - 1
            first, end = min(max(first, low), high - 1), min(max(last, low), high - 1) + 1
            if length != resized:
                scale = length / resized
                margin = max(SUPPORTS[filter], 2.0) * max(scale, 1.0) + 1
                first, end = max(int(first * scale - margin), 0), min(int(end * scale + margin) + 1, length)
            boxes[row, axis] = window[START] + (length - end if window[MIRROR] else first)
            boxes[row, axis + 2] = end - first


@subroutine
def axis_taps(window: np.ndarray, shrink: int, filter: int, antialias: bool, border: int, rounds: bool) -> Any:
    """Return (firsts, weights, taps, bits, begin, end) for a source reduced `shrink` times.

    Output pixel i reads `taps` pixels from begin + firsts[i], weighted by weights[i]; or firsts[i] is PADDING.
    No pixel outside begin..end is read. With `rounds`, each row of weights holds int16 instead:
    torchvision's fixed-point weights with `bits` fractional bits, and then a 0.
    """
    start, length, resized, size = window[START], window[LENGTH], window[RESIZED], window[SIZE]
    origin = start // shrink
    count = (start + length + shrink - 1) // shrink - origin
    scale = length / resized / shrink
    shift = origin + count - (start + length) / shrink if window[MIRROR] else start / shrink - origin
    picks = filter <= Filter.NEAREST_EXACT or (length == resized and shrink == 1)
    stretch = max(scale, 1.0) if antialias else 1.0
    support = stretch * SUPPORTS[filter]
    most = 1 if picks else min(math.ceil(2 * support) + 1, count)

    firsts, weights = np.empty(size, np.int64), np.empty((size, most), np.float32)
    offset, step, low, high = window[OFFSET], window[STEP], window[LOW], window[HIGH]
    skipped, last = resized - 1, 0
    for i in range(size):
        j = firsts[i] = unpadded(offset + step * i, low, high, border)
        skipped, last = (skipped, last) if j == PADDING else (min(skipped, j), max(last, j))
    # `bits` depends on every weight of the axis. But a sliver's long side can become millions of pixels.
    skipped, weighed = (0, resized) if resized <= _WEIGHED_WHOLE else (skipped, max(last + 1 - skipped, 1))

    spans, exact, bits = np.empty((2, weighed), np.int64), np.empty((most + 1, weighed), np.float64), 0
    if picks:
        _pick(spans, exact, skipped, length, resized, filter, window[TIES])
    else:
        largest = _weigh(spans, exact, count, scale, shift + scale * skipped, stretch, support, filter, antialias)
        while rounds and bits < 22 and int(0.5 + largest * (2 << bits)) < 2**15:
            bits += 1

    fixed, mirror, taps, begin, end = weights.view(np.int16), window[MIRROR], 1, count, 0
    for i in range(size):
        if firsts[i] != PADDING:
            first, last = spans[0, np.uint64(firsts[i] - skipped)], spans[1, np.uint64(firsts[i] - skipped)]
            taps, begin, end = max(taps, last - first), min(begin, first), max(end, last)
    for i in range(size):
        j = np.uint64(max(firsts[i] - skipped, 0))  # any weights do for padding
        first = min(spans[0, j], end - taps)  # spare taps weigh 0 and stay in bounds
        early = spans[0, j] - first
        for k in range(taps):
            weight, place = (
                exact[np.uint64(k - early), j] if k >= early else 0.0,
                np.uint64(taps - 1 - k if mirror else k),
            )
            if rounds:
                fixed[i, place] = int(weight * (1 << bits) + math.copysign(0.5, weight))
            else:
                weights[i, place] = weight
        if rounds:
            fixed[i, np.uint64(taps)] = 0
        if firsts[i] != PADDING:
            firsts[i] = end - taps - first if mirror else first - begin
    if mirror:
        begin, end = count - end, count - begin
    return firsts, weights, taps, bits, origin + begin, origin + end


@helper
def unpadded(index: int, low: int, high: int, border: int) -> int:
    """The pixel in low..high that shows at `index`, or PADDING."""
    if low <= index < high:
        return index
    if border == Border.CONSTANT:
        return PADDING
    if border == Border.EDGE or high - low == 1:
        return min(max(index, low), high - 1)
    doubled = 1 if border == Border.SYMMETRIC else 0  # whether the edge pixel appears twice
    period = 2 * (high - low - 1 + doubled)
    phase = (index - low) % period
    return low + (phase if phase < high - low else period - doubled - phase)


@helper
def _pick(
    spans: np.ndarray, weights: np.ndarray, skipped: int, length: int, resized: int, filter: int, ties: int
) -> None:
    scale, step = np.float32(length) / np.float32(resized), length / resized
    half = 0.5 if filter == Filter.NEAREST_EXACT else 0.0
    shift, summed = np.float32(0.5 if ties == Ties.SHIFTED else 0.0), step / 2
    for _ in range(skipped if ties == Ties.SUMMED else 0):
        summed += step
    for i in range(spans.shape[1]):
        j = skipped + i
        picked = int(summed) if ties == Ties.SUMMED else int(np.float32((j + half) * scale - shift) + shift)
        spans[0, i] = j if length == resized else min(picked, length - 1)
        spans[1, i], weights[0, i], summed = spans[0, i] + 1, 1.0, summed + step


@helper
def _weigh(
    spans: np.ndarray,
    weights: np.ndarray,
    count: int,
    scale: float,
    shift: float,
    stretch: float,
    support: float,
    filter: int,
    antialias: bool,
) -> float:
    """Fill in normalised weights, a line for each tap, and return the largest. The last line is spare.

    The loops run along the lines, without branches, so that LLVM vectorises them.
    """
    (most, resized), totals = weights[:-1].shape, weights[-1]
    per_pixel, cubic, a = 1 / stretch, filter == Filter.BICUBIC, -0.5 if antialias else -0.75
    for i in range(resized):
        centre = shift + scale * (i + 0.5)
        spans[0, i] = min(max(math.floor(centre - support + 0.5), 0), count - 1)
        spans[1, i], totals[i] = min(math.floor(centre + support + 0.5), count), 0.0
    for k in range(most if filter >= Filter.LANCZOS else 0):
        for i in range(resized):
            j = spans[0, i] + k
            weight = _windowed((j - (shift + scale * (i + 0.5)) + 0.5) * per_pixel, filter)
            weights[k, i] = weight if j < spans[1, i] else 0.0
            totals[i] += weights[k, i]
    for k in range(0 if filter >= Filter.LANCZOS else most):
        for i in range(resized):
            j = spans[0, i] + k
            weight = _filtered((j - (shift + scale * (i + 0.5)) + 0.5) * per_pixel, cubic, a)
            weights[k, i] = weight if j < spans[1, i] else 0.0
            totals[i] += weights[k, i]
    for i in range(0 if antialias else resized):  # without it, taps beyond the edge land on the edge pixel
        if spans[0, i] == 0 or spans[1, i] == count:
            for j in (-2, -1, count, count + 1):
                weight = _filtered(j - (shift + scale * (i + 0.5)) + 0.5, cubic, a)
                weights[0 if j < 0 else spans[1, i] - 1 - spans[0, i], i] += weight
                totals[i] += weight
    for k in range(most):
        for i in range(resized):
            weights[k, i] /= totals[i]
    bits, largest = weights.view(np.int64), 0  # positive floats compare as their bits do, which LLVM can vectorise
    for k in range(most):
        for i in range(resized):
            largest = max(largest, bits[k, i])
    bits[most, 0] = largest
    return totals[0]


@helper
def _filtered(distance: float, cubic: bool, a: float) -> float:
    x = abs(distance)
    near, far = ((a + 2) * x - (a + 3)) * x * x + 1, (((x - 5) * x + 8) * x - 4) * a
    return (near if x < 1 else far if x < 2 else 0.0) if cubic else max(1 - x, 0.0)


@helper
def _windowed(distance: float, filter: int) -> float:
    """Lanczos, box and Hamming, which only Pillow's way of filtering has."""
    if filter == Filter.BOX:
        return 1.0 if -0.5 < distance <= 0.5 else 0.0
    x = max(abs(distance), 1e-4)
    if filter == Filter.HAMMING:
        half = _cosine(x / 2)
        return _cosine(x - 0.5) / (math.pi * x) * (0.08 + 0.92 * half * half) if x < 1 else 0.0
    third = _cosine(x / 3 - 0.5)  # the sine of a third of the angle
    return third * third * (9 - 12 * third * third) / (math.pi * x) ** 2 if x < 3 else 0.0


@helper
def _cosine(turns: float) -> float:
    """Of that many half turns."""
    total = 0.0
    for coefficient in COSINE:
        total = total * (turns * turns) + coefficient
    return total
