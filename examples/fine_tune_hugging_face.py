"""Fine-tune a pretrained ResNet-18 on a Hugging Face dataset, which is read where it lies.

pip install timm datasets
python examples/fine_tune_hugging_face.py AI-Lab-Makerere/beans --label labels [--epochs N] [--device cuda]
"""

import argparse

import datasets
import timm
import torch

from preprocessors import Loader


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", help="a name on the hub, or a folder that load_dataset reads")
    parser.add_argument("--image", default="image", help="the column of images")
    parser.add_argument("--label", default="label", help="the column of classes")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    rows = datasets.load_dataset(arguments.dataset, split="train")
    splits, classes = rows.train_test_split(test_size=0.2, seed=0), rows.features[arguments.label].names
    model = timm.create_model("resnet18.a1_in1k", pretrained=True)
    model.reset_classifier(len(classes))
    model.to(arguments.device)

    settings = timm.data.resolve_data_config(model.pretrained_cfg)
    options = {
        "batch_size": arguments.batch_size,
        "columns": [arguments.image],
        "label_column": arguments.label,
        "mode": "RGB",
        "device": arguments.device,
        "as_tuple": True,
    }
    train = Loader(splits["train"], timm.data.create_transform(**settings, is_training=True), shuffle=True, **options)
    test = Loader(splits["test"], timm.data.create_transform(**settings), **options)

    optimizer = torch.optim.AdamW(model.parameters(), 5e-4)
    for epoch in range(arguments.epochs):
        model.train()
        for images, labels in train:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            right = torch.cat([model(images).argmax(1) == labels for images, labels in test])
        print(f"epoch {epoch}: accuracy {right.float().mean():.2f} on {len(right)} images of {len(classes)} classes")


if __name__ == "__main__":
    main()
