"""Ray Train's `TorchTrainer`, with a preprocessor."""
