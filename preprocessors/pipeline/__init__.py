"""Lower a transform, fuse it, draw for each row, and run.

A batch's way:

1. `frontends.lower` flattens the transform into steps, on every call, so that edits take effect.
2. planning/plan.py splits the steps at user code, and gives each op the salt for its draws.
3. rows/ sorts the samples into groups of one type, dtype and channels, which execution.py takes through the plan.
4. planning/fuse.py folds crops, flips, one resize, one pad, scaling and a change of layout into one pass. Two resizes
   stay two, because merging them would change pixels. An op with no kernel falls to its reference.
5. planning/job.py reads the parameters from `Draws`, and makes a launch of each kernel on the rows that reach it.
6. backends/on_cpu.py takes a few rows at a time through all launches, so that they stay in the L2 cache.
   backends/on_gpu.py queues each launch for the whole batch.

With targets, a hook or recorded parameters, tracking/ draws each op just before step 5. Boxes and points move at once,
because torchvision clamps after every step. Masks go through steps 4 to 6 at the end.
"""

from preprocessors.pipeline.pipeline import Pipeline

__all__ = ["Pipeline"]
