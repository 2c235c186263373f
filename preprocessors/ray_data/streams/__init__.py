"""A Dataset as a Loader's stream: Ray moves paths or files, and the Loader makes the pixels."""
