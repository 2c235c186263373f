"""From any source to shards."""
