"""This process's place in a job of several."""

import os
from typing import NamedTuple

import torch
import torch.distributed as dist

from preprocessors.storage.machine import memory_bytes, usable_cores


class Ranks(NamedTuple):
    rank: int = 0
    size: int = 1


def find_ranks(distributed: bool | None, rank: int | None, world_size: int | None, undecided: bool) -> Ranks:
    """Among whom the rows are shared, as things are now: the process group may start after a Loader is made."""
    if rank is not None or world_size is not None:
        if rank is None or world_size is None or not 0 <= rank < world_size:
            raise ValueError(f"Give both rank and world_size, with 0 <= rank < world_size, not {rank}, {world_size}.")
        if distributed is False and world_size > 1:
            raise ValueError("distributed=False contradicts rank= and world_size=. Pass one or the other.")
        return Ranks(rank, world_size)
    if distributed is False:
        return Ranks()
    if in_group():
        if distributed is None and not undecided:
            raise ValueError(
                f"torch.distributed has {dist.get_world_size()} ranks. Pass distributed=True to give each rank its "
                "share of the rows, or distributed=False to give this one all of them."
            )
        return Ranks(dist.get_rank(), dist.get_world_size())
    if distributed and "RANK" in os.environ:
        return Ranks(int(os.environ["RANK"]), int(os.environ.get("WORLD_SIZE", 1)))
    return Ranks()


def in_group() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def default_threads() -> int:
    """This rank's share of the machine."""
    return usable_cores(neighbours=_neighbours())


def memory_share() -> int:
    return memory_bytes() // _neighbours()


def _neighbours() -> int:
    """The ranks on this machine."""
    count = int(os.environ.get("LOCAL_WORLD_SIZE", 0))
    if not count and in_group():
        count = min(dist.get_world_size(), torch.cuda.device_count() or dist.get_world_size())
    return max(1, count)


def are_on_one_machine(count: int) -> bool:
    """By what torchrun and Ray Train say, so that all of these ranks find the same."""
    return os.environ.get("LOCAL_WORLD_SIZE") == os.environ.get("WORLD_SIZE") == str(count)
