"""Read the files that a block names: local ones as they are needed, and remote ones well ahead."""

import itertools
import math
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa

from preprocessors.errors import BadImage
from preprocessors.files import Unread, beside, is_uri, read_file, reading_from
from preprocessors.ray_data import batches, skips
from preprocessors.ray_data.batches import Cells

_AHEAD_BYTES = 16 << 20
_FEWEST_AHEAD, _MOST_AHEAD = 16, 96  # downloads. A core decodes about 50 photos while a store answers for one.
_PAGE_ROWS = 256


class Fetcher:
    """Gives a block's image columns in order, with each path replaced by its file, once for all views of it."""

    def __init__(self, block: pa.Table, columns: Iterable[str], root: str | None) -> None:
        self._block, self._root = block.select(list(dict.fromkeys(columns))), root
        self._downloads = downloaded(self._uris(), root)

    def read(self, start: int, count: int, most_bytes: float = math.inf) -> dict[str, Cells]:
        """The next `count` rows, which begin at `start`. Fewer if their files reach `most_bytes`."""
        cells, size = self._cells(start, count), 0
        lists = [column for column in cells.values() if isinstance(column, list)]
        for row in range(len(lists[0]) if lists else 0):
            for column in lists:
                if isinstance(cell := column[row], str):
                    cell = column[row] = next(self._downloads) if is_uri(cell) else opened(cell)
                size += _file_size(cell)
            if size >= most_bytes:
                return {name: column[: row + 1] for name, column in cells.items()}
        return cells

    def close(self) -> None:
        self._downloads.close()

    def _cells(self, start: int, count: int) -> dict[str, Cells]:
        rows = self._block.slice(start, count)
        return {name: located(batches.cells_of(rows[name]), self._root) for name in rows.column_names}

    def _uris(self) -> Iterator[str]:
        for start in range(0, len(self._block), _PAGE_ROWS):
            lists = [column for column in self._cells(start, _PAGE_ROWS).values() if isinstance(column, list)]
            cells = itertools.chain.from_iterable(zip(*lists, strict=True))
            yield from (cell for cell in cells if isinstance(cell, str) and is_uri(cell))


def located(cells: Any, root: str | None) -> Any:
    """With each path as it is within the caller's file system."""
    if not root or not isinstance(cells, list):
        return cells
    return [beside(root, cell) if isinstance(cell, str) else cell for cell in cells]


def downloaded(uris: Iterator[str], root: str | None) -> Generator[bytes | Unread, None, None]:
    """In order, with the next ones under way."""

    def download(uri: str) -> bytes | Unread:
        with reading_from(root):
            return opened(uri)

    threads, pending = ThreadPoolExecutor(_MOST_AHEAD, "tvprep-download"), deque[Future[bytes | Unread]]()
    ahead, size = _FEWEST_AHEAD, 0
    try:
        for count in itertools.count(1):
            pending.extend(
                threads.submit(download, uri) for uri in itertools.islice(uris, max(ahead - len(pending), 0))
            )
            size += len(file := pending.popleft().result())
            ahead = min(max(_AHEAD_BYTES * count // max(size, 1), _FEWEST_AHEAD), _MOST_AHEAD)
            yield file
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def opened(path: str, asks_driver: bool = True) -> bytes | Unread:
    try:
        return read_file(path)
    except BadImage as error:  # for the pipeline to meet, which names the row
        if asks_driver:
            skips.check_node_sees(path)
        return Unread.because(path, error)


def _file_size(cell: Any) -> int:
    if isinstance(cell, np.ndarray):
        return cell.nbytes // 4  # as if it were compressed
    return len(cell) if isinstance(cell, bytes | memoryview) else 0
