"""Notice a local shard that changes while it is in use, by its size and time stamps."""

import time
from collections.abc import Iterable, Sequence

from preprocessors.storage.format.directory import Directory
from preprocessors.storage.format.layout import BufferLayout
from preprocessors.storage.format.manifest import DatasetError, ShardInfo
from preprocessors.storage.format.shards import ShardReader, changed_while_open, stamp_of

# A look takes as long as loading a small image, and a batch may have every row in another shard. So reading looks at
# its shards only while it has looks left.
_LOOKS_A_SECOND, _MOST_SAVED_LOOKS = 1000, 500
_LOOKS_TO_BEGIN = 4  # what it costs to find the shards


class ChangeWatch:
    def __init__(self, directory: Directory, infos: Sequence[ShardInfo], layout: BufferLayout) -> None:
        self._directory, self._infos, self._layout = directory, infos, layout
        self._paths = [f"{directory.inner}/{info.file}" for info in infos]
        self._stamps = list(map(stamp_of, self._paths))
        self._looks, self._counted = float(_MOST_SAVED_LOOKS), time.monotonic()

    def has_looks_left(self) -> bool:
        now = time.monotonic()
        self._looks = min(self._looks + (now - self._counted) * _LOOKS_A_SECOND, _MOST_SAVED_LOOKS)
        self._counted = now
        return self._looks > 0

    def spend(self, looks: int) -> None:
        self._looks -= looks + _LOOKS_TO_BEGIN

    def renewed(self, numbers: Iterable[int]) -> list[int]:
        """Those of these shards that were touched or written, and are whole. Raises for one that is not."""
        renewed = []
        for number in numbers:
            # Removing a file does no harm to its map.
            if (stamp := stamp_of(self._paths[number])) not in (self._stamps[number], None):
                self._check_whole(self._infos[number])
                self._stamps[number] = stamp
                renewed.append(number)
        return renewed

    def _check_whole(self, info: ShardInfo) -> None:
        try:
            if not len(ShardReader.open(self._directory, info, self._layout).damaged(0, info.rows)):
                return
        except DatasetError as error:
            raise changed_while_open(self._directory, info) from error
        raise changed_while_open(self._directory, info)
