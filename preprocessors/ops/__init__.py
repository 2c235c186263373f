"""What each op means: its draw, its parameters, its output size, its matrix and its slow reference."""
