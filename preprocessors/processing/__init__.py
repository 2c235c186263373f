"""From a batch of cells to a batch of results. Every host feeds this, and only schedules it."""

from preprocessors.processing.batch import ROW_ID, Batch, ColumnSpec, PreparedRow, Results, Roles
from preprocessors.processing.processor import BatchProcessor

__all__ = ["ROW_ID", "Batch", "BatchProcessor", "ColumnSpec", "PreparedRow", "Results", "Roles"]
