"""Map, cache and check shards."""
