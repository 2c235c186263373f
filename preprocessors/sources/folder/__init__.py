"""A folder of images, with a subfolder for each class."""
