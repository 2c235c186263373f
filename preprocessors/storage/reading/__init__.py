"""Rows by number, for a loader."""
