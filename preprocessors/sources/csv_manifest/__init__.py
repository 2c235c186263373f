"""A CSV manifest of files, labels and other values."""
