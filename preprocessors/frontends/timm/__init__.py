"""timm's transforms, where they mean the same as ops of ours. They are known by name, so timm is not imported."""

from preprocessors.frontends.registry import LOWERINGS
from preprocessors.frontends.timm import mixup, policies, transforms

LOWERINGS.update(
    {
        "timm.data.auto_augment.AugMixAugment": policies.aug_mix,
        "timm.data.auto_augment.AugmentOp": policies.augment_op,
        "timm.data.auto_augment.AutoAugment": policies.auto_augment,
        "timm.data.auto_augment.RandAugment": policies.rand_augment,
        "timm.data.mixup.Mixup": mixup.mixup,
        "timm.data.random_erasing.RandomErasing": transforms.random_erasing,
        "timm.data.transforms.CenterCropOrPad": transforms.center_crop_or_pad,
        "timm.data.transforms.MaybePILToTensor": transforms.maybe_pil_to_tensor,
        "timm.data.transforms.MaybeToTensor": transforms.maybe_to_tensor,
        "timm.data.transforms.RandomResizedCropAndInterpolation": transforms.random_resized_crop,
        "timm.data.transforms.ResizeKeepRatio": transforms.resize_keep_ratio,
    }
)
