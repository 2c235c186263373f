"""Where a stage runs, and whether the cluster can run it."""

import logging
import math
from dataclasses import dataclass
from typing import Any

import ray
import torch
from ray.data import ActorPoolStrategy, TaskPoolStrategy

from preprocessors.pipeline.arguments import check_choice, check_count
from preprocessors.ray_data import internals

_log = logging.getLogger("tvprep")


@dataclass(frozen=True)
class Resources:
    """The options of these names on `TorchVisionPreprocessor`."""

    device: str | torch.device = "cpu"
    decoder: str = "cpu"
    num_gpus: float | None = None
    compute: ActorPoolStrategy | TaskPoolStrategy | None = None
    batch_size: int | None = None

    def __post_init__(self) -> None:
        if str(self.device) not in ("cpu", "cuda"):
            raise ValueError(f"device must be 'cpu' or 'cuda', not {self.device!r}. Ray chooses each actor's GPU.")
        check_choice("decoder", self.decoder, ("cpu", "gpu"))
        check_count("batch_size", self.batch_size)
        if not self.on_gpu and (self.num_gpus is not None or self.decoder == "gpu"):
            raise ValueError("num_gpus and decoder='gpu' need device='cuda'. Pass that too, or drop them.")
        if self.num_gpus is not None and not _is_share(self.num_gpus):
            raise ValueError(f"num_gpus is each actor's share: up to 1, or a whole number. It is {self.num_gpus!r}.")
        strategies = ActorPoolStrategy if self.on_gpu else (ActorPoolStrategy, TaskPoolStrategy)
        if self.compute is not None and not isinstance(self.compute, strategies):
            raise ValueError(
                f"compute must be a pool such as ray.data.ActorPoolStrategy(size=2), not {self.compute!r}."
            )

    @property
    def on_gpu(self) -> bool:
        return str(self.device) == "cuda"

    def check_cluster(self) -> None:
        """Ray would wait for a GPU for ever."""
        if not self.on_gpu:
            return
        most = max((node["Resources"].get("GPU", 0) for node in ray.nodes() if node["Alive"]), default=0)
        if most >= (self.num_gpus or 1):
            return
        lack = f"no node with {self.num_gpus:g} GPUs" if most else "no GPU"
        if not internals.may_add_gpus():
            raise RuntimeError(
                f"This Ray cluster has {lack}, and no autoscaler that could add one. "
                "Add such a node first, or pass device='cpu'."
            )
        _log.warning("This Ray cluster has %s yet. The job will wait until its autoscaler adds one.", lack)


def in_waves(blocks: float) -> int:
    """At least this many blocks, as the same number for each CPU, and two or more."""
    if not ray.is_initialized():
        ray.init()
    cpus = max(int(ray.cluster_resources().get("CPU", 1)), 1)
    return max(math.ceil(blocks / cpus), 2) * cpus


def _is_share(value: Any) -> bool:
    return isinstance(value, int | float) and value > 0 and (value <= 1 or value % 1 == 0)
