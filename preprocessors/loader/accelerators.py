"""Behave as a DataLoader that accelerate has prepared. Neither it nor transformers is ever imported here.

The epoch's first rows fill up the last step, and `gather_for_metrics` cuts them off again. Buckets and skipped rows
give the ranks batches of different sizes, which need `use_gather_object=True`.
"""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

from torch.utils.data import DistributedSampler

from preprocessors.loader.epochs import Passes, Sampling
from preprocessors.loader.streams.epochs import StreamEpochs

_CALLERS = "accelerate.accelerator", "transformers.trainer", "transformers.trainer_utils"


def accelerator_calling(frame: FrameType | None) -> Any:
    """The Accelerator that runs `frame`, or that of the Trainer which does, or None.

    Neither has a hook for other loaders than torch's. A subclass of that would be taken apart by Lightning.
    """
    while frame and frame.f_globals.get("__name__") in _CALLERS:
        caller = frame.f_locals.get("self")
        if isinstance(found := getattr(caller, "accelerator", caller), sys.modules["accelerate"].Accelerator):
            return found
        frame = frame.f_back
    return None


def prepared(passes: Passes, accelerator: Any) -> Sampling:
    """Its sampling from now on."""
    sampling, count = passes.sampling, accelerator.num_processes
    if count == 1 or sampling.distributed is False:
        return sampling
    if accelerator.split_batches:
        raise ValueError("A Loader's batch_size is for each rank. Divide it, and leave out accelerate's split_batches.")
    if sampling.any_sampler is not None:
        samplers = sampling.any_sampler, getattr(sampling.any_sampler, "sampler", None)
        if sampling.distributed is None and not any(isinstance(each, DistributedSampler) for each in samplers):
            raise ValueError(
                "accelerate would share a sampler's batches among the ranks, and a Loader never does. Give each rank a "
                "sampler of its own rows, and say so with distributed=False; or use shuffle= or class_weights=."
            )
        return sampling
    if sampling.rank is None and getattr(accelerator.parallelism_config, "non_data_parallel_size", 1) > 1:
        raise ValueError("Some ranks share one model, and so need the same rows. Pass rank= and world_size=.")
    if sampling.rank is None:
        sampling = replace(sampling, rank=accelerator.process_index, world_size=count)
    return replace(sampling, even=accelerator.even_batches and not isinstance(passes, StreamEpochs))


@dataclass(eq=False)
class Accelerated:
    """One pass. accelerate reads the last two fields to sync gradients at its end, and to cut repeated rows off."""

    accelerator: Any
    passes: Passes
    end_of_dataloader: bool = False
    remainder: int = -1

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self.accelerator.gradient_state._add_dataloader(self)
        try:
            yield
        finally:
            self.accelerator.gradient_state._remove_dataloader(self)

    def handed_over(self, batch: Any) -> Any:
        sampling, last, device = self.passes.sampling, self.passes.last_step, self.accelerator.device
        self.end_of_dataloader, self.remainder = last is not None, 0
        if last and sampling.even and not sampling.buckets:
            self.remainder = last % (int(sampling.batch_size or 1) * sampling.ranks().size)
        if not self.accelerator.device_placement or device.type == "cpu":
            return batch
        return sys.modules["accelerate.utils"].send_to_device(batch, device, non_blocking=self.accelerator.non_blocking)


def may_be_prepared() -> bool:
    """Whether this process has an Accelerator, which could still say how ranks share the rows."""
    state = sys.modules.get("accelerate.state")
    return bool(state and state.is_initialized())
