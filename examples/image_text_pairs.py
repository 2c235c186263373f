"""Train a small CLIP on image-text pairs from two sets of WebDataset shards, mixed 80 to 20, in aspect-ratio buckets.

    python examples/image_text_pairs.py "web/*.tar" "curated/*.tar"

Each sample has an image and a .txt member. The shards may also be in an object store.
"""

import argparse

import torch
from torch import nn
from torch.nn import functional as F
from torchvision.models import resnet18
from torchvision.transforms import v2

from preprocessors import Loader, mix

WIDTH = 128


def collate(rows):
    """Runs ahead of the loop. A tokenizer would go here; this one gives each caption's bytes."""
    captions = [torch.tensor([1, *row["txt"].encode()[:255]]) for row in rows]
    return torch.stack([row["image"] for row in rows]), nn.utils.rnn.pad_sequence(captions, batch_first=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("web")
    parser.add_argument("curated")
    parser.add_argument("--side", type=int, default=224, help="of the square bucket")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--epochs", type=int, default=1)
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    short, long = args.side * 3 // 4, args.side * 5 // 4
    loader = Loader(
        mix([args.web, args.curated], [0.8, 0.2]),
        v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5] * 3, [0.5] * 3)]),
        batch_size=args.batch_size,
        shuffle=True,
        drop_last=True,
        buckets=[(args.side, args.side), (short, long), (long, short)],
        collate_fn=collate,
        device=device,
    )
    sees, reads = resnet18(num_classes=WIDTH).to(device), nn.EmbeddingBag(256, WIDTH, padding_idx=0).to(device)
    optimizer = torch.optim.AdamW([*sees.parameters(), *reads.parameters()], 1e-3)
    for epoch in range(args.epochs):
        for step, (images, tokens) in enumerate(loader):
            scores = 20 * F.normalize(sees(images)) @ F.normalize(reads(tokens)).T
            pairs = torch.arange(len(images), device=device)
            loss = (F.cross_entropy(scores, pairs) + F.cross_entropy(scores.T, pairs)) / 2
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if step % 50 == 0:
                print(f"epoch {epoch}, step {step}: {images.shape[2]}×{images.shape[3]}, loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
