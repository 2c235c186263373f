"""Move tensors between the host and a GPU, so that the host waits as seldom as it can."""

from typing import Any

import torch
from torchvision.tv_tensors import TVTensor


def moved(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """`tensor.to(device)`. An upload is only queued, from a pinned copy: from other memory it would wait."""
    if device.type != "cuda" or not tensor.is_cpu or not _is_dense(tensor):
        return tensor.to(device)
    plain = tensor.as_subclass(torch.Tensor)
    pinned = torch.empty_like(plain, device="cpu", pin_memory=True).copy_(plain)
    uploaded = pinned.to(device, non_blocking=True)
    if isinstance(tensor, TVTensor):
        uploaded = uploaded.as_subclass(type(tensor))
        vars(uploaded).update(vars(tensor))
    return uploaded


def on_host(images: Any) -> Any:
    """A tensor, or a list of tensors of one dtype and device, after at most one wait."""
    if isinstance(images, torch.Tensor):
        return images.cpu()
    if not images or images[0].is_cpu:
        return images
    parts = torch.cat([image.flatten() for image in images]).cpu().split([image.numel() for image in images])
    return [part.view(image.shape) for part, image in zip(parts, images, strict=True)]


def index_into(batch: Any, rows: Any) -> Any:
    """Row numbers or a slice, as an index of `batch` that makes the host wait for nothing."""
    if isinstance(rows, slice) or not (isinstance(batch, torch.Tensor) and batch.is_cuda):
        return rows
    return moved(torch.tensor(rows, dtype=torch.int64, device="cpu"), batch.device)


def _is_dense(tensor: torch.Tensor) -> bool:
    is_ordinary = type(tensor) is torch.Tensor or isinstance(tensor, TVTensor)
    return is_ordinary and tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
