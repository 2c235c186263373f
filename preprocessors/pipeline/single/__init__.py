"""`compile`: a transform's own call, on one sample, with kernels for the steps that have them."""
