"""Rows that come in a stream, and cannot be asked for by number."""
