"""Anything with `__len__` and `__getitem__`, such as the datasets of torch, torchvision and Hugging Face."""
