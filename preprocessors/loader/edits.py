"""Notice edits to Python steps during a pass, which prefetched batches and worker processes would miss.

Each pass sees the program as it is when the pass begins. Within one, the nearest 4,096 values that a step can reach are
watched, the first 256 members of a container, and a sample of an array over 1 MB. Assigning a new callable always
counts. What a step changes in itself is no edit.
"""

import operator
from typing import Any

from preprocessors.pipeline.rows.references import PLAIN, members, reachable

_GROWTH = -1  # stands for a change in the number of members


class Watch:
    """Remembers what each step can reach, to compare before every batch."""

    def __init__(self, code: list[tuple[str, Any]]) -> None:
        self._seen = [(name, value, own, set[int]()) for name, step in code for value, own in reachable([step])]

    def edited(self) -> str | None:
        """The name of a step that is no longer as it was."""
        return next((name for name, value, own, ignored in self._seen if _changes(own, members(value)) - ignored), None)

    def ignore_changes(self) -> None:
        """What has changed so far is the steps' own doing, such as counting their calls."""
        for _, value, own, ignored in self._seen:
            ignored |= _changes(own, members(value))


def _changes(before: list[Any], now: list[Any]) -> set[int]:
    if len(before) == len(now) and all(map(operator.is_, before, now)):
        return set()
    changed = {place for place, pair in enumerate(zip(before, now, strict=False)) if not _same(*pair)}
    return changed if len(before) == len(now) else changed | {_GROWTH}


def _same(one: Any, other: Any) -> bool:
    return one is other or (type(one) is type(other) and type(one) in PLAIN and one == other)
