"""Do GPU work beside the model's, and hand the result over without blocking the host."""

import functools
from collections.abc import Callable
from typing import TypeVar

import torch

from preprocessors.pipeline.planning.plan import Plan
from preprocessors.pipeline.rows.collation import tensors_in

T = TypeVar("T")


def on_side_stream(device: torch.device, make: Callable[[], T]) -> Callable[[], T]:
    """Call `make` now, with its CUDA work queued on a side stream, and return a function that gives its result.

    That function may be called later, on any thread. It makes the result's tensors safe to use and to drop on
    the stream that is current there. The side stream waits for no other, so whatever `make` reads on the
    device must be finished already. For the CPU, this only calls `make`.
    """
    if device.type != "cuda":
        made = make()
        return lambda: made
    side = _side_stream(torch.cuda.current_device() if device.index is None else device.index)
    # Leaving a stream sets the one before it, and with that opens a context on its device: GPU 0, on a new thread.
    with torch.cuda.device(side.device), torch.cuda.stream(side):
        made = make()
        ready = side.record_event()

    def receive() -> T:
        current = torch.cuda.current_stream(side.device)
        current.wait_event(ready)
        for tensor in tensors_in(made):
            if tensor.is_cuda:
                tensor.record_stream(current)  # or the side stream could reuse its memory while `current` reads it
        return made

    return receive


@functools.cache
def _side_stream(index: int) -> torch.cuda.Stream:
    """One for all threads, because torch's allocator keeps a separate pool for each stream."""
    return torch.cuda.Stream(index, priority=-1)


def ahead_of_the_loop(device: torch.device, begin: Callable[[], Callable[[], T]], plan: Plan) -> Callable[[], T]:
    """`on_side_stream` for a batch. `begin` starts it, and returns the rest, which begins with any whole-batch step.

    If that is Python code, it waits for the loop's thread, with its generators, grad mode and autocast.
    """
    if not any(step.batched for step in plan.calls):
        return on_side_stream(device, lambda: begin()())
    rest = on_side_stream(device, begin)
    return lambda: on_side_stream(device, rest())()
