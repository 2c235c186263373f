"""The data loader: row order, prefetching and state. It imports nothing, since Ray's tasks need parts without torch."""
