"""Classify the photos below a folder with a pretrained ResNet-18, and write the answers as Parquet.

pip install timm
python examples/classify_folder.py PHOTOS OUTPUT [--device cuda]
"""

import argparse
from pathlib import Path

import pyarrow.parquet
import timm
import torch
from torchvision.transforms import v2

from preprocessors import TorchVisionPreprocessor, predict, read_image_folder


class Classifier(torch.nn.Module):
    """Returns a dict, whose keys become columns."""

    def __init__(self, network: torch.nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        confidence, prediction = self.network(images).softmax(dim=1).max(dim=1)
        return {"prediction": prediction, "confidence": confidence}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos")
    parser.add_argument("output", type=Path, help="a new folder for the Parquet files")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    arguments = parser.parse_args()
    if arguments.output.exists():
        parser.error(f"{arguments.output} exists already. Name a new folder.")

    network = timm.create_model("resnet18.a1_in1k", pretrained=True)
    trained = network.pretrained_cfg
    transform = v2.Compose(
        [
            v2.ToImage(),
            v2.Resize(int(224 / trained["crop_pct"]), interpolation=v2.InterpolationMode.BICUBIC),
            v2.CenterCrop(224),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize(trained["mean"], trained["std"]),
        ]
    )
    preprocessor = TorchVisionPreprocessor(["image"], transform, device=arguments.device, on_error="skip")
    answers = predict(read_image_folder(arguments.photos), Classifier(network), preprocessor=preprocessor)
    answers.write_parquet(str(arguments.output.resolve()))

    table = pyarrow.parquet.read_table(arguments.output).sort_by("row_id")
    names = timm.data.ImageNetInfo()
    for row in table[:5].to_pylist():
        name = names.index_to_description(row["prediction"])
        print(f"{Path(row['path']).name}: {name} ({row['confidence']:.0%})")
    print(f"Wrote {len(table)} rows to {arguments.output}, and skipped {preprocessor.skipped}.")


if __name__ == "__main__":
    main()
