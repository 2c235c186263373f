"""Everything that imports Ray Data."""
