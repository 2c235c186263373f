"""Which source pixels each output pixel of a `Window` reads along one axis, and with what weights."""

import math
from typing import Any

import numpy as np

from preprocessors.jit import helper, kernel, subroutine
from preprocessors.ops.geometry import Border, Filter
from preprocessors.ops.window import HIGH, LENGTH, LOW, MIRROR, OFFSET, RESIZED, SIZE, START, STEP

PADDING = -1


@kernel
def fill_reach(windows: np.ndarray, border: int, boxes: np.ndarray) -> None:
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
                margin = 2 * max(scale, 1.0) + 1  # the widest filter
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
    support = stretch * (2 if filter == Filter.BICUBIC else 1)
    most = 1 if picks else min(2 * math.ceil(support) + 1, count)

    spans, exact, bits = np.empty((resized, 2), np.int64), np.empty((resized, most), np.float64), 0
    if picks:
        _pick(spans, exact, length, filter)
    else:
        largest = _weigh(spans, exact, count, scale, shift, stretch, support, filter, antialias)
        while rounds and bits < 22 and int(0.5 + largest * (2 << bits)) < 2**15:
            bits += 1

    firsts, weights = np.empty(size, np.int64), np.empty((size, most), np.float32)
    fixed, mirror, taps, begin, end = weights.view(np.int16), window[MIRROR], 1, count, 0
    for i in range(size):
        j = firsts[i] = unpadded(window[OFFSET] + window[STEP] * i, window[LOW], window[HIGH], border)
        if j != PADDING:
            taps, begin, end = max(taps, spans[j, 1] - spans[j, 0]), min(begin, spans[j, 0]), max(end, spans[j, 1])
    for i in range(size):
        j = firsts[i]
        first = 0 if j == PADDING else min(spans[j, 0], end - taps)  # spare taps weigh 0 and stay in bounds
        low, high = (0, 0) if j == PADDING else (spans[j, 0] - first, spans[j, 1] - first)
        for k in range(taps):
            weight, place = exact[j, k - low] if low <= k < high else 0.0, taps - 1 - k if mirror else k
            if rounds:
                fixed[i, place] = int(weight * (1 << bits) + math.copysign(0.5, weight))
            else:
                weights[i, place] = weight
        if rounds:
            fixed[i, taps] = 0
        if j != PADDING:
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
def _pick(spans: np.ndarray, weights: np.ndarray, length: int, filter: int) -> None:
    resized = len(spans)
    scale = np.float32(length) / np.float32(resized)  # single precision decides the ties, as in torch
    half = 0.5 if filter == Filter.NEAREST_EXACT else 0.0
    for i in range(resized):
        spans[i, 0] = i if length == resized else min(int(np.float32((i + half) * scale)), length - 1)
        spans[i, 1], weights[i, 0] = spans[i, 0] + 1, 1.0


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
    """Fill in normalised weights, and return the largest."""
    largest, per_pixel, a = 0.0, 1 / stretch, -0.5 if antialias else -0.75
    for i in range(len(spans)):
        centre, total = shift + scale * (i + 0.5), 0.0
        low, high = math.floor(centre - support + 0.5), math.floor(centre + support + 0.5)
        first, end = min(max(low, 0), count - 1), min(high, count)
        if antialias:  # it drops the taps beyond the edge; otherwise they land on the edge pixel
            low, high = first, end
        weight = 0.0
        for j in range(low, high):
            x = abs((j - centre + 0.5) * per_pixel)
            if filter == Filter.BILINEAR:
                weight += max(1 - x, 0.0)
            else:
                weight += ((a + 2) * x - (a + 3)) * x * x + 1 if x < 1 else (((x - 5) * x + 8) * x - 4) * a * (x < 2)
            if first <= j < end - 1 or j == high - 1:
                weights[i, min(j, end - 1) - first], total, weight = weight, total + weight, 0.0
        for k in range(end - first):
            weights[i, k] /= total
            largest = max(largest, weights[i, k])
        spans[i, 0], spans[i, 1] = first, end
    return largest
