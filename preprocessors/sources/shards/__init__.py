"""Tar shards and Parquet files, read where they lie."""
