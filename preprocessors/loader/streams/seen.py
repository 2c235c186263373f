"""The rows that an epoch has had so far. A stream may give the rest in another order, or to other ranks."""

import base64
import zlib

import numpy as np

NOTHING = np.zeros(0, np.int64)
_VALUE_BITS, _ID_BITS = 31, 32


def with_ids(hashes: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """Identities of an id that may repeat and a hash of values that may change. Negative where no id fits."""
    both = ids << _VALUE_BITS | hashes & (1 << _VALUE_BITS) - 1
    return np.where(ids >> _ID_BITS == 0, both, hashes | np.int64(-1 << 63))


class Withheld:
    """Each identity is withheld as often as it was seen, so the other copies of a repeated row still come."""

    def __init__(self, seen: np.ndarray, by_id: bool = False) -> None:
        self._shift = _VALUE_BITS if by_id else 0
        self._identities, self._left = np.unique(seen >> self._shift, return_counts=True)

    def unseen(self, identities: np.ndarray) -> np.ndarray:
        """The places of those that are still due."""
        identities = identities >> self._shift
        order = np.argsort(identities, kind="stable")
        ordered = identities[order]
        earlier = np.arange(len(ordered)) - ordered.searchsorted(ordered)
        found = np.minimum(self._identities.searchsorted(ordered), len(self._identities) - 1)
        is_seen = (self._identities[found] == ordered) & (earlier < self._left[found])
        np.subtract.at(self._left, found[is_seen], 1)
        return np.sort(order[~is_seen])

    @property
    def unmet(self) -> int:
        return int(self._left.sum())


class Survey(Withheld):
    """For a pass whose rows are not used. It shows whether those that were seen can be known again."""

    def __init__(self, seen: np.ndarray) -> None:
        super().__init__(seen)
        self._ids = [NOTHING]

    def unseen(self, identities: np.ndarray) -> np.ndarray:
        self._ids.append(identities >> _VALUE_BITS)
        return super().unseen(identities)

    @property
    def unmet_ids(self) -> int | None:
        """As `unmet`, for identities `with_ids` that go by those alone. None if the ids do not tell the rows apart."""
        ids, seen = np.sort(np.concatenate(self._ids)), self._identities >> _VALUE_BITS
        if (ids < 0).any() or (seen < 0).any() or not np.diff(ids).all():
            return None
        return int(np.isin(seen, ids, invert=True).sum())


def as_text(seen: np.ndarray) -> str:
    """Row numbers take a few bits each, as the gaps between them, with bytes of like weight together."""
    gaps = np.diff(np.sort(seen), prepend=0).astype("<i8")
    return base64.b64encode(zlib.compress(gaps.view(np.uint8).reshape(-1, 8).T.tobytes(), 1)).decode()


def from_text(text: str) -> np.ndarray:
    planes = np.frombuffer(zlib.decompress(base64.b64decode(text)), np.uint8).reshape(8, -1)
    return np.ascontiguousarray(planes.T).reshape(-1).view("<i8").cumsum()
