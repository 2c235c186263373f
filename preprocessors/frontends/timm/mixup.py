"""timm's Mixup, as a `batch_transform`."""

from typing import Any

from preprocessors.frontends.registry import NotNative
from preprocessors.ops.base import Op
from preprocessors.ops.mixing import MixMirrored


def mixup(transform: Any) -> Op:
    if not (transform.mixup_alpha > 0 or transform.cutmix_alpha > 0 or not transform.mixup_enabled):
        raise ValueError("Mixup has nothing to mix by. Give it mixup_alpha, cutmix_alpha or cutmix_minmax.")
    if any(map(callable, vars(transform).values())):
        raise NotNative("it has replaced methods")
    return MixMirrored(
        float(transform.mixup_alpha),
        transform.num_classes,
        cut_alpha=float(transform.cutmix_alpha),
        cut_sides=None if transform.cutmix_minmax is None else tuple(transform.cutmix_minmax),
        chance=float(transform.mix_prob) * bool(transform.mixup_enabled),
        cut_chance=float(transform.switch_prob),
        by=transform.mode,
        by_area=bool(transform.correct_lam),
        smoothing=float(transform.label_smoothing),
        multi_label=bool(getattr(transform, "multi_label", False)),
    )
