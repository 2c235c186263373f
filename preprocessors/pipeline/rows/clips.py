"""To a kernel, a clip is as many images as it has frames, all with the key of its row."""

from typing import Any

import numpy as np
import torch

from preprocessors.pipeline.backends.buffers import stacked
from preprocessors.pipeline.rows.groups import Group


def to_frames(clips: Group) -> Group:
    rows = np.repeat(clips.rows, [len(clip) for clip in clips.images])
    if isinstance(clips.images, torch.Tensor):
        return Group(rows, clips.images.flatten(0, 1), clips.form)
    return Group(rows, [frame for clip in clips.images for frame in clip], clips.form)


def frame_numbers(rows: np.ndarray) -> np.ndarray:
    return np.arange(len(rows)) - np.searchsorted(rows, rows)


def from_frames(frames: Group) -> Group:
    rows, starts, counts = np.unique(frames.rows, return_index=True, return_counts=True)
    images = frames.images
    if not isinstance(images, torch.Tensor):
        clips: Any = [stacked(images[start : start + count]) for start, count in zip(starts, counts, strict=True)]
    else:
        clips = (
            images.unflatten(0, (len(rows), -1)) if (counts == counts[0]).all() else list(images.split(counts.tolist()))
        )
    return Group(rows, clips, frames.form)
