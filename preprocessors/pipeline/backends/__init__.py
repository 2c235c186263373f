"""Where launches run, and the memory and threads that they use."""
