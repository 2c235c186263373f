"""Cut a rectangle of MCUs out of a JPEG, as a smaller JPEG, without decoding them.

The bits of each row are copied as they are. Only its first DC values are coded anew, as changes from the end of the
row before. Restart markers are dropped the same way, since libjpeg-turbo leaves its fast path when a file has them.
"""

import numpy as np

from preprocessors.codecs.jpeg.header import APP0, APP14, DHT, DQT, EOI, SOF0, SOF1, SOI, SOS, next_segment
from preprocessors.codecs.jpeg.huffman import CODES, MAX_WINDOW, SPEC, TABLE_SIZE, next_symbol
from preprocessors.codecs.jpeg.index import read_spacing, read_word
from preprocessors.codecs.jpeg.scan import SLACK, Scan, read_scan, unstuff
from preprocessors.codecs.jpeg.walk import DC_BITS, DC_MASK, LOST, POSITION_SHIFT, START, dc_change, restart, walk
from preprocessors.codecs.jpeg.words import CHUNK, copy_until_ff, get, peek, poke, put, top
from preprocessors.jit import helper, kernel

_INDEXED_WINDOW = 9  # short walks do not repay wider skip tables
# Walking costs about a third of decoding, so without an index a larger share of the picture is decoded whole.
_MAX_UNINDEXED_SHARE = 0.66
# libjpeg-turbo takes its fast path only while it has this many bytes ahead for each block of an MCU.
_READ_AHEAD = 512
PADDING = 10 * _READ_AHEAD + SLACK


@kernel
def splice(
    data: np.ndarray,
    index: np.ndarray,
    y: int,
    x: int,
    height: int,
    width: int,
    shrink: int,
    tables: np.ndarray,
    stream: np.ndarray,
    bits: np.ndarray,
    out: np.ndarray,
) -> tuple[int, int, int, int, int]:
    """Write to `out` a JPEG whose pixels in the given box are those of `data`, also when both are shrunk.

    Returns its length, and its top, left, height and width in the picture. The length is 0 if the file cannot be
    cut, or if that would not pay. `index` may be empty. `stream` and `bits` are work space.
    """
    declined = 0, 0, 0, 0, 0
    window = _INDEXED_WINDOW if len(index) else MAX_WINDOW
    scan = read_scan(data, tables, window)
    if not scan.start:
        return declined
    y, bottom = _cover(y, y + height, scan.height, scan.mcu_height, shrink)
    x, right = _cover(x, x + width, scan.width, scan.mcu_width, shrink)
    columns = -(-scan.width // scan.mcu_width)
    mcus = columns * -(-scan.height // scan.mcu_height)
    first = y // scan.mcu_height * columns + x // scan.mcu_width
    rows, across = -((y - bottom) // scan.mcu_height), -((x - right) // scan.mcu_width)

    spacing = read_spacing(index, len(data), mcus)
    if rows * across >= (mcus if spacing else _MAX_UNINDEXED_SHARE * mcus):
        return declined
    wanted = len(data)
    entry = (first + (rows - 1) * columns + across) // max(spacing, 1) + 1  # the first one after the box
    if 0 < entry * spacing < mcus:
        wanted = (read_word(index, entry) >> POSITION_SHIFT) // 8 + 1
    length = unstuff(data, scan, stream, wanted)
    if not length:
        return declined

    count = _copy_rows(stream, length, scan, tables, window, index, spacing, first, rows, across, columns, mcus, bits)
    if not count or 2 * (scan.start + count) + PADDING > len(out):
        return declined
    at = _stuff(bits, count, out, _write_header(data, scan, tables, bottom - y, right - x, out))
    poke(out, at, (0xFF00 | EOI) << 48)
    return at + _READ_AHEAD * scan.blocks, y, x, bottom - y, right - x


@helper
def _cover(start: int, stop: int, size: int, mcu: int, shrink: int) -> tuple[int, int]:
    """Widen a range of pixels to whole MCUs that hold all that its pixels depend on, within the picture."""
    margin = shrink if mcu > 8 else 0  # chroma upsampling reads one neighbour
    start = min(start // shrink * shrink - margin, size - 5 * shrink)  # and works otherwise in under 5 pixels
    stop = -(-stop // shrink) * shrink + margin
    start = max(start, 0) // mcu * mcu
    return start, min(-(-max(stop, start + 5 * shrink) // mcu) * mcu, size)


@helper
def _copy_rows(
    stream: np.ndarray,
    length: int,
    scan: Scan,
    tables: np.ndarray,
    window: int,
    index: np.ndarray,
    spacing: int,
    first: int,
    rows: int,
    across: int,
    columns: int,
    mcus: int,
    bits: np.ndarray,
) -> int:
    """Copy `rows` × `across` MCUs, from MCU `first`, to `bits`. Returns how many bytes they fill, or 0."""
    period = scan.interval * scan.blocks
    block, state = 0, START
    written, decoder_values = 0, START  # the DC values that a decoder of `bits` holds
    row, target, row_end = 0, first * scan.blocks, (first + across) * scan.blocks
    copy_from = -1  # where the bits that end at `target` begin; -1 while nothing is to be copied
    # One walk serves every stop: each component's first block in a run, then the run's end. A run is the part of a
    # row between restarts.
    while True:
        entry = min(target // scan.blocks, mcus - 1) // spacing if spacing else 0
        if entry * spacing * scan.blocks > block:
            block, state = entry * spacing * scan.blocks, read_word(index, entry)
        block, state = target, walk(stream, length, scan, tables, window, state, block, target)
        if state == LOST:
            return 0
        position, slot = state >> POSITION_SHIFT, block % scan.blocks
        if copy_from >= 0:
            if position < copy_from or (written + position - copy_from) // 8 + SLACK > len(bits):
                return 0
            written = _append(bits, written, stream, copy_from, position)
            decoder_values = decoder_values if slot else state
        if row == rows:
            _append_word(bits, written, np.int64(-1))  # the last byte is padded with ones
            return (written + 7) // 8
        if block == row_end:
            row, copy_from = row + 1, -1
            row_end += columns * scan.blocks
            # Without an index, only walking to the end shows that the file is not cut off.
            target = row_end - across * scan.blocks if row < rows else block if spacing else mcus * scan.blocks
            continue

        values = state
        if period and block and block % period == 0:
            position, values = restart(position), START
        component = scan.components >> 2 * slot & 3
        table = (scan.selectors >> 8 * component + 4 & 3) * TABLE_SIZE
        word = peek(stream, position)
        found = next_symbol(word, tables, table)
        change = dc_change(word << (found & 31), found >> 8)
        change += (values >> DC_BITS * component & DC_MASK) - (decoder_values >> DC_BITS * component & DC_MASK)
        if abs(change) > DC_MASK:
            return 0
        written = _append_dc(bits, written, tables, table, change)
        copy_from = position + (found & 31) + (found >> 8)

        while slot < scan.blocks and scan.components >> 2 * slot & 3 == component:
            target, slot = target + 1, slot + 1
        if slot == scan.blocks:
            target = min(row_end, (block // period + 1) * period) if period else row_end


@helper
def _append_word(bits: np.ndarray, written: int, word: int) -> None:
    """Write at least the first 57 bits of `word` after the first `written` bits."""
    at, used = written >> 3, written & 7
    poke(bits, at, (get(bits, at) & 0xFF00 >> used) << 56 | top(word, 64 - used))


@helper
def _append(bits: np.ndarray, written: int, stream: np.ndarray, start: int, stop: int) -> int:
    _append_word(bits, written, peek(stream, start))
    at, position = (written >> 3) + 7, start + 56 - (written & 7)
    while position < stop:
        poke(bits, at, peek(stream, position))
        at, position = at + 7, position + 56
    return written + stop - start


@helper
def _append_dc(bits: np.ndarray, written: int, tables: np.ndarray, table: int, change: int) -> int:
    size = 0
    while abs(change) >> size:
        size += 1
    code, length = get(tables, table + CODES + 2 * size), get(tables, table + CODES + 2 * size + 1) + size
    _append_word(bits, written, (code << size | (change + (change >> 63)) & (1 << size) - 1) << (64 - length))
    return written + length


@helper
def _write_header(data: np.ndarray, scan: Scan, tables: np.ndarray, height: int, width: int, out: np.ndarray) -> int:
    """Copy the segments that affect pixels, with the new size and the completed DC tables. Returns the length."""
    poke(out, 0, (0xFF00 | SOI) << 48)
    to = end = 2
    while end < scan.start:
        marker, at, end = next_segment(data, end)
        for component in range((end - at - 4) // 2 if marker == SOS else 0):
            number = scan.selectors >> 8 * component + 4 & 3
            size = 16
            for length in range(16):
                size += get(tables, number * TABLE_SIZE + SPEC + length)
            poke(out, to, (0xFF00 | DHT) << 48 | (3 + size) << 32 | number << 24)
            for i in range(size):
                put(out, to + 5 + i, get(tables, number * TABLE_SIZE + SPEC + i))
            to += 5 + size
        is_frame = marker == SOF0 or marker == SOF1
        if is_frame or marker == DQT or marker == DHT or marker == SOS or marker == APP0 or marker == APP14:
            for i in range(end - at + 4):
                put(out, to + i, get(data, at - 4 + i))
            for i in range(4 if is_frame else 0):
                put(out, to + 5 + i, (height << 16 | width) >> 24 - 8 * i)
            to += end - at + 4
    return to


@helper
def _stuff(bits: np.ndarray, count: int, out: np.ndarray, to: int) -> int:
    """Copy `count` bytes to `out[to:]` with a zero after each 0xFF, and return where they end."""
    at = 0
    while at < count:
        plain = copy_until_ff(bits, at, out, to)
        if plain == CHUNK or at + plain >= count:
            at, to = at + CHUNK, to + CHUNK
        else:
            put(out, to + plain + 1, 0)
            at, to = at + plain + 1, to + plain + 2
    return to - (at - count)
