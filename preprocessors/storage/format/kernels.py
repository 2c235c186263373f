"""Find rows in the Arrow buffers of mapped shards, check them, and copy their small values out.

`steps` has a line for each buffer that the schema allows, parents first. `tables[shard]` is the address
of an int64 table that says where these buffers lie in that shard. `layout` builds both. Everything read
through those addresses is untrusted.
"""

import numpy as np

from preprocessors.jit import helper, kernel
from preprocessors.simd import copy_bytes
from preprocessors.storage.format.native import call_hash, load_int32, load_int64, load_uint8, set_flag

# Columns of `steps`. A row's items are those its PARENT's offsets give (or the row itself, for -1), times SCALE.
PARENT, SCALE, BITS, IS_OFFSETS = range(4)
# Columns of a shard's table, which has a line per step. Offsets may not exceed LIMIT.
ADDRESS, ITEMS, LIMIT = range(3)
# Its extra, last line. MARK is the address of two numbers: where the shard has part of its digest, and that part.
CHECKSUMS, VERIFIED, MARK = range(3)
# What `gather` says of a row.
GOOD, NO_SUCH_ROW, NOT_MAPPED, DAMAGED, NO_IMAGE, TOO_LARGE = range(6)
TEXT = -1  # in place of a count of items


@helper
def _entry(table: int, step: int, field: int) -> int:
    return load_int64(table + (step * 3 + field) * 8)


@helper
def _offset(address: int, bits: int, item: int) -> int:
    return load_int64(address + item * 8) if bits == 64 else load_int32(address + item * 4)


@helper
def _find_spans(steps: np.ndarray, tables: np.ndarray, rows: np.ndarray, status: np.ndarray) -> np.ndarray:
    """For each step and row, the first and the end item: proven to lie in the buffer, and empty if there is none."""
    spans = np.zeros((len(steps), len(rows), 2), np.int64)
    # With rows in the inner loop their cache misses overlap.
    for step in range(len(steps)):
        parent, scale = steps[step, PARENT], steps[step, SCALE]
        for i in range(len(rows)):
            if status[i] != GOOD or _entry(tables[i], step, ADDRESS) == 0:
                continue
            first, end = rows[i], rows[i] + 1
            if parent >= 0:
                offsets = _entry(tables[i], parent, ADDRESS)
                if offsets == 0:
                    continue
                first = _offset(offsets, steps[parent, BITS], spans[parent, i, 0])
                end = _offset(offsets, steps[parent, BITS], spans[parent, i, 1] - 1)
            items = _entry(tables[i], step, ITEMS) - steps[step, IS_OFFSETS]
            if 0 <= first <= end and (end <= items if scale <= 1 else end <= items // scale) and items >= 0:
                spans[step, i, 0], spans[step, i, 1] = first * scale, end * scale + steps[step, IS_OFFSETS]
            else:
                status[i] = DAMAGED
    return spans


@helper
def _checksum(steps: np.ndarray, table: int, spans: np.ndarray, i: int, hasher: int) -> int:
    value = 0
    for step in range(len(steps)):
        if spans[step, i, 1] > spans[step, i, 0]:
            start, stop = spans[step, i, 0] * steps[step, BITS] >> 3, spans[step, i, 1] * steps[step, BITS] + 7 >> 3
            value = call_hash(hasher, _entry(table, step, ADDRESS) + start, stop - start, value)
    return value


@helper
def _offsets_are_sound(steps: np.ndarray, table: int, spans: np.ndarray, i: int) -> bool:
    """pyarrow follows the offsets within a nested value unchecked, and anyone can forge a checksum."""
    for step in range(len(steps)):
        if steps[step, IS_OFFSETS]:
            previous = 0
            for item in range(spans[step, i, 0], spans[step, i, 1]):
                offset = _offset(_entry(table, step, ADDRESS), steps[step, BITS], item)
                if not previous <= offset <= _entry(table, step, LIMIT):
                    return False
                previous = offset
    return True


@kernel
def checksums(steps: np.ndarray, tables: np.ndarray, rows: np.ndarray, hasher: int) -> np.ndarray:
    """The checksums of `rows`, each in the shard whose table is at the same place in `tables`."""
    spans = _find_spans(steps, tables, rows, np.zeros(len(rows), np.int64))
    values = np.zeros(len(rows), np.int64)
    for i in range(len(rows)):
        values[i] = _checksum(steps, tables[i], spans, i, hasher)
    return values


@helper
def _has_its_digest(table: int, last_line: int) -> bool:
    """Shows another shard written over this one. Unlike a look at the file, it is quick enough for every row."""
    mark = _entry(table, last_line, MARK)
    return load_int64(load_int64(mark)) == load_int64(mark + 8)


@helper
def _shard_of(starts: np.ndarray, row: int) -> int:
    shard, count = 0, len(starts) - 1
    while count > 1:
        half = count >> 1
        shard += half if starts[shard + half] <= row else 0
        count -= half
    return shard


@helper
def _verify(
    steps: np.ndarray, tables: np.ndarray, rows: np.ndarray, spans: np.ndarray, status: np.ndarray, hasher: int
) -> None:
    for i in range(len(rows)):
        if status[i] == GOOD and not _has_its_digest(tables[i], len(steps)):
            status[i] = DAMAGED
        if status[i] == GOOD and not load_uint8(_entry(tables[i], len(steps), VERIFIED) + rows[i]):
            stored = load_int64(_entry(tables[i], len(steps), CHECKSUMS) + rows[i] * 8)
            if stored == _checksum(steps, tables[i], spans, i, hasher) and _offsets_are_sound(
                steps, tables[i], spans, i
            ):
                set_flag(_entry(tables[i], len(steps), VERIFIED) + rows[i])
            else:
                status[i] = DAMAGED


@helper
def _find_images(
    images: np.ndarray, tables: np.ndarray, spans: np.ndarray, status: np.ndarray, max_pixels: float
) -> np.ndarray:
    """For raw images `Pixels.views`; for files the same, but with the header in columns 1 to 3."""
    views = np.zeros((len(images), len(tables), 6), np.int64)
    for k in range(len(images)):
        data, header, channels = images[k, 0], images[k, 1], images[k, 2]
        for i in range(len(tables)):
            size = spans[data, i, 1] - spans[data, i, 0]
            if status[i] != GOOD:
                continue
            if size == 0 or spans[header, i, 1] == 0:
                status[i] = NO_IMAGE
                continue
            at = _entry(tables[i], header, ADDRESS) + spans[header, i, 0] * 8
            height, width, third = load_int64(at), load_int64(at + 8), load_int64(at + 16)
            view = views[k, i]
            view[0], view[1], view[2] = _entry(tables[i], data, ADDRESS) + spans[data, i, 0], height, width
            view[3], view[4], view[5] = width * channels if channels else third, channels, 1
            if not (0 < height < 1 << 30 and 0 < width < 1 << 30):
                status[i] = DAMAGED
            elif channels:
                status[i] = GOOD if third == channels and height * width * channels == size else DAMAGED
            elif not 1 <= third <= 8:
                status[i] = DAMAGED
            elif height * width > max_pixels:
                status[i] = TOO_LARGE
    return views


@helper
def _copy_values(
    values: np.ndarray, steps: np.ndarray, tables: np.ndarray, spans: np.ndarray, status: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The good rows' items, one column after another, and where each column starts and stops."""
    size = 0
    for k in range(len(values)):
        step, count = values[k, 0], values[k, 1]
        for i in range(len(tables)):
            items = spans[step, i, 1] - spans[step, i, 0]
            if status[i] == GOOD and count != TEXT and items != count:
                status[i] = DAMAGED
            size += items * (steps[step, BITS] + 7 >> 3) + 1
    copied = np.empty(size + 8 * len(values), np.uint8)
    bounds = np.zeros((len(values), 2), np.int64)
    at = 0
    for k in range(len(values)):
        step = values[k, 0]
        width = steps[step, BITS] >> 3
        at = bounds[k, 0] = at + 7 & -8
        for i in range(len(tables)):
            if status[i] != GOOD:
                continue
            address, first, end = _entry(tables[i], step, ADDRESS), spans[step, i, 0], spans[step, i, 1]
            if width:
                copy_bytes(np.int64(copied.ctypes.data) + at, address + first * width, (end - first) * width)
                at += (end - first) * width
            else:
                for bit in range(first, end):
                    copied[at] = load_uint8(address + (bit >> 3)) >> (bit & 7) & 1
                    at += 1
            if values[k, 1] == TEXT:
                copied[at] = 0
                at += 1
        bounds[k, 1] = at
    return copied, bounds


@kernel
def gather(
    rows: np.ndarray,
    starts: np.ndarray,
    shard_tables: np.ndarray,
    steps: np.ndarray,
    images: np.ndarray,
    values: np.ndarray,
    max_pixels: float,
    hasher: int,
) -> tuple[int, np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Everything about a batch in one call, since each call has to win the GIL back.

    `images` lists (step of the data, step of the header, channels or 0 for files). `values` lists the
    columns to copy as (step, items in a row); TEXT has any number, and a zero byte after each row.
    Returns the number of rows that are not GOOD; each row's status, shard and row within it;
    and the results of `_find_spans`, `_find_images` and `_copy_values`.
    """
    places = np.zeros((4, len(rows)), np.int64)
    status, shards, inner, tables = places[0], places[1], places[2], places[3]
    for i in range(len(rows)):
        if 0 <= rows[i] < starts[-1]:
            shards[i] = _shard_of(starts, rows[i])
            inner[i], tables[i] = rows[i] - starts[shards[i]], shard_tables[shards[i]]
            status[i] = GOOD if tables[i] else NOT_MAPPED
        else:
            status[i] = NO_SUCH_ROW
    spans = _find_spans(steps, tables, inner, status)
    _verify(steps, tables, inner, spans, status, hasher)
    views = _find_images(images, tables, spans, status, max_pixels)
    copied, bounds = _copy_values(values, steps, tables, spans, status)
    failed = 0
    for i in range(len(rows)):
        failed += status[i] != GOOD
    return failed, places, spans, views, copied, bounds


@kernel
def identify(
    rows: np.ndarray, tables: np.ndarray, files: np.ndarray, steps: np.ndarray, image: np.ndarray, hasher: int
) -> tuple[np.ndarray, np.ndarray]:
    """Check files that came from elsewhere against their rows' checksums, without reading the stored ones.

    `files` lists (address, size), and `image` is one line of what `gather` takes as `images`. Returns each file's
    header, or zeros if it is not its row's, and the result of `_find_spans`.
    """
    status, data = np.zeros(len(rows), np.int64), image[0, 0]
    spans = _find_spans(steps, tables, rows, status)
    table = np.zeros((len(steps), 3), np.int64)
    for i in range(len(rows)):
        if status[i] == GOOD and spans[data, i, 1] - spans[data, i, 0] == files[i, 1]:
            for step in range(len(steps)):
                table[step, ADDRESS] = _entry(tables[i], step, ADDRESS)
            table[data, ADDRESS] = files[i, 0] - spans[data, i, 0]
            is_stored = table[data, ADDRESS] == _entry(tables[i], data, ADDRESS)
            if is_stored and load_uint8(_entry(tables[i], len(steps), VERIFIED) + rows[i]):
                continue
            stored = load_int64(_entry(tables[i], len(steps), CHECKSUMS) + rows[i] * 8)
            if stored == _checksum(steps, np.int64(table.ctypes.data), spans, i, hasher):
                continue
        status[i] = DAMAGED
    views = _find_images(image, tables, spans, status, np.inf)
    headers = np.zeros((len(rows), 3), np.int64)
    for i in range(len(rows)):
        for k in range(3 if status[i] == GOOD else 0):
            headers[i, k] = views[0, i, 1 + k]
    return headers, spans
