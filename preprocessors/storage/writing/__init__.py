"""From rows to shards."""
