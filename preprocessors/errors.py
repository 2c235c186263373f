"""Errors about the data, as opposed to mistakes in the program."""

import socket
from dataclasses import dataclass

SKIP_HINT = "Or pass on_error='skip' to drop such rows."


class BadImage(ValueError):
    """Why one image cannot be used, and the remedy. Raised by code that does not know the row."""


class BadRowError(ValueError):
    """The `ValueError` that names a bad row, the cause and the remedy."""


def all_rows_skipped(example: str) -> BadRowError:
    """For a job or a pass that would otherwise succeed with nothing."""
    return BadRowError(
        f"Every row was skipped, which points to something that they share. On {socket.gethostname()}: {example} "
        "Check that each node can read the files, and that the transform fits them."
    )


class Unreachable(OSError):
    """A folder or a store cannot be reached from this machine. That is no row's fault, so none is skipped for it."""


class UnsupportedRay(ImportError):
    """Ray is installed, but this release lacks something that one feature uses."""

    @classmethod
    def for_feature(cls, feature: str, version: str, cause: Exception) -> "UnsupportedRay":
        return cls(
            f"{feature} uses a part of Ray that Ray {version} does not have: {cause}. "
            "Upgrade tvprep, or use a release of Ray that its docs/limits.md lists."
        )


@dataclass(frozen=True)
class BadRow:
    """A row that was left out: its position in the batch, and why."""

    position: int
    cause: str


class RowsRefused(Exception):
    """Some rows of a batch cannot take a step. Whoever runs the batch reports or drops them."""

    def __init__(self, rows: list[BadRow]) -> None:
        super().__init__(rows)
        self.rows = rows
