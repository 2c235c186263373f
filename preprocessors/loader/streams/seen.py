"""The rows that an epoch has had so far. A stream may give the rest in another order, or to other ranks."""

import base64
import logging
import zlib

import numpy as np

NOTHING = np.zeros(0, np.int64)


class Withheld:
    """Each identity is withheld as often as it was seen, so the other copies of a repeated row still come."""

    def __init__(self, seen: np.ndarray) -> None:
        self._identities, self._left = np.unique(seen, return_counts=True)

    def unseen(self, identities: np.ndarray) -> np.ndarray:
        """The places of those that are still due."""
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


def warn_of_unmet(count: int) -> None:
    if count:
        logging.getLogger("tvprep").warning(
            "%d rows that this epoch had before it was resumed were not found again, so the data is not the same in "
            "each run. If they came with other values, they were used twice: in TorchTrainer, name the column that "
            "identifies a row as the preprocessor's id_column.",
            count,
        )


def as_text(seen: np.ndarray) -> str:
    """Row numbers take a few bits each, as the gaps between them, with bytes of like weight together."""
    gaps = np.diff(np.sort(seen), prepend=0).astype("<i8")
    return base64.b64encode(zlib.compress(gaps.view(np.uint8).reshape(-1, 8).T.tobytes(), 1)).decode()


def from_text(text: str) -> np.ndarray:
    planes = np.frombuffer(zlib.decompress(base64.b64decode(text)), np.uint8).reshape(8, -1)
    return np.ascontiguousarray(planes.T).reshape(-1).view("<i8").cumsum()
