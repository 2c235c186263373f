"""Augment a folder of class folders with Ray Data, in a Chain with one of Ray's own preprocessors.

python examples/ray_chain.py FOLDER
"""

import sys

import torch
from ray.data.preprocessors import Chain, OneHotEncoder
from torchvision.transforms import v2

from preprocessors import TorchVisionPreprocessor, read_image_folder

transform = v2.Compose(
    [
        v2.ToImage(),
        v2.RandomResizedCrop(224),
        v2.RandomHorizontalFlip(),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    ]
)
images = TorchVisionPreprocessor(["image"], transform, seed=0)
print(images.explain())

dataset = read_image_folder(sys.argv[1]).random_shuffle(seed=0)  # moves only paths: no file has been read yet
dataset = Chain(images, OneHotEncoder(["label"])).fit_transform(dataset)
for batch in dataset.iter_batches(batch_size=64):
    print("image", batch["image"].shape, "label", batch["label"].shape)
