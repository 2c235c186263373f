"""Datasets on disk: folders of images, and the packed format."""

from preprocessors.storage.folders import Listing, list_folder

__all__ = ["Listing", "list_folder"]
