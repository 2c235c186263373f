"""A dict of folders, such as images and their masks, whose files are paired by name."""
