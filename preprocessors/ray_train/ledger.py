"""Keep track, for all ranks, of the rows that an epoch through Ray Data has had.

Its actor imports this module, which therefore loads neither torch nor the kernels.
"""

import asyncio
import copy
import uuid
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

if TYPE_CHECKING:
    from preprocessors.loader.streams.seen import Withheld


class Ledger:
    """Any process of the job reaches it by its `name`."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._actor: Any = ray.get_actor(name)

    @classmethod
    def start(cls) -> "Ledger":
        """Its actor lives on this node, while the result is held, so workers that restart get a new one."""
        actor: Any = ray.remote(_Actor)
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
        name = f"tvprep-ledger-{uuid.uuid4().hex}"
        owned = actor.options(name=name, num_cpus=0, scheduling_strategy=here).remote()
        ledger = cls(name)
        ledger._actor = owned
        return ledger

    def collect(self, report: int, rank: int, size: int, wants: bool, own: Callable[[], Any]) -> list[Any] | None:
        """All ranks call this. The first that `wants` them gets the values of all, and the others get None."""
        wanting = ray.get(self._actor.gather.remote(f"{report}/wants", rank, size, wants, True))
        if not any(wanting):
            return None
        return ray.get(self._actor.gather.remote(f"{report}/values", rank, size, own(), rank == wanting.index(True)))

    def withhold(self, seen: "Withheld") -> None:
        """From each execution that asks from now on."""
        ray.get(self._actor.withhold.remote(seen))

    def unseen(self, execution: str, block: Any, identities: np.ndarray) -> np.ndarray:
        """As `Withheld.unseen`. A task that is run again gets the same answer for the same `block`."""
        return ray.get(self._actor.unseen.remote(execution, block, identities))

    @property
    def unmet(self) -> int:
        """In the latest execution."""
        return ray.get(self._actor.latest.remote("unmet"))

    @property
    def unmet_ids(self) -> int | None:
        """In the latest execution, which was a `Survey`."""
        return ray.get(self._actor.latest.remote("unmet_ids"))


class _Actor:
    def __init__(self) -> None:
        self._gathering: dict[str, tuple[dict[int, Any], asyncio.Event]] = {}
        self._executions: dict[str, tuple[Withheld, dict[Any, np.ndarray]]] = {}

    async def gather(self, topic: str, rank: int, size: int, value: Any, receives: bool) -> list[Any] | None:
        values, is_complete = self._gathering.setdefault(topic, ({}, asyncio.Event()))
        values[rank] = value
        if len(values) == size:
            del self._gathering[topic]
            is_complete.set()
        if not receives:
            return None
        await is_complete.wait()
        return [values[each] for each in range(size)]

    async def withhold(self, seen: "Withheld") -> None:
        self._seen = seen

    async def unseen(self, execution: str, block: Any, identities: np.ndarray) -> np.ndarray:
        if execution not in self._executions:
            self._executions[execution] = copy.deepcopy(self._seen), {}
        withheld, answers = self._executions[execution]
        if block not in answers:
            answers[block] = withheld.unseen(identities)
        return answers[block]

    async def latest(self, count: str) -> Any:
        return getattr([*self._executions.values()][-1][0] if self._executions else self._seen, count)
