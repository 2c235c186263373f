"""torchvision's transforms, and the ops of each. Those that take more than a line are in their family's module."""

import operator

import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

from preprocessors.frontends.registry import LOWERINGS, SEQUENCES, Lowering, lower
from preprocessors.frontends.torchvision import choices, colour, convert, filters, geometry, presets, resize, warps
from preprocessors.ops import cleanup, tones
from preprocessors.ops.base import Kind
from preprocessors.ops.blends import Grey
from preprocessors.ops.containers import Shuffled, maybe
from preprocessors.ops.convert import Become, Cast, Purify, ToRGB
from preprocessors.ops.geometry import Flip
from preprocessors.ops.library import Subsample
from preprocessors.ops.mixing import CutMix, MixUp
from preprocessors.ops.noise import Noise

# A row serves v2's class of that name, and v1's where there is one.
_BY_NAME: dict[str, Lowering] = {
    # Containers
    "RandomApply": choices.random_apply,
    "RandomChoice": choices.random_choice,
    "RandomOrder": lambda transform: Shuffled(tuple(map(lower, transform.transforms))),
    # Types and scales
    "ConvertImageDtype": lambda transform: Cast(transform.dtype, scale=True),
    "Identity": lambda _: (),
    "Normalize": lambda transform: convert.normalize(transform.mean, transform.std),
    "PILToTensor": lambda _: Become(Kind.TENSOR, (Kind.PIL, Kind.ARRAY)),
    "RGB": lambda _: ToRGB(),
    "ToDtype": convert.to_dtype,
    "ToImage": lambda _: Become(Kind.IMAGE, (Kind.PIL, Kind.ARRAY, Kind.TENSOR)),
    "ToPILImage": convert.to_pil,
    "ToPureTensor": lambda _: Purify(Kind.TENSOR, (Kind.IMAGE, Kind.VIDEO)),
    "ToTensor": convert.to_tensor,
    # Flips, crops and padding
    "CenterCrop": lambda transform: geometry.center_crop(transform.size),
    "FiveCrop": geometry.five_crop,
    "Pad": lambda transform: geometry.pad_ops(transform, transform.padding),
    "RandomCrop": geometry.random_crop,
    "RandomHorizontalFlip": lambda transform: Flip(axis=1, p=float(transform.p)),
    "RandomIoUCrop": geometry.random_iou_crop,
    "RandomResizedCrop": geometry.random_resized_crop,
    "RandomVerticalFlip": lambda transform: Flip(axis=0, p=float(transform.p)),
    "RandomZoomOut": geometry.random_zoom_out,
    "TenCrop": geometry.ten_crop,
    # Resizing
    "RandomResize": resize.random_resize,
    "RandomShortestSize": resize.random_shortest_size,
    "Resize": resize.plain_resize,
    "ScaleJitter": resize.scale_jitter,
    # Warps
    "ElasticTransform": warps.elastic,
    "RandomAffine": warps.random_affine,
    "RandomPerspective": warps.random_perspective,
    "RandomRotation": warps.random_rotation,
    # Colours
    "ColorJitter": colour.color_jitter,
    "Grayscale": colour.grayscale,
    "RandomAutocontrast": lambda transform: maybe(transform.p, tones.Autocontrast()),
    "RandomChannelPermutation": lambda _: tones.PermuteChannels(),
    "RandomEqualize": lambda transform: colour.sometimes(transform, tones.Equalize(), needs_uint8=True),
    "RandomGrayscale": lambda transform: maybe(transform.p, Grey(None)),
    "RandomInvert": lambda transform: colour.sometimes(transform, tones.Invert()),
    "RandomPhotometricDistort": colour.photometric_distort,
    "RandomPosterize": colour.posterize,
    "RandomSolarize": lambda transform: colour.sometimes(transform, tones.SolarizeFrom(float(transform.threshold))),
    # Filters, and single library calls
    "GaussianBlur": filters.gaussian_blur,
    "GaussianNoise": lambda transform: Noise(float(transform.mean), float(transform.sigma), bool(transform.clip)),
    "JPEG": filters.jpeg,
    "LinearTransformation": filters.linear,
    "RandomAdjustSharpness": filters.adjust_sharpness,
    "RandomErasing": filters.random_erasing,
    "UniformTemporalSubsample": lambda transform: Subsample(transform.num_samples),
    # Policies
    "AugMix": choices.aug_mix,
    "AutoAugment": choices.auto_augment,
    "RandAugment": choices.rand_augment,
    "TrivialAugmentWide": choices.trivial_augment,
    # Targets alone
    "ClampBoundingBoxes": lambda transform: cleanup.ClampBoxes(transform.clamping_mode),
    "ClampKeyPoints": lambda _: cleanup.ClampPoints(),
    "ConvertBoundingBoxFormat": lambda transform: cleanup.ConvertBoxes(cleanup.box_format(transform.format)),
    "SanitizeBoundingBoxes": lambda boxes: cleanup.SanitizeBoxes(boxes._labels_getter, boxes.min_size, boxes.min_area),
    "SanitizeKeyPoints": lambda transform: cleanup.SanitizePoints(transform._labels_getter),
    "SetClampingMode": lambda transform: cleanup.SetClamping(transform.clamping_mode),
    # Whole batches
    "CutMix": lambda transform: CutMix(transform.alpha, transform.num_classes),
    "MixUp": lambda transform: MixUp(transform.alpha, transform.num_classes),
}

_members = operator.attrgetter("transforms")

LOWERINGS.update({getattr(v2, name): lowering for name, lowering in _BY_NAME.items()})
LOWERINGS.update({getattr(v1, name): lowering for name, lowering in _BY_NAME.items() if hasattr(v1, name)})
LOWERINGS.update({**presets.PRESETS, torch.nn.Identity: _BY_NAME["Identity"]})
SEQUENCES.update({v1.Compose: _members, v2.Compose: _members, torch.nn.Sequential: iter})
