"""A transform as the compiler sees it: a flat tuple of steps, each either ops or a call to user code."""

from dataclasses import dataclass, field
from typing import Any

from preprocessors.ops.base import Op


@dataclass(frozen=True)
class Native:
    """A transform that we compile."""

    name: str
    ops: tuple[Op, ...]
    transform: Any = field(compare=False)
    batched: bool = False  # whether user code in its branches is called on batches


@dataclass(frozen=True, eq=False)
class Call:
    """A transform that runs as written."""

    name: str
    reason: str
    batched: bool
    transform: Any

    # A user's own `==` could be slow, missing or true of two different transforms.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, Call) and other.transform is self.transform and other.batched == self.batched

    def __hash__(self) -> int:
        return id(self.transform)


Step = Native | Call
